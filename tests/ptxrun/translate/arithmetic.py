"""Instructions that compute: floats in double precision and then rounded, and integers in 64 bits."""

from .operands import Operands
from .syntax import bits, known, members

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


class Arithmetic(Operands):
    def flushed(self, value: str, kind: str, mods: list[str]) -> str:
        return f"ftz({value})" if "ftz" in mods and kind != "f64" else value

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
