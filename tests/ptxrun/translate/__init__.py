"""Translate one Triton kernel's PTX into a resumable C function, run once per GPU thread.

This file walks the statements. An instruction such as `ld.global.b32 %r1, [%rd2]` goes to the method `op_ld` in one of
the others, with its modifiers, the types among those, and its operands. That returns C, or None if it is not supported.
"""

import re

from ..errors import Unsupported
from .arithmetic import Arithmetic
from .collectives import Collectives
from .control import Control
from .memory import Memory
from .operands import Program
from .syntax import TYPE, split

FUNCTION = re.compile(r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{")
NO_EFFECT = ("membar", "prefetch", "createpolicy", "griddepcontrol", "nanosleep",
             "cp.async.bulk.prefetch", "discard", "wgmma.fence")  # fmt: skip


class Translator(Arithmetic, Memory, Control, Collectives):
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
