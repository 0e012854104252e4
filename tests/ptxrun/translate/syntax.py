"""PTX's types, modifiers and lists of operands."""

import re

TYPE = re.compile(r"pred|[bus](8|16|32|64)|(b?f16|f32|[us]16)(x2)?|f64|e4m3x2|e5m2x2")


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
