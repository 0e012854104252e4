"""Branches, calls and barriers."""

from .operands import Operands
from .syntax import members


class Control(Operands):
    def op_bra(self, mods, kinds, args):
        return f"goto {args[0]};"

    def op_brx(self, mods, kinds, args):
        cases = "".join(f"case {i}: goto {label};" for i, label in enumerate(self.jump_tables[args[1]]))
        return f"switch ({self.read(args[0], 'u32')}) {{{cases}}}"

    def op_ret(self, mods, kinds, args):
        return f"goto *(void*){self.register(f'caller@{self.function}')};" if self.function else self.op_exit()

    def op_exit(self, *unused):
        return "t->state=DONE; return;"

    def op_trap(self, mods, kinds, args):
        return f'fail({self.line},"device-side trap");'

    def op_call(self, mods, kinds, args):
        results = members(args.pop(0)) if args[0][0] == "(" else []
        name, inputs = args[0], members(args[1]) if len(args) > 1 else []
        if name in ("__assertfail", "vprintf"):
            text, values = (f"*(char**)((char*)r+{self.raw(arg)})" for arg in inputs[:2])
            return f"device_print({text},{values});" if name == "vprintf" else f"fail({self.line},{text});"
        if name not in self.functions:
            return None
        pairs = [
            (self.raw(ours), *self.variables[theirs])
            for ours, theirs in zip(results + inputs, self.functions[name], strict=True)
        ]
        send = "".join(f"memcpy((char*)r+{theirs},(char*)r+{ours},{n});" for ours, theirs, n in pairs[len(results) :])
        fetch = "".join(f"memcpy((char*)r+{ours},(char*)r+{theirs},{n});" for ours, theirs, n in pairs[: len(results)])
        back = f"back{len(self.code)}"
        return f"{send}{self.write(f'caller@{name}', f'&&{back}')} goto call_{name}; {back}:;{fetch}"

    def op_bar(self, mods, kinds, args):
        if "cluster" in mods:
            return self.wait("AT_CLUSTER_BARRIER") if "wait" in mods else ";"
        if "warp" in mods:
            return self.wait("AT_WARP_SYNC")
        return self.wait("AT_BARRIER", str(self.line)) if "sync" in mods and len(args) == 1 else None

    op_barrier = op_bar
