"""Loads, stores, atomics and asynchronous copies."""

from .operands import Operands
from .syntax import bits, known, members, split

SHARED = {"shared", "shared::cta", "shared::cluster"}
TMA_MODS = SHARED | {"async", "bulk", "tensor", "global", "tile", "bulk_group", "mbarrier::complete_tx::bytes",
                     "L2::cache_hint", "1d", "2d", "3d", "4d", "5d"}  # fmt: skip
MBARRIER_MODS = SHARED | {"expect_tx", "parity", "release", "acquire", "relaxed", "cta", "cluster"}


class Memory(Operands):
    def op_cvta(self, mods, kinds, args):
        if mods[0] == "local":
            return self.write(args[0], f"(char*)r+{self.raw(args[1])}")
        if mods[0] == "param":  # the driver passes a tensor map's address
            return self.write(args[0], f"params[{self.raw(args[1])}]")
        return self.op_mov(mods, kinds, args) if "global" in mods else None

    def op_mapa(self, mods, kinds, args):
        return self.write(args[0], f"({self.raw(args[1])}&0xffffff)|({self.read(args[2], 'u32')}+1)<<24")

    def op_ld(self, mods, kinds, args):
        cell = f"{'u' * (kinds[0][0] != 's')}int{bits(kinds[0])}_t"
        targets = members(args[0])
        name, _, offset = args[1].strip("[]").partition("+")
        if name in self.program.params:
            code = f"p=(char*)&params[{self.program.params.index(name)}]+{offset or 0};"
        else:
            code = self.pointer(args[1], len(targets) * bits(kinds[0]) // 8, mods, False)
        code += f"spin({self.line});" if {"volatile", "acquire", "relaxed"} & set(mods) else ""
        return code + "".join(self.write(name, f"(({cell}*)p)[{i}]") for i, name in enumerate(targets))

    def op_st(self, mods, kinds, args):
        values, width = members(args[1]), bits(kinds[0])
        stores = (f"((uint{width}_t*)p)[{i}]={self.raw(value)};" for i, value in enumerate(values))
        return self.pointer(args[0], len(values) * width // 8, mods, True) + "".join(stores)

    def op_cp(self, mods, kinds, args):
        kind = "TMA_STORE" if "bulk" in mods else "COPY"
        commit = f"t->groups[{kind}]++;"
        if "commit_group" in mods:
            return commit
        if "wait_all" in mods:
            return f"{commit} wait_group({kind},0,0);"
        if "wait_group" in mods:
            return f"wait_group({kind},{args[0]},{int('read' in mods)});"
        if "bulk" in mods:
            return self.tma(mods, args) if "tensor" in mods and known(mods, TMA_MODS) else None
        if "mbarrier" in mods:
            return None
        size = int(args[2], 0)
        count = self.read(args[3], "u32") if len(args) - ("L2::cache_hint" in mods) > 3 else size
        source = self.pointer(args[1], size, ["global"], False)
        target = f"shared_at({self.address(args[0])},{size},{self.line})"
        return f"if ({count}) {{{source}}} copy_async({target},p,{size},{count},{self.line});"

    def tma(self, mods: list[str], args: list[str]) -> str:
        is_store = "bulk_group" in mods
        tensor, shared = args[:2] if is_store else args[1::-1]
        tensor_map, corner = split(tensor.strip("[]"))
        indices = [self.read(index, "s32") for index in members(corner)]
        box = f"(TensorMap*){self.raw(tensor_map)},{len(indices)},(int[]){{{','.join(indices)}}},{self.address(shared)}"
        return f"tma_store({box},{self.line});" if is_store else f"tma_load({box},{self.address(args[2])},{self.line});"

    def op_mbarrier(self, mods, kinds, args):
        if not known(mods[1:], MBARRIER_MODS):
            return None
        result = "_" if args[0][0] == "[" else args.pop(0)
        barrier, value = self.address(args[0]), self.read(args[1], "u32") if len(args) > 1 else "1"
        if mods[0] == "init":
            return f"mbarrier_init({barrier},{value},{self.line});"
        if mods[0] == "inval":
            return f"mbarrier_inval({barrier},{self.line});"
        if mods[0] in ("arrive", "expect_tx"):
            count_and_bytes = f"{int(mods[0] == 'arrive')},{value}" if "expect_tx" in mods else f"{value},0"
            return self.write(result, f"mbarrier_arrive({barrier},{count_and_bytes},{self.line})")
        if mods[0] == "try_wait":  # with no time limit, so that the loop around it counts once
            passed = f"mbarrier_passed({barrier},{value}&1,{self.line})"
            return f"while (!{passed}) {{{self.wait('PAUSED')}}}" + self.write(result, "1")
        return None

    def op_fence(self, mods, kinds, args):
        return "fence_proxy();" if mods[:2] == ["proxy", "async"] and "global" not in mods else ";"

    def op_red(self, mods, kinds, args):
        return self.op_atom(mods, kinds, ["{" + ",".join("_" for _ in members(args[1])) + "}", *args])

    def op_atom(self, mods, kinds, args):
        op = next(m for m in mods if m in ("add", "min", "max", "and", "or", "xor", "exch", "cas"))
        targets, width = members(args[0]), bits(kinds[0])
        code = self.pointer(args[1], len(targets) * width // 8, mods, True) + f"spin({self.line});"
        for i, (target, value) in enumerate(zip(targets, members(args[2]), strict=True)):
            cell = f"((uint{width}_t*)p)[{i}]"
            if op == "cas":
                update = f"{self.register('new')}={cell}=={self.read(value, kinds[0])}?{self.raw(args[3])}:{cell};"
            elif op == "exch":
                update = self.write("new", self.raw(value))
            else:
                update = self.instruction(f"{op}.{kinds[0]}", ["new", "old", value])
            code += f"{self.write('old', cell)}{update}{cell}={self.raw('new')};{self.write(target, self.raw('old'))}"
        return code
