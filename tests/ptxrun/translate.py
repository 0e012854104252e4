"""Translate one Triton kernel's PTX into a resumable C function, run once per GPU thread."""

import re
from dataclasses import dataclass, field

from .errors import Unsupported

TYPE = re.compile(r"pred|[bus](8|16|32|64)|(b?f16|f32|[us]16)(x2)?|f64|e4m3x2|e5m2x2")
FUNCTION = re.compile(r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{")
FLOAT_MODS = {"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi", "approx", "full", "ftz", "sat", "relu"}
COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
           "lo": "<", "ls": "<=", "hi": ">", "hs": ">="}  # fmt: skip
FLOAT_OPS = {
    "add": "{0}+{1}", "sub": "{0}-{1}", "mul": "{0}*{1}", "div": "{0}/{1}",
    "fma": "fma({0},{1},{2})", "mad": "fma({0},{1},{2})", "neg": "-{0}", "abs": "fabs({0})",
    "rcp": "1/{0}", "sqrt": "sqrt({0})", "rsqrt": "1/sqrt({0})", "ex2": "exp2({0})",
    "lg2": "log2({0})", "sin": "sin({0})", "cos": "cos({0})", "copysign": "copysign({1},{0})",
    "tanh": "chop(tanh({0}),11)",  # tanh.approx is only good to 2^-11
}  # fmt: skip
INT_OPS = {
    "add": "{0}+{1}", "sub": "{0}-{1}", "neg": "-{0}", "abs": "llabs({0})", "not": "~{0}",
    "and": "{0}&{1}", "or": "{0}|{1}", "xor": "{0}^{1}", "div": "{1}?{0}/{1}:-1",
    "rem": "{1}?{0}%{1}:{0}", "min": "{0}<{1}?{0}:{1}", "max": "{0}>{1}?{0}:{1}",
    "popc": "__builtin_popcountll({0})", "prmt": "prmt({0},{1},{2})",
    "lop3": "lop3({0},{1},{2},{3})", "bfi": "bfi({0},{1},{2},{3})",
}  # fmt: skip
SPECIAL = {"%tid.x": "t->tid", "%tid.y": "0", "%tid.z": "0", "%ntid.x": "ntid",
           "%laneid": "(t->tid%32)", "%warpid": "(t->tid/32)", "global_smem": "0"}  # fmt: skip
SPECIAL |= {f"%{r}.{a}": f"{r}[{i}]" for r in ("ctaid", "nctaid") for i, a in enumerate("xyz")}
SPECIAL |= {name.replace("ctaid", "clusterid"): value for name, value in SPECIAL.items()}
SPECIAL |= {"%ctaid.x": "(ctaid[0]*nctas+t->rank)", "%nctaid.x": "(nctaid[0]*nctas)", "%cluster_ctarank": "t->rank"}
NO_EFFECT = ("membar", "prefetch", "createpolicy", "griddepcontrol", "nanosleep",
             "cp.async.bulk.prefetch", "discard", "wgmma.fence")  # fmt: skip
MATRIX_BYTES = {"bf16": 2, "f16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1}
SHARED = {"shared", "shared::cta", "shared::cluster"}
TMA_MODS = SHARED | {"async", "bulk", "tensor", "global", "tile", "bulk_group", "mbarrier::complete_tx::bytes",
                     "L2::cache_hint", "1d", "2d", "3d", "4d", "5d"}  # fmt: skip
MBARRIER_MODS = SHARED | {"expect_tx", "parity", "release", "acquire", "relaxed", "cta", "cluster"}


@dataclass
class Program:
    source: str = ""
    registers: int = 0
    params: list[str] = field(default_factory=list)
    block_of_line: dict[int, int] = field(default_factory=dict)
    accesses_in_block: list[int] = field(default_factory=lambda: [0])


def bits(kind: str) -> int:
    if kind == "pred":
        return 1
    return (8 if kind[0] == "e" else int(re.search(r"\d+", kind)[0])) * (2 if kind.endswith("x2") else 1)


def known(mods: list[str], allowed: set[str]) -> bool:
    """A modifier that was silently ignored would give a wrong result."""
    return all(mod in allowed or TYPE.fullmatch(mod) for mod in mods)


def split(text: str) -> list[str]:
    return [part.strip() for part in re.findall(r"\{[^}]*\}|\[[^]]*\]|\([^)]*\)|[^,\s][^,]*", text)]


def members(operand: str) -> list[str]:
    return split(operand.strip("{}()"))


def accumulators(ptx: str) -> list[str]:
    """The registers that may hold a wgmma's sums. LLVM moves them even in flight, and ptxas takes the moves out."""
    names = {name for sums in re.findall(r"wgmma\.mma_async\S*\s+(\{[^}]*\})", ptx) for name in members(sums)}
    moves = re.findall(r"mov\.[bf]32\s+(%\w+), (%\w+);", ptx) if names else []
    while more := {target for target, source in moves if source in names} - names:
        names |= more
    return sorted(names)


class Translator:
    def __init__(self, ptx: str, pausing: bool = False) -> None:
        """If `pausing`, every lane gives up its turn before a global access, whether or not it takes part."""
        ignored = r"(?m)//.*|/\*[\s\S]*?\*/|^[ \t]*\.(loc|pragma)\b.*"
        self.ptx = re.sub(ignored, lambda found: "\n" * found[0].count("\n"), ptx)
        self.pausing = pausing
        self.has_async_proxy = "wgmma" in self.ptx or "cp.async.bulk" in self.ptx
        self.program = Program()
        self.slots: dict[str, int] = {}
        self.scopes: list[dict[str, str]] = []
        self.openings: list[int] = []  # where in self.code each scope starts
        self.variables: dict[str, tuple[int, int]] = {}  # .param and .local: offset among the registers, size
        self.functions: dict[str, list[str]] = {}  # the variables of each one's result and parameters
        self.jump_tables: dict[str, list[str]] = {}
        self.function = self.label = ""
        self.code: list[str] = []
        self.resumes = 0
        self.line = 0
        self.tables = dict(re.findall(r"\.global [^;=]*?([\w$]+)\[\d+\] = (\{[^}]*\})", self.ptx))

    def translate(self) -> Program:
        entry, *callees = sorted(FUNCTION.finditer(self.ptx), key=lambda head: head[1])
        self.program.params = re.findall(r"([\w$]+_param_\d+)", entry[4])
        scopes = {head[3]: self.declare(f"{head[2]},{head[4]}", head[3]) for head in callees}
        self.functions = {name: list(scope.values()) for name, scope in scopes.items()}
        self.code.append("block_counts[0]++;")
        self.body(entry.end(), {})
        for head in callees:
            self.function = head[3]
            self.code.append(f"t->state=DONE; return; call_{head[3]}:;")
            self.new_block()
            self.body(head.end(), scopes[head[3]])
        tables = "".join(f"static char {name}[]={body};\n" for name, body in self.tables.items())
        cases = "".join(f"case {i}: goto resume{i};" for i in range(1, self.resumes + 1))
        body = "\n".join(self.code)
        self.program.registers = len(self.slots)
        self.program.source = (
            f'#include <stdlib.h>\n#include <string.h>\n#include "runtime.h"\n{tables}'
            f"void step(Thread *t) {{ register u64 *r = t->r; u64 v; char *p; int lane = t->tid%32;\n"
            f"switch (t->pc) {{{cases}}}\n{body}\nt->state = DONE; }}\n"
        )
        return self.program

    def body(self, at: int, parameters: dict[str, str]) -> None:
        self.line = self.ptx.count("\n", 0, at) + 1
        self.statement("{")
        self.scopes[-1].update(parameters)
        token = re.compile(r"(\s*)([{}]|[\w$]+:(?!:)|[^;]*;)")
        while self.scopes:
            match = token.match(self.ptx, at)
            self.line += match[1].count("\n")
            self.statement(match[2])
            self.line += match[2].count("\n")
            at = match.end()

    def declare(self, text: str, owner: str) -> dict[str, str]:
        scope = {}
        for width, name, count in re.findall(r"\.[bsuf](\d+)\s+(?:\.\w+\s+(?:\d+\s+)?)*([\w$]+)(?:\[(\d+)\])?", text):
            scope[name], size = f"{name}@{owner}", int(width) // 8 * int(count or 1)
            self.variables[scope[name]] = 8 * len(self.slots), size
            for offset in range(0, size, 8):
                self.register(f"{scope[name]}+{offset}")
        return scope

    def statement(self, text: str) -> None:
        if text == "{":
            self.scopes.append({})
            self.openings.append(len(self.code))
            self.code.append("{")
        elif text == "}":
            self.scopes.pop()
            self.openings.pop()
            self.code.append("}")
        elif text.endswith(":"):
            self.label = text[:-1]
            self.code[self.openings[-1]] += f"__label__ {self.label};"  # inline asm repeats its labels
            self.code.append(f"{text};")
            self.new_block()
        elif text.startswith(".branchtargets"):
            self.jump_tables[self.label] = re.findall(r"[\w$]+", text)[1:]
        elif text.startswith((".local", ".param")):
            self.scopes[-1].update(self.declare(text, str(len(self.code))))
        elif text.startswith(".reg"):
            for stem, count in re.findall(r"(?<![.\w<])([%\w$]+)(?:<(\d+)>)?(?=\s*[,;])", text):
                for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                    self.scopes[-1][name] = f"{name}@{self.openings[-1]}"
        elif text != ";":
            guard, name, rest = re.match(r"(?s)(?:@(\S+)\s+)?(\S+?)(\s.*|);", text).groups()
            self.program.block_of_line[self.line] = len(self.program.accesses_in_block) - 1
            accesses = self.program.accesses_in_block[-1]
            code = self.instruction(name, split(rest))
            if code is None:
                raise Unsupported(f"PTX line {self.line}: {text}")
            if self.pausing and self.program.accesses_in_block[-1] > accesses:
                self.code.append(self.wait("PAUSED"))
            self.code.append(f"if ({self.read(guard, 'pred')}) {{{code}}}" if guard else code)
            if name.startswith(("bra", "brx")):
                self.new_block()

    def new_block(self) -> None:
        self.code.append(f"block_counts[{len(self.program.accesses_in_block)}]++;")
        self.program.accesses_in_block.append(0)

    def resolve(self, name: str) -> str:
        return next((scope[name] for scope in reversed(self.scopes) if name in scope), name)

    def register(self, name: str) -> str:
        return f"r[{self.slots.setdefault(self.resolve(name), len(self.slots))}]"

    def slot_table(self, names: list[str]) -> str:
        return f"static const int slots[]={{{','.join(self.register(name)[2:-1] for name in names)}}};"

    def raw(self, operand: str) -> str:
        if operand in SPECIAL:
            return SPECIAL[operand]
        if operand in self.tables:
            return f"(u64){operand}"
        if operand in self.program.params:  # a tensor map, on its way to cvta.param
            return str(self.program.params.index(operand))
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", operand):
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):
            return f"({operand.rstrip('U')}ull)"
        if self.resolve(operand) in self.variables:
            return str(self.variables[self.resolve(operand)][0])
        if self.resolve(operand) == operand and operand not in ("old", "new"):  # e.g. %clock
            raise Unsupported(f"PTX line {self.line}: {operand}")
        return self.register(operand)

    def read(self, operand: str, kind: str, shift: int = 0) -> str:
        if kind == "pred":
            return f"(!{self.read(operand[1:], kind)})" if operand[0] == "!" else f"({self.raw(operand)}&1)"
        if "f" in kind or kind[0] == "e":
            if re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", operand):
                return f"({operand})"
            return f"from_{kind}({self.raw(operand)}>>{shift})"
        wide, sign = ("s64", "") if kind[0] == "s" else ("u64", "u")
        return f"(({wide})({sign}int{bits(kind)}_t)({self.raw(operand)}>>{shift}))"

    def flushed(self, value: str, kind: str, mods: list[str]) -> str:
        return f"ftz({value})" if "ftz" in mods and kind != "f64" else value

    def write(self, operand: str, value: str) -> str:
        return f"{self.register(operand)}=(u64)({value});"

    def address(self, operand: str) -> str:
        base, _, offset = operand.strip("[] ").replace(" ", "").partition("+")
        return f"({self.raw(base)}+{offset or 0})"

    def pointer(self, operand: str, size: int, mods: list[str], is_store: bool) -> str:
        if any(mod.startswith(("param", "local")) for mod in mods):
            return f"p=(char*)r+(u32){self.address(operand)};"
        if any(mod.startswith("shared") for mod in mods):
            written = "needs_fence(p);" if is_store and self.has_async_proxy else ""
            return f"p=shared_at({self.address(operand)},{size},{self.line});{written}"
        self.program.accesses_in_block[-1] += 1
        where = f"{self.address(operand)},{size},{int(is_store)},{self.line}"
        own = [(name, f"sizeof {name}") for name in self.tables if "cudart" in name]  # libdevice's constants
        own += [] if "global" in mods else [("(char*)r", 8 * len(self.slots))]  # a generic address may be local
        unless_own = "".join(f"if ((u64)(p-{start})>={length}) " for start, length in own)
        return f"p=(char*){self.address(operand)}; {unless_own}{{static u64 last; p=global_at({where},&last);}}"

    def wait(self, state: str, *posted: str) -> str:
        self.resumes += 1
        post = "".join(f"t->posted[{i}]={value};" for i, value in enumerate(posted))
        return f"{post} t->pc={self.resumes}; t->state={state}; return; resume{self.resumes}:;"

    def instruction(self, name: str, args: list[str]) -> str | None:
        op, *mods = name.split(".")
        kinds = [mod for mod in mods if TYPE.fullmatch(mod)]
        if name.startswith(NO_EFFECT):
            return ";"
        if handler := getattr(self, f"op_{op}", None):
            return handler(mods, kinds, args)
        if kinds and "f" in kinds[-1]:
            return self.floating(op, mods, kinds, args)
        return self.integer(op, mods, kinds[-1], args) if kinds else None

    def encode(self, value: str, kind: str, mods: list[str]) -> str:
        for mod, direction in (("rm", -1), ("rp", 1), ("rz", 0)):
            if mod in mods and kind == "f32":
                value = f"round_f32({value},{direction})"
            elif mod == "rz" and mod in mods and kind != "f64":
                value = f"chop({value},{7 if kind == 'bf16' else 10})"
        value = f"sat({value})" if "sat" in mods else f"max_nan({value},0)" if "relu" in mods else value
        return f"to_{kind}({self.flushed(value, kind, mods)})"

    def floating(self, op: str, mods: list[str], kinds: list[str], args: list[str]) -> str | None:
        if not known(mods, FLOAT_MODS | {"NaN", "abs", "xorsign"}):
            return None
        scalar, halves = kinds[0].removesuffix("x2"), []
        leading = kinds[-1].removesuffix("x2")  # sub.f32.bf16: all but the last operand are narrow
        for shift in range(0, bits(kinds[0]), bits(scalar)):
            values = [self.read(arg, leading, shift) for arg in args[1:-1]] + [self.read(args[-1], scalar, shift)]
            values = [self.flushed(value, scalar, mods) for value in values]
            if op in ("min", "max"):
                value, *others = [f"fabs({value})" for value in values] if "abs" in mods else values
                for other in others:
                    value = f"{op}_nan({value},{other})" if "NaN" in mods else f"f{op}({value},{other})"
                if "xorsign" in mods:
                    value = f"{value}*copysign(1,{values[0]})*copysign(1,{values[1]})"
            elif op in FLOAT_OPS:
                value = FLOAT_OPS[op].format(*values)
            else:
                return None
            halves.append(f"{self.encode(value, scalar, mods)}<<{shift}")
        return self.write(args[0], "|".join(halves))

    def integer(self, op: str, mods: list[str], kind: str, args: list[str]) -> str | None:
        if not known(mods, {"lo", "hi", "wide", "l", "r", "wrap", "clamp", "cc"}):
            return None
        if kind.endswith("x2"):
            low, high = (INT_OPS[op].format(*(self.read(arg, kind[:-2], at) for arg in args[1:])) for at in (0, 16))
            return self.write(args[0], f"({high})<<16|({low})&0xffff")
        values, width = [self.read(arg, kind) for arg in args[1:]], bits(kind)
        product = f"((__int128){'*'.join(values[:2])}>>{width})" if "hi" in mods else "*".join(values[:2])
        if "cc" in mods or op in ("addc", "subc", "madc"):
            carry, sign = self.register("carry"), "-" if "sub" in op else "+"
            terms = [product if "mad" in op else values[0], values[-1], carry if op[-1] == "c" else "0"]
            total = "(__int128)" + sign.join(f"(uint{width}_t)({term})" for term in terms)
            carried = f"{carry}=total>>{width}&1;" if "cc" in mods else ""
            return f"{{__int128 total={total};{self.write(args[0], 'total')}{carried}}}"
        if op in ("mul", "mad"):
            value = product + (f"+{self.raw(args[3])}" if op == "mad" else "")
        elif op in ("shl", "shr"):
            count, beyond = self.read(args[2], "u32"), f"{values[0]}>>63" if kind[0] == "s" else "0"
            value = f"{count}>={width}?{beyond}:{values[0]}{'<<' if op == 'shl' else '>>'}{count}"
        elif op == "shf":
            count = f"({values[2]}&31)" if "wrap" in mods else f"({values[2]}>32?32:{values[2]})"
            pair = f"({values[1]}<<32|{values[0]})"
            value = f"{pair}<<{count}>>32" if "l" in mods else f"{pair}>>{count}"
        elif op == "bfe":
            value = f"bfe({','.join(values)},{int(kind[0] == 's')})"
        elif op == "clz":
            value = f"{values[0]}?__builtin_clzll({values[0]})-{64 - width}:{width}"
        elif op in INT_OPS:
            value = INT_OPS[op].format(*values)
        else:
            return None
        return self.write(args[0], value)

    def op_mov(self, mods, kinds, args):
        target, source = members(args[0]), members(args[1])
        part = bits(kinds[0]) // max(len(target), len(source))
        if len(source) > 1:
            packed = (f"{self.read(name, f'b{part}')}<<{i * part}" for i, name in enumerate(source))
            return self.write(target[0], "|".join(packed))
        unpacked = (self.write(name, f"v>>{i * part}") for i, name in enumerate(target))
        return f"v={self.raw(source[0])};" + "".join(unpacked)

    def op_cvta(self, mods, kinds, args):
        if mods[0] == "local":
            return self.write(args[0], f"(char*)r+{self.raw(args[1])}")
        if mods[0] == "param":  # the driver passes a tensor map's address
            return self.write(args[0], f"params[{self.raw(args[1])}]")
        return self.op_mov(mods, kinds, args) if "global" in mods else None

    def op_selp(self, mods, kinds, args):
        return self.write(args[0], f"{self.read(args[3], 'pred')}?{self.raw(args[1])}:{self.raw(args[2])}")

    def op_setp(self, mods, kinds, args):
        test, scalar, code = mods[0], kinds[0].removesuffix("x2"), ""
        for i, target in enumerate(args[0].split("|")):
            packed = kinds[0] != scalar
            a, b = (self.flushed(self.read(arg, scalar, 16 * i * packed), scalar, mods) for arg in args[1:3])
            if "f" not in scalar:
                value = f"{a}{COMPARE[test]}{b}"
            elif test in ("nan", "num"):
                value = f"{'!' * (test == 'num')}isunordered({a},{b})"
            else:
                value = f"isunordered({a},{b})?{int(len(test) == 3)}:{a}{COMPARE[test[:2]]}{b}"
            value = f"!({value})" if i and not packed else value
            if len(args) == 4:
                value = INT_OPS[mods[1]].format(f"({value})", self.read(args[3], "pred"))
            code += self.write(target, value)
        return code

    def op_set(self, mods, kinds, args):
        packed, scalar = kinds[1].endswith("x2"), kinds[0].removesuffix("x2")
        true = f"to_{scalar}(1)" if "f" in scalar else "0xffff" if packed else "~0ull"
        code = self.op_setp(mods, kinds[1:], ["old|new", *args[1:]])
        return code + self.write(args[0], f"({self.raw('old')}|{self.raw('new')}*{packed << 16})*{true}")

    def op_cvt(self, mods, kinds, args):
        if len(kinds) != 2 or not known(mods, FLOAT_MODS | ({"satfinite"} if kinds[0][0] == "e" else set())):
            return None
        target, source = kinds
        if target.endswith("x2"):
            inputs = [(args[1], bits(source) // 2), (args[1], 0)] if len(args) == 2 else [(arg, 0) for arg in args[1:]]
            high, low = (
                self.encode(self.read(arg, source.removesuffix("x2"), at), target[:-2], mods) for arg, at in inputs
            )
            return self.write(args[0], f"{high}<<{bits(target) // 2}|{low}")
        value = self.flushed(self.read(args[1], source), source, mods)
        for mod, function in (("rni", "rint"), ("rzi", "trunc"), ("rmi", "floor"), ("rpi", "ceil")):
            value = f"{function}({value})" if mod in mods else value
        if "f" in target:
            return self.write(args[0], self.encode(f"(double){value}", target, mods))
        if "f" in source or "sat" in mods:
            return self.write(args[0], f"to_int({value},{bits(target)},{int(target[0] == 's')})")
        return self.write(args[0], f"({'u' * (target[0] != 's')}int{bits(target)}_t){value}")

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

    def op_mapa(self, mods, kinds, args):
        return self.write(args[0], f"({self.raw(args[1])}&0xffffff)|({self.read(args[2], 'u32')}+1)<<24")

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
