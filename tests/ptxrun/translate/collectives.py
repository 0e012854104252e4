"""Instructions that a warp runs together. Each lane posts its inputs, waits for the others, and reads theirs."""

import re

from .operands import Operands
from .syntax import members

MATRIX_BYTES = {"bf16": 2, "f16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1}


def accumulators(ptx: str) -> list[str]:
    """The registers that may hold a wgmma's sums. LLVM moves them even in flight, and ptxas takes the moves out."""
    names = {name for sums in re.findall(r"wgmma\.mma_async\S*\s+(\{[^}]*\})", ptx) for name in members(sums)}
    moves = re.findall(r"mov\.[bf]32\s+(%\w+), (%\w+);", ptx) if names else []
    while more := {target for target, source in moves if source in names} - names:
        names |= more
    return sorted(names)


class Collectives(Operands):
    def op_shfl(self, mods, kinds, args):
        target, _, valid = args[0].partition("|")
        step, control = f"(int)({self.raw(args[2])}&31)", self.raw(args[3])
        segment = f"(int)({control}>>8&31)"
        bound = f"((lane&{segment})|((int)({control}&31)&~{segment}))"
        source = {"bfly": f"(lane^{step})", "up": f"(lane-{step})", "down": f"(lane+{step})",
                  "idx": f"((lane&{segment})|({step}&~{segment}))"}[mods[1]]  # fmt: skip
        code = self.wait("AT_WARP_SYNC", self.raw(args[1]))
        code += f"v={source}{'>=' if mods[1] == 'up' else '<='}{bound};"
        return code + self.write(target, f"warp[v?{source}:lane][0]") + (self.write(valid, "v") if valid else "")

    def op_redux(self, mods, kinds, args):
        combine = self.instruction(".".join(mods[1:]), ["new", "new", "old"])
        return (f"{self.wait('AT_WARP_SYNC', self.raw(args[1]))} v=0;"
                f"for (int i=0;i<32;i++) if ({self.raw(args[2])}>>i&1) {{{self.write('old', 'warp[i][0]')}"
                f"if (v++) {{{combine}}} else {self.write('new', 'warp[i][0]')}}}"
                f"{self.write(args[0], self.raw('new'))}")  # fmt: skip

    def op_vote(self, mods, kinds, args):
        mask = self.read(args[2], "u32")
        result = {"ballot": "v", "any": "v!=0", "all": f"v=={mask}", "uni": f"!v||v=={mask}"}[mods[1]]
        return (f"{self.wait('AT_WARP_SYNC', self.read(args[1], 'pred'))} v=0;"
                f"for (int i=0;i<32;i++) v|=(warp[i][0]&1)<<i; v&={mask};{self.write(args[0], result)}")  # fmt: skip

    def op_elect(self, mods, kinds, args):
        return self.write(args[0].partition("|")[2], "lane==0")

    def op_ldmatrix(self, mods, kinds, args):
        if "m8n8" not in mods:
            return None
        loads = (self.write(name, f"ldmatrix(lane,{i},{int('trans' in mods)},{self.line})")
                 for i, name in enumerate(members(args[0])))  # fmt: skip
        return self.wait("AT_WARP_SYNC", self.address(args[1])) + "".join(loads) + self.wait("AT_WARP_SYNC")

    def op_stmatrix(self, mods, kinds, args):
        if "m8n8" not in mods:
            return None
        stores = (f"stmatrix(lane,{i},{int('trans' in mods)},{self.raw(name)},{self.line});"
                  for i, name in enumerate(members(args[1])))  # fmt: skip
        return self.wait("AT_WARP_SYNC", self.address(args[0])) + "".join(stores) + self.wait("AT_WARP_SYNC")

    def op_mma(self, mods, kinds, args):
        size = MATRIX_BYTES.get(mods[-2])
        if not size or mods[:-3] != ["sync", "aligned", f"m16n8k{32 // size}", "row", "col", "f32"]:
            return None
        (out, a, b, addend), formats = map(members, args), f"{size},from_{mods[-3]},from_{mods[-2]}"
        sums = (self.write(out[i], f"to_f32(mma(lane,{i},{formats})+{self.read(addend[i], 'f32')})") for i in range(4))
        return self.wait("AT_WARP_SYNC", *map(self.raw, a + b)) + "".join(sums)

    def op_wgmma(self, mods, kinds, args):
        if mods[0] == "commit_group":
            return "t->groups[WGMMA]++;"
        if mods[0] == "wait_group":
            sums = accumulators(self.ptx)
            return (f"{self.wait('AT_WARP_SYNC')} wait_group(WGMMA,{args[0]},0);"
                    f"{{{self.slot_table(sums)} wait_sums(slots,{len(sums)},{args[0]});}}")  # fmt: skip
        size = MATRIX_BYTES.get(mods[-1])
        if not size or mods[:3] != ["mma_async", "sync", "aligned"] or mods[4:-2] != ["f32"]:
            return None
        sums, a, b, accumulate, scale_a, scale_b, *transposed = args
        transpose_a, transpose_b = ["0", "0", *transposed][-2:]
        posted = members(a) if a[0] == "{" else []
        left = f"(Operand){{from_{mods[-2]},{scale_a},{transpose_a},{'1,0' if posted else f'0,{self.raw(a)}'}}}"
        right = f"(Operand){{from_{mods[-1]},{scale_b},{transpose_b},0,{self.raw(b)}}}"
        columns = 2 * len(members(sums))
        call = f"wgmma(slots,{columns},{size},{left},{right},{self.read(accumulate, 'pred')},{self.line});"
        return f"{self.wait('AT_WARP_SYNC', *map(self.raw, posted))} {{{self.slot_table(members(sums))}{call}}}"
