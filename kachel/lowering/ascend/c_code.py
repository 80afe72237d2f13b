"""Writes expressions of sizes as C99 that has no undefined behaviour, whatever their values."""

from __future__ import annotations

from collections.abc import Iterable

from kachel.errors import NoTilingFunctionError
from kachel.ir import bounds
from kachel.ir.expr import Apply, Cond, Const, Expr, Sum, span_of
from kachel.ir.program import NonZero
from kachel.ir.types import Type
from kachel.plan.header import literal

HELPERS = """\
static inline int64_t kachel_floordiv(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (int64_t)(0 - (uint64_t)a);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
static inline int64_t kachel_mod(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a - (uint64_t)kachel_floordiv(a, b) * (uint64_t)b);
}
static inline int64_t kachel_saturate(double x, int64_t low, int64_t high) {
    return x >= (double)high ? high : x > (double)low ? (int64_t)x : x == x || low > 0 ? low : 0;
}
static inline int64_t kachel_gcd(int64_t a, int64_t b) { return b > 0 ? kachel_gcd(b, a % b) : a; }
static inline int64_t kachel_largest_divisor(int64_t number, int64_t limit) {
    if (0 < number && number < limit) return number;
    while (limit > 1 && number % limit != 0) limit--;
    return limit;
}
"""

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "/", "mod": "%"}
_OPERATORS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"}
_FORMS = {
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "gcd": "kachel_gcd({0}, {1})",
    "largest_divisor": "kachel_largest_divisor({0}, {1})",
}
_INTEGER_FORMS = {
    "floordiv": "kachel_floordiv({0}, {1})",
    "mod": "kachel_mod({0}, {1})",
    "neg": "0 - (uint64_t){0}",
    "abs": "{0} < 0 ? 0 - (uint64_t){0} : (uint64_t){0}",
    "shl": "(uint64_t){1} < 64 ? (uint64_t){0} << ({1} & 63) : 0",
    "shr": "(int64_t){0} >> ((uint64_t){1} < 64 ? {1} & 63 : 63)",
    **{op: f"(uint64_t){{0}} {_OPERATORS[op]} (uint64_t){{1}}" for op in ("add", "sub", "mul")},
}
"""For integers that may wrap or be negative. They wrap as the IR's do."""
_FLOAT_FORMS = {"neg": "-({0})", "abs": "{0} < 0 ? -({0}) : {0}"}
_TYPES = {Type.BOOL: "int", Type.INDEX: "int64_t", Type.F32: "float", Type.F64: "double"}
_TYPES |= {Type(f"i{bits}"): f"int{bits}_t" for bits in (8, 16, 32, 64)}


class CBlock:
    """Statements in SSA form: each expression is computed once. `names` has those that are."""

    def __init__(self, names: Iterable[tuple[Expr, str]] = ()) -> None:
        self.names, self.lines = dict(names), list[str]()

    def add(self, *lines: str) -> None:
        self.lines += (f"    {line}" for line in lines)

    def name(self, value: Expr) -> str:
        """Computes a value, if that is still to be done."""
        if isinstance(value, Const):
            return literal(value.value)
        if isinstance(value, NonZero):
            return self.name(value.value)
        if value not in self.names:
            text = value.type in _TYPES and self._text(value)
            if not text:
                what = value.op if isinstance(value, Apply) else "a table"
                raise NoTilingFunctionError(f"it would need {what} of a dynamic {value.type}")
            name = self.names[value] = f"e{len(self.names)}"
            self.add(f"const {_TYPES[value.type]} {name} = {text};")
        return self.names[value]

    def _text(self, value: Expr) -> str | None:
        match value:
            case Sum(terms, offset):
                return self._sum(
                    [*((self.name(term), f) for term, f in terms), ("", offset)], value
                )
            case Cond():
                return "{} ? {} : {}".format(*map(self.name, value.fields()))
            case Apply(
                "max", (Apply("min", (Apply("cast", (real,)), Const(high))), Const(low))
            ) if real.type is Type.F64 and low <= high and value.type is Type.INDEX:
                return f"kachel_saturate({self.name(real)}, {literal(low)}, {literal(high)})"
            case Apply("cast", (operand,), type):
                if type is Type.BOOL:
                    return f"{self.name(operand)} != 0"
                if operand.type.is_float and not type.is_float:
                    ends = ", ".join(map(literal, type.limits))
                    return f"kachel_saturate({self.name(operand)}, {ends})"
                return f"({_TYPES[type]}){self.name(operand)}"
            case Apply(op, args, type):
                form = _FORMS.get(op) or (op in _OPERATORS and f"{{0}} {_OPERATORS[op]} {{1}}")
                if type.is_float:
                    form = op not in ("floordiv", "mod") and _FLOAT_FORMS.get(op, form)
                elif op in _INTEGER_FORMS and not (form and _is_plain(value)):
                    form = f"({_TYPES[type]})({_INTEGER_FORMS[op]})"
                return form.format(*map(self.name, args)) if form else None
        return None

    def _sum(self, terms: list[tuple[str, int]], value: Sum) -> str:
        """In unsigned arithmetic, unless no partial sum can overflow."""
        reach = abs(value.offset) + sum(abs(f) * max(map(abs, span_of(t))) for t, f in value.terms)
        convert = "(uint64_t)" * (reach >= 2**63)
        parts = []
        for name, factor in sorted(terms, key=lambda term: (not term[0], term[1] < 0)):
            number = f"{abs(factor)}{'u' * bool(convert)}"
            scaled = f"{convert}{name}" + f" * {number}" * (abs(factor) > 1) if name else number
            parts += ["-" if factor < 0 else "+", scaled] * bool(factor)
        text = " ".join(parts).removeprefix("+ ")
        return f"(int64_t)({text})" if convert else text


def _is_plain(value: Apply) -> bool:
    """Whether C's own operator gives the same result."""
    if value.op not in ("floordiv", "mod"):
        return bounds.is_exact(value)
    return span_of(value.args[0])[0] >= 0 and span_of(value.args[1])[0] > 0
