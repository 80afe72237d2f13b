"""The tiling function: the planner for sizes that are known only at run time, as C.

Running an `OpenPlan` on `Symbolic` sizes gives what fits, what it costs and every field of the
struct. Only the search is written in C, and it knows nothing of any kernel.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from kachel.ir.expr import (
    TRUE,
    ZERO,
    Cond,
    Const,
    Expr,
    Param,
    all_of,
    apply,
    cond,
    const,
    round_up,
)
from kachel.ir.kernel import TileSize
from kachel.ir.nodes import Node, find, substitute
from kachel.ir.program import NonZero, Statement
from kachel.ir.scalars import Number
from kachel.ir.variant import Variant
from kachel.lowering.analysis.extents import WHOLE
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.symbolic import evaluate, expression, limits, symbolic
from kachel.lowering.ascend.c_code import HELPERS, CBlock
from kachel.lowering.ascend.c_search import SEARCH
from kachel.lowering.ascend.cost_model import PipeModel
from kachel.lowering.ascend.open_plan import OpenPlan
from kachel.lowering.ascend.tile_search import summed_tiles, tile_extents
from kachel.plan.header import Field, comment, fields, identifier, literal

INVALID, NO_FIT = 1, 2
"""What the function returns if a `require` fails, and if nothing fits."""

_SEARCH_OPERATIONS = 20_000
"""The searches of one call stop improving their tiles after about this many operations."""
_MAX_TRIALS = 200


class TilingCode:
    """`example` has the value of each size and attribute in one call."""

    def __init__(
        self, variant: Variant, plans: Sequence[OpenPlan], example: Mapping[Param, Number]
    ) -> None:
        self.variant, self.plans, self.name = variant, plans, identifier(variant.program.name)
        self.order = sorted(range(len(plans)), key=lambda key: not plans[key].only_if)
        """The tiling keys, as they are tried."""
        values = dict(variant.values)
        self.arguments = {
            param.name.replace(".", "_"): values[param] for param in variant.program.dynamic
        }
        self.floats = {values[p]: const(x, p.type) for p, x in example.items() if p.type.is_float}

    def fields(self, key: int, sizes: Sizes) -> dict[str, Field]:
        """Of the kernel with this tiling key."""

        def value_of(value: Expr) -> float:
            value = self.floats.get(value, value)
            return value.value if isinstance(value, Const) else evaluate(value, sizes)

        attributes = {name: value_of(value) for name, value in self.variant.attributes.items()}
        return {
            **fields(replace(self.plans[key].figures(sizes), attributes=attributes)),
            **{
                identifier(f"dynamic_{name}"): Field(value_of(value), type="int64_t")
                for name, value in self.arguments.items()
            },
            "tiling_key": Field(key, "which kernel the other fields are for"),
        }

    def lines(self, members: list[str]) -> Iterator[str]:
        """`members` are the fields of the struct."""
        yield from ("#ifndef KACHEL_TILING_SEARCH_1", "#define KACHEL_TILING_SEARCH_1")
        yield from (HELPERS, SEARCH, "#endif", "")
        # A short name in capitals is no keyword of C or C++, and no macro but `I`.
        names = [identifier(name) for name in self.arguments]
        names = [n if re.fullmatch("[A-HJ-Z]|[A-Z]{2}", n) else f"{n}_" for n in names]
        declared = ", ".join([*(f"int64_t {n}" for n in names), f"{self.name}_tiling_data *out"])
        inputs = [(x, n) for x, n in zip(self.arguments.values(), names, strict=True)]
        for key in range(len(self.plans)):
            block = CBlock(inputs)
            block.add(*(f"(void){name};" for name in names))
            yield from self._kernel(key, members, block)
            yield from _function(f"int {self.name}_tiling_key{key}({declared})", block)
        block = CBlock(inputs)
        self._test_arguments(inputs, block)
        for key in self.order:
            block.add(f"if ({self.name}_tiling_key{key}({', '.join(names)}, out)) return 0;")
        block.add(f"return {NO_FIT};")
        yield comment(
            f"Fills *out and returns 0. Returns {INVALID} if the op does not take these values,",
            f"and {NO_FIT} if they are too large for the chip. Then *out is left as it was.",
        )
        yield from _function(f"int {self.name}_tiling_for({declared})", block)

    def _test_arguments(self, inputs: list[tuple[Expr, str]], block: CBlock) -> None:
        """Their limits come first, as all other code relies on them."""
        program = self.variant.program
        for param, (value, name) in zip(program.dynamic, inputs, strict=True):
            low, high = value.interval
            too_large = INVALID if param in program.ranges and high < WHOLE - 1 else NO_FIT
            block.add(*[f"if ({name} < {literal(low)}) return {INVALID};"] * (low > -(2**63)))
            block.add(*[f"if ({name} > {literal(high)}) return {too_large};"] * (high < 2**63 - 1))
        values = {param: self.floats.get(value, value) for param, value in self.variant.values}
        extents = (extent for x in program.inputs + program.outputs for extent in x.shape)
        tests = [(each.test, each.message) for each in program.requires]
        tests += [(apply("le", ZERO, extent), "no extent is negative") for extent in extents]
        for test, message in dict(substitute(tuple(tests), values)).items():
            if (holds := apply("and", _is_defined(test), test)) is not TRUE:
                block.add(f"if (!{block.name(holds)}) return {INVALID}; {comment(message)}")

    def _kernel(self, key: int, members: list[str], block: CBlock) -> Iterator[str]:
        """Adds the statements that plan one kernel, and yields the cost functions that they use."""
        plan = self.plans[key]
        values = {x: symbolic(x) for x in self.arguments.values() if isinstance(x, Param)}
        if plan.only_if:
            block.add(f"if (!{block.name(expression(plan.only_if(values)))}) return 0;")
        sizes = plan.start(values)
        for param in (param for grid in plan.grids.values() for param in grid.params):
            sizes[param] = _named(param, sizes[param], block)
        block.add(f"if (!{block.name(expression(plan.fits(sizes)))}) return 0;")
        searches, operations = [], 1
        for number, (nest, free) in enumerate(plan.searches()):
            name = f"{self.name}_tiling_cycles{key}_{number}"
            own = {t.param: t.param.but(limits=(t.align, round_up(WHOLE, t.align))) for t in free}
            chosen = [(param, f"t[{at}].size") for at, param in enumerate(own.values())]
            trial = plan.rules.obeyed(free, sizes | {p: symbolic(x) for p, x in own.items()})
            fits, cycles = plan.fits(trial), PipeModel(nest, sizes, plan.cores).cycles(trial)
            cost, invariants = _cost_function(expression(fits), expression(cycles), chosen)
            operations += len(cost.lines)
            parameters = "const kachel_value *v, const kachel_tile *t, int is_timed"
            yield from _function(f"double {name}({parameters})", cost)
            searches.append((name, invariants, _tile_records(nest, free, sizes), own, number))
            sizes = dict(trial)
        trials = min(_MAX_TRIALS, _SEARCH_OPERATIONS // operations)
        for name, invariants, records, own, number in searches:
            v, t = f"v{number}", f"t{number}"
            rows = [", ".join(block.name(expression(x)) for x in record) for record in records]
            slots = [
                f"{v}[{at}].{_member(x)} = {block.name(x)};" for at, x in enumerate(invariants)
            ]
            block.add(f"kachel_value {v}[{len(slots) + 1}] = {{{{0}}}};", *slots)
            block.add(
                f"kachel_tile {t}[] = {{{', '.join(f'{{{row}, 0, 0, 0, 0, 0}}' for row in rows)}}};"
            )
            block.add(f"kachel_search({name}, {v}, {t}, {len(rows)}, {trials});")
            block.names |= {param: f"{t}[{at}].size" for at, param in enumerate(own.values())}
        # Bounds in terms of open tile sizes can be looser than those of the smallest tiles above.
        block.add(f"if (!{block.name(expression(plan.fits(sizes)))}) return 0;")
        results = {
            name: block.name(expression(f.value)) for name, f in self.fields(key, sizes).items()
        }
        block.add(*(f"out->{name} = {results.get(name, 0)};" for name in members))
        block.add("return 1;")


def _function(signature: str, block: CBlock) -> list[str]:
    return [f"static inline {signature} {{", *block.lines, "}", ""]


def _named(param: Param, number: int, block: CBlock) -> int:
    """The same number as a name, so that the expressions which use it stay short."""
    if isinstance(number, int):
        return number
    name = param.but(limits=limits(number))
    block.names[name] = block.name(expression(number))
    return symbolic(name)


def _tile_records(nest: Statement, free: list[TileSize], sizes: Sizes) -> list[list[int]]:
    """The first members of each `kachel_tile`."""
    extents, summed = tile_extents(nest, free, sizes), summed_tiles(nest)
    return [[t.align, extents[t.param], int(t.param in summed)] for t in free]


def _cost_function(
    fits: Expr, cycles: Expr, chosen: list[tuple[Param, str]]
) -> tuple[CBlock, list[Expr]]:
    """Loop-invariant code motion: also gives the values that its caller computes, once."""
    tiles = [param for param, _ in chosen]
    moving = [part for part in find((fits, cycles), Expr) if not part.names.isdisjoint(tiles)]
    operands = (fits, cycles, *(x for part in moving for x in part.children if isinstance(x, Expr)))
    invariants = [x for x in dict.fromkeys(operands) if x.names and x.names.isdisjoint(tiles)]
    block = CBlock([*chosen, *((x, f"v[{at}].{_member(x)}") for at, x in enumerate(invariants))])
    block.add("(void)v, (void)t;")
    block.add(f"if (!{block.name(fits)}) return KACHEL_NO_FIT;", "if (!is_timed) return 0;")
    block.add(f"return {block.name(cycles)};")
    return block, invariants


def _member(value: Expr) -> str:
    return "real" if value.type.is_float else "whole"


def _is_defined(test: Expr) -> Expr:
    """Whether it is evaluated without a division by zero."""

    @cache
    def visit(part: Node) -> Expr:
        if isinstance(part, Cond):
            return apply(
                "and", visit(part.test), cond(part.test, visit(part.then), visit(part.otherwise))
            )
        tests = [] if part.is_name else list(map(visit, part.children))
        if isinstance(part, NonZero):
            tests.append(apply("ne", part.value, const(0, part.type)))
        return all_of(tests)

    return visit(test)
