"""Systems of constraints on integer expressions, decided by isl.

Affine arithmetic, `min`, `max`, conditionals and division by constants are exact, wrapping
included. Any other term is an unknown. A product is an unknown too, tied to its factors by signs.
Whatever is left out or too costly only adds solutions, so "no solution" can be relied on.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from kachel.errors import Source, Where
from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.kernel import Check
from kachel.ir.nodes import Node, rewrite
from kachel.ir.program import NonZero, Read
from kachel.ir.types import Type

_MAX_OPERATIONS = 200_000
"""Of isl, for one system. They are counted and not timed, so the answer is repeatable."""
_MAX_UNKNOWNS = 120
_MAX_TEXT = 600
_MAX_COUNT = 2**58
"""No loop whose length is found at run time is longer, as it would never end, nor wraps."""
_SMALL = 2**31
_RELATIONS = {"lt": "<", "le": "<=", "eq": "=", "ne": "!="}
_NOWHERE = Where(Source("", ""), 1, 1)

Monomial = tuple[str, ...]


@dataclass(frozen=True)
class Polynomial:
    """Over the unknowns of a system, in unbounded integers."""

    terms: tuple[tuple[Monomial, int], ...] = ()

    @classmethod
    def of(cls, terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
        total: Counter[Monomial] = Counter()
        for monomial, factor in terms:
            total[tuple(sorted(monomial))] += factor
        return cls(tuple(sorted(item for item in total.items() if item[1])))

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return self.of(self.terms + _terms(other))

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self.of((*self.terms, *((m, -factor) for m, factor in _terms(other))))

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        return self.of((m + n, a * b) for m, a in self.terms for n, b in _terms(other))

    def __str__(self) -> str:
        parts = (f"{f}{'_'.join(m)}" for m, f in self.terms)
        return " + ".join(parts).replace("+ -", "- ") or "0"

    @property
    def is_constant(self) -> bool:
        return not any(monomial for monomial, _ in self.terms)


def _terms(value: Polynomial | int) -> tuple[tuple[Monomial, int], ...]:
    return (((), value),) if isinstance(value, int) else value.terms


def strip_locations(value: e.Expr) -> e.Expr:
    """An expression without source locations, so that two uses of `ids[p]` are one node."""

    def strip(node: Node) -> Node | None:
        if isinstance(node, Read | NonZero) and node.where not in (None, _NOWHERE):
            return rewrite(node.but(where=_NOWHERE), strip)
        return node if node.is_name else None

    return rewrite(value, strip)


def _minimands(value: e.Expr, levels: int = 4) -> list[e.Expr]:
    """Values whose least is this one: `min(a, b) - c` gives `a - c` and `b - c`."""
    for term, factor in e.terms_of(value)[0] if levels else ():
        if isinstance(term, e.Apply) and term.op == "min" and factor == 1:
            return [x for arg in term.args for x in _minimands(value - term + arg, levels - 1)]
    return [value]


def can_hold(*tests: e.Expr) -> bool:
    """False if no values of the variables, within their ranges, pass all these tests."""
    system = System()
    system.assume(e.all_of(tests))
    return system.has_solution()


class System:
    """It can speak of several points, or sides. Only `varying` names differ between them."""

    def __init__(self, varying: Collection[Node] = ()) -> None:
        self.varying = varying
        self.clauses: list[str] = []
        self.extremes: list[str] = []
        """Bounds that rarely matter, and whose big numbers slow isl down."""
        self.unknowns: dict[tuple[e.Expr, str], Polynomial] = {}
        """By their expression, and their side or "s" if they are shared."""
        self.slacks: dict[Monomial, list[Polynomial]] = {}
        """For some unknowns, the distances from the ends of their range."""
        self.formulas: dict[tuple[e.Expr, str], str] = {}

    def assume(self, test: e.Expr, side: str = "s") -> None:
        self.clauses += [self.formula(part, side) for part in e.conjuncts(strip_locations(test))]

    def value(self, node: e.Expr, side: str = "s") -> Polynomial:
        """An integer's value in its type."""
        if isinstance(node, e.Const):
            return Polynomial() + int(node.value)
        side = "s" if node.names.isdisjoint(self.varying) else side
        if (node, side) not in self.unknowns:
            self.unknowns[node, side] = self._defined(node, side)
        return self.unknowns[node, side]

    def unwrapped(self, node: e.Expr, side: str = "s") -> Polynomial:
        """A sum or a product in unbounded integers."""
        return self._arithmetic(node, side) or self.value(node, side)

    def _arithmetic(self, node: e.Expr, side: str) -> Polynomial | None:
        if len(self.unknowns) > _MAX_UNKNOWNS:
            return None
        match node:
            case e.Sum(terms, offset):
                parts = (self.unwrapped(term, side) * factor for term, factor in terms)
                return sum(parts, Polynomial() + offset)
            case e.Apply("mul", _, Type.INDEX) if (factors := e.factors_of(node)) != [node]:
                result = Polynomial() + 1
                for factor in factors:
                    result *= self.value(factor, side)
                    if len(result.terms) > e.MAX_PRODUCT_TERMS:
                        return None
                return result
            case NonZero(value) | e.Apply("cast", (value,)) if value.type.is_integer:
                return self.value(value, side)
            case e.Apply("neg", (value,)):
                return self.value(value, side) * -1
            case e.Apply("add" | "sub" as op, (left, right)):
                return self.value(left, side) + self.value(right, side) * (1 if op == "add" else -1)
            case e.Apply("mul", (left, e.Const(int(by))) | (e.Const(int(by)), left)):
                return self.value(left, side) * by
            case e.Apply("shl", (left, e.Const(int(by)))) if 0 <= by < 31:
                return self.value(left, side) * (1 << by)
        return None

    def _defined(self, node: e.Expr, side: str) -> Polynomial:
        whole = self._arithmetic(node, side)
        if whole and bounds.is_exact(node):
            return whole
        low, high = e.span_of(node) if node.type is not Type.BOOL else (0, 1)
        own = self.unknowns[node, side] = self._new(side)
        for end, text in (low, f"{own} >= {low}"), (high, f"{own} <= {high}"):
            (self.clauses if abs(end) < _SMALL else self.extremes).append(text)
        if whole:
            least, most = node.type.limits
            self.clauses.append(f"{own} = {whole} or {whole} < {least} or {whole} > {most}")
        elif len(self.unknowns) <= _MAX_UNKNOWNS and node.type is not Type.BOOL:
            self._constrain(own, node, side)
        return own

    def _new(self, side: str) -> Polynomial:
        name = (f"{side}{len(self.slacks)}",)
        self.slacks[name] = []
        return Polynomial(((name, 1),))

    def _constrain(self, own: Polynomial, node: e.Expr, side: str) -> None:
        add, slacks = self.clauses.append, self.slacks[own.terms[0][0]]
        match node:
            case e.Index(_, stop, step):
                ends = [self.unwrapped(end, side) for end in _minimands(strip_locations(stop))]
                self.clauses += [f"{own} < {end}" for end in ends]
                if stop.names and len(ends) == 1:
                    self.extremes.append(f"{ends[0]} <= {_MAX_COUNT}")
                if (e.known(step) or 1) > 1:
                    add(f"{own} = {self._new(side) * (e.known(step) or 1)}")
                slacks += [own, *(end - own - 1 for end in ends)]
            case e.Cond(test, then, otherwise):
                holds = self.formula(test, side)
                one, other = self.value(then, side), self.value(otherwise, side)
                add(f"({holds} and {own} = {one}) or (not {holds} and {own} = {other})")
            case e.Apply("min" | "max" as op, args):
                one, other = (self.value(arg, side) for arg in args)
                sign = "<=" if op == "min" else ">="
                add(f"{own} {sign} {one} and {own} {sign} {other}")
                add(f"{own} = {one} or {own} = {other}")
            case e.Apply("abs", (value,)) if bounds.is_exact(node):
                add(f"{own} = {(inner := self.value(value, side))} or {own} = {inner * -1}")
            case e.Apply("floordiv", (top, by)):
                self._divide(self.value(top, side), self.value(by, side), own)
            case e.Apply("shr", (top, e.Const(int(by)))) if 0 <= by < 31:
                self._divide(self.value(top, side), Polynomial() + (1 << by), own)
            case e.Apply("and", (top, e.Const(int(mask)))) if mask > 0 == mask & (mask + 1):
                rest = self._divide(self.value(top, side), Polynomial() + mask + 1, self._new(side))
                add(f"{own} = {rest}")
            case e.Apply("mod", (top, by)):
                quotient = self.value(e.Apply("floordiv", (top, by), node.type), side)
                divisor = self.value(by, side)
                add(f"{own} = {self.value(top, side) - quotient * divisor} or {divisor} <= 0")
                if e.span_of(by.value if isinstance(by, NonZero) else by)[0] >= 0:
                    slacks += [own, divisor - own - 1]

    def _divide(self, top: Polynomial, by: Polynomial, quotient: Polynomial) -> Polynomial:
        rest = top - quotient * by
        self.clauses.append(f"0 <= {rest} < {by} or {by} <= 0")
        return rest

    def formula(self, test: e.Expr, side: str = "s") -> str:
        if (test, side) not in self.formulas:
            text = self._formula(test, side) if len(self.formulas) <= _MAX_UNKNOWNS else None
            if text is None or len(text) > _MAX_TEXT:
                text = f"{self.value(test, side)} = 1"
            self.formulas[test, side] = f"({text})"
        return self.formulas[test, side]

    def _formula(self, test: e.Expr, side: str) -> str | None:
        match test:
            case e.Const(value):
                return f"1 = {int(value)}"
            case Check(inner):
                return self.formula(inner, side)
            case e.Apply("and" | "or" as op, (one, other)):
                return f"{self.formula(one, side)} {op} {self.formula(other, side)}"
            case e.Cond(one, other, e.FALSE):
                return f"{self.formula(one, side)} and {self.formula(other, side)}"
            case e.Apply("xor", (one, e.TRUE)):
                return f"not {self.formula(one, side)}"
            case e.Cond():
                when, then, otherwise = (self.formula(part, side) for part in test.fields())
                return f"({when} and {then}) or (not {when} and {otherwise})"
            case e.Apply("eq", (one, other)) if one.type is Type.BOOL:
                return self.formula(e.Cond(one, other, e.negate(other)), side)
            case e.Apply(op, (one, other)) if op in _RELATIONS and one.type.is_integer:
                return f"{self.value(one, side)} {_RELATIONS[op]} {self.value(other, side)}"
        return None

    def bound_multiple(self, unit: Polynomial, count: Polynomial) -> None:
        """`count * unit` has the sign of a product, and is 0 or at least `unit` in size."""
        whole = unit * count
        cases = [f"{factor} = 0 and {whole} = 0" for factor in (unit, count)]
        for sign, flip in product("><", (1, -1)):
            cases.append(
                f"{unit} {sign} 0 and {count * flip} > 0 and {whole * flip} {sign}= {unit}"
            )
        self.clauses.append(" or ".join(f"({case})" for case in cases))

    def scale_bounds(self, unit: Polynomial, unknowns: Iterable[Monomial]) -> None:
        """The bounds of these unknowns still hold when they are multiplied by `unit`."""
        scaled = [unit * slack for name in unknowns for slack in self.slacks.get(name, ())]
        cases = (" and ".join(f"{x} {sign} 0" for x in (unit, *scaled)) for sign in (">=", "<="))
        self.clauses.append(" or ".join(f"({case})" for case in cases))

    def has_solution(self) -> bool:
        """True as well if that cannot be decided."""
        return _has_solution((*dict.fromkeys(self.clauses), " and ".join(self.extremes) or "0 = 0"))


@lru_cache(maxsize=4096)
def _has_solution(clauses: tuple[str, ...]) -> bool:
    import islpy  # Most ops never need it.

    names = ", ".join(dict.fromkeys(re.findall(r"[abs]\d\w*", " ".join(clauses))))
    context = islpy.Context()  # One is not safe in several threads.
    context.set_max_operations(_MAX_OPERATIONS)

    def parse(text: str) -> Any:
        return islpy.Set.read_from_str(context, f"{{ [{names}] : {text} }}")

    def search(known: Any, others: list[Any]) -> bool:
        """Branch only on a clause that a solution of the earlier ones breaks."""
        point = known.sample()
        if point.is_empty():
            return False
        broken = next((clause for clause in others if not point.to_set().is_subset(clause)), None)
        if broken is None:
            return True
        rest = [clause for clause in others if clause is not broken]
        return any(search(known.intersect(case), rest) for case in broken.get_basic_sets())

    convex = [text for text in clauses[:-1] if not re.search(r"or|not|!=", text)]
    try:
        cases = parse(" and ".join(convex) or "0 = 0").get_basic_sets()
        others = [parse(text) for text in clauses[:-1] if text not in convex]
        others = [*sorted(others, key=islpy.Set.n_basic_set), parse(clauses[-1])]
        return any(search(case, others) for case in cases)
    except islpy.Error:  # It has used up its operations.
        return True
