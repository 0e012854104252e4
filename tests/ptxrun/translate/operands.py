"""What every instruction is made of: its registers, constants and addresses, each as a C expression."""

import re
from dataclasses import dataclass, field

from ..errors import Unsupported
from .syntax import bits

SPECIAL = {"%tid.x": "t->tid", "%tid.y": "0", "%tid.z": "0", "%ntid.x": "ntid",
           "%laneid": "(t->tid%32)", "%warpid": "(t->tid/32)", "global_smem": "0"}  # fmt: skip
SPECIAL |= {f"%{r}.{a}": f"{r}[{i}]" for r in ("ctaid", "nctaid") for i, a in enumerate("xyz")}
SPECIAL |= {name.replace("ctaid", "clusterid"): value for name, value in SPECIAL.items()}
SPECIAL |= {"%ctaid.x": "(ctaid[0]*nctas+t->rank)", "%nctaid.x": "(nctaid[0]*nctas)", "%cluster_ctarank": "t->rank"}


@dataclass
class Program:
    source: str = ""
    registers: int = 0
    params: list[str] = field(default_factory=list)
    block_of_line: dict[int, int] = field(default_factory=dict)
    accesses_in_block: list[int] = field(default_factory=lambda: [0])


class Operands:
    """The state of a translation. In the C code, `r` is the thread's registers, `p` an address and `v` scratch."""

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
