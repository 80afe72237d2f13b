"""Reductions over some axes of a tensor, and scans along one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kachel.ir.types import Type
from kachel.torch.backend.rules.pointwise import arithmetic, cast, pointwise
from kachel.torch.backend.rules.table import require, rule
from kachel.torch.backend.rules.views import reshaped
from kachel.torch.backend.sizes import flattened, product, spelt
from kachel.torch.backend.values import At, Kind, Spec, Value, broadcast, converted, rounded, wide
from kachel.torch.backend.writer import Writer

Axes = Sequence[int] | int | None


def _chosen(x: Value, axes: Axes) -> list[int]:
    """PyTorch takes no axes to mean all."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted({axis % x.rank for axis in listed}) if x.rank else []


def _reduced(
    x: Value,
    axes: Axes,
    type: Type,
    template: str,
    term: Callable[[Writer, At, At], str] | None = None,
    others: Sequence[Value] = (),
) -> Value:
    """The axes stay, with an extent of 1. `term` takes all subscripts, and the reduced ones."""
    chosen = _chosen(x, axes)
    shape = tuple(1 if axis in chosen else extent for axis, extent in enumerate(x.shape))

    def formula(writer: Writer, at: At) -> str:
        def body(inner: At) -> str:
            whole = [inner[chosen.index(n)] if n in chosen else i for n, i in enumerate(at)]
            return term(writer, whole, inner) if term else writer.read(x, whole)

        return template.format(writer.over([x.shape[n] for n in chosen], body, formula))

    return Value(shape, type, Kind.REDUCTION, [x, *others], formula=formula)


def _count(x: Value, axes: Axes) -> Any:
    return product(x.shape[axis] for axis in _chosen(x, axes))


def _fold(name: str, out: Spec, x: Value, axes: Axes = None, *_: Any) -> Value:
    template = f"{name}({{}})"
    if out.type is Type.BOOL:
        template = f"{'any' if name in ('sum', 'max', 'any') else 'all'}({{}})"
    elif name == "mean":
        template = rounded(f"(sum({{}}) / {spelt(_count(x, axes))})", out.type)
    else:
        template = rounded(template, out.type)
    return reshaped(_reduced(cast(x, out.type), axes, out.type, template), out.shape)


for _name, _names in {
    "sum": "sum.dim_IntList",
    "mean": "mean.dim",
    "prod": "prod.dim_int",
    "max": "amax max",
    "min": "amin min",
}.items():
    rule(_names)(partial(_fold, _name))
rule("mean")(lambda out, x, _: _fold("mean", out, x))
rule("prod")(lambda out, x, _: _fold("prod", out, x))


@rule("any any.dim any.dims")
def _any(out: Spec, x: Value, axes: Axes = None, *_: Any) -> Value:
    """Here alone an empty list means no axes."""
    truth = cast(x, Type.BOOL)
    return cast(
        truth if axes == [] else _fold("any", Spec(out.shape, Type.BOOL), truth, axes), out.type
    )


@rule("var_mean.correction")
def _variance_and_mean(
    outs: list[Spec], x: Value, axes: Axes, correction: Any, _: bool
) -> list[Value]:
    """In two passes, so that a large mean costs no accuracy."""
    (shape, type), count = outs[0], _count(x, axes)
    mean = _reduced(x, axes, wide(type), f"(sum({{}}) / {spelt(count)})")

    def square(writer: Writer, at: At, _: At) -> str:
        return f"({writer.read(x, at)} - {writer.read(mean, broadcast(mean, at))}) ** 2"

    freedom = f"max({spelt(count)} - {spelt(1 if correction is None else correction)}, 0)"
    template = f"(sum({{}}) / {spelt(count) if correction == 0 else freedom})"
    variance = _reduced(x, axes, wide(type), template, square, [mean])
    return [reshaped(cast(each, type), shape) for each in (variance, mean)]


@rule("var.correction")
def _variance(out: Spec, *arguments: Any) -> Value:
    return _variance_and_mean([out], *arguments)[0]


def _extreme(name: str, outs: list[Spec], x: Value, axis: int | None, _: bool) -> list[Value]:
    """The best element, and the first place that has it. NaN is the best."""
    require(x.type is not Type.BOOL, "the place of a bool")
    best = _reduced(x, axis, x.type, rounded(f"{name}({{}})", x.type))
    extents, count = [x.shape[n] for n in _chosen(x, axis)], spelt(_count(x, axis))

    def place(writer: Writer, at: At, inner: At) -> str:
        element = writer.read(x, at)
        test = f"{element} == {writer.read(best, broadcast(best, at))} or {element} != {element}"
        return f"({flattened(inner, extents)} if {test} else {count})"

    where = _reduced(x, axis, Type.I64, "i64(min({}))", place, [best, x])
    return [reshaped(each, outs[0].shape) for each in (best, where)]


for _name in ("max", "min"):
    rule(f"{_name}.dim")(partial(_extreme, _name))
    rule(f"arg{_name}")(lambda out, *rest, name=_name: _extreme(name, [out], *rest)[1])


def _scan(sign: str, out: Spec, x: Value, axis: int, _: Any) -> Value:
    """PyTorch keeps the running total of floats in `f64`."""
    require(x.rank and out.type is not Type.BOOL, "a scan of a scalar, or into bools")
    x, axis = cast(x, out.type), axis % x.rank
    names = [f"a{n}" for n in range(x.rank)]
    clauses = [f"{name} in {spelt(extent)}" for name, extent in zip(names, x.shape, strict=True)]
    along, at = clauses.pop(axis), ", ".join(names)
    type = Type.F64 if out.type.is_float else Type.I64

    def statements(writer: Writer, y: str) -> None:
        source = writer.tensor(x)
        writer.line(f"parallel {', '.join(clauses) or '_ in 1'}:")
        writer.line(f"    total = {type}({int(sign == '*')})")
        writer.line(f"    for {along}:")
        writer.line(f"        total {sign}= {type}({source}[{at}])")
        writer.line(f"        {y}[{at}] = {converted('total', type, out.type)}")

    return Value(*out, Kind.REDUCTION, [x], statements=statements)


rule("cumsum")(partial(_scan, "+"))
rule("cumprod")(partial(_scan, "*"))


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    outs: list[Spec], x: Value, weight: Value | None, bias: Value | None, *others: Any
) -> list[Value | None]:
    """Folded into one multiplication and addition, as in PyTorch's own kernel."""
    mean, variance, _, epsilon = others
    each = Spec(mean.shape, wide(x.type))
    scale = arithmetic("({2} / sqrt({0} + {1}))", each, variance, epsilon, weight or 1)
    shift = arithmetic("({0} - {1} * {2})", each, bias or 0, mean, scale)
    scale, shift = (reshaped(v, (*v.shape, *[1] * (x.rank - 2))) for v in (scale, shift))
    template = rounded("fma({0}, {1}, {2})", x.type)
    return [pointwise(outs[0], template, x, scale, shift, types=[each.type] * 3), None, None]
