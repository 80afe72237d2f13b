"""Run a contraction on a cube core, through each of its scratchpads in turn."""

from __future__ import annotations

from collections.abc import Sequence

from kachel.hardware import Holds
from kachel.ir.expr import Apply, Cond, Expr, Index, cast
from kachel.ir.kernel import Generic
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Buffer, Statement
from kachel.lowering.ascend.boxes import Box
from kachel.lowering.ascend.forms import (
    Contraction,
    arrays_in,
    element_of,
    least_padded,
    only_store,
)
from kachel.lowering.ascend.site import COPIES, Cuts, Site, Transfer, copy, moved, within
from kachel.lowering.ascend.stage_vector import on_vector_core, shrunk
from kachel.lowering.transforms.subranges import restricted


def contraction_in(member: Generic, site: Site) -> Contraction | None:
    """What the author put in a vector core's scratchpad is computed there."""
    pinned = (buffer for buffer in find(member, Buffer) if buffer.name in site.pinned)
    if any(site.holds(buffer) is Holds.VECTORS for buffer in pinned):
        return None
    return Contraction.of(member, site.hardware)


def on_cube(
    group: Sequence[Generic],
    main: Contraction,
    private: frozenset[Buffer],
    site: Site,
    *,
    spread: bool,
) -> Body:
    """With `spread`, the tiles are for all cores.

    Before:  sum[m, n] += x[m, k] * w[k, n];  y[m, n] = sum[m, n] + bias[n]
    After:   parallel ms, ns:
                 for ks:  x1 = x[ms, ks];  w1 = w[ks, ns]            in FACTORS
                     for js in ks:  a = x1[js];  b = w1[js]          in LEFT and RIGHT
                         sum += a * b                                in SUMS
                 y[ms, ns] = sum + bias
    """
    is_fed = _is_in(main.left, Holds.LEFT, site) and _is_in(main.right, Holds.RIGHT, site)
    cuts = Cuts() if is_fed else _result_cuts(main, site, spread=spread)
    members = [restricted(member, cuts.ranges).but(joined=False) for member in group]
    axes = dict(zip(group[0].parallel, members[0].parallel, strict=True))
    rows, columns = ([axes[axis] for axis in side] for side in (main.rows, main.columns))
    products = [contraction_in(member, site) for member in group]
    alike = [
        p if p and (p.rows, p.columns) == (main.rows, main.columns) else None for p in products
    ]
    sums = {product.target.buffer: rows + columns for product in alike if product}
    members, transfers = shrunk(members, private, sums, site)
    body: list[Statement] = []
    for member, is_product in zip(members, alike, strict=True):
        if is_product and (product := contraction_in(member, site)):
            body += _fed(product, rows, columns, site)
        else:
            body += finished(member, columns, site) or on_vector_core(
                [member], frozenset(), site, spread=False
            )
    return cuts.around(within(transfers, body), spread=spread, line=main.generic.line)


def finished(member: Generic, columns: Sequence[Index], site: Site) -> Body:
    """A statement that the cube can do as its sums leave, with the bias in place. Else nothing."""
    store, cube, elements = only_store(member), site.hardware.cube, arrays_in(member)
    others = [element for element in elements if site.holds(element.buffer) is not Holds.SUMS]
    if not (store and cube) or member.serial or len(elements) - len(others) != 1:
        return ()
    subscripts = set(find([store.indices, *(element.indices for element in elements)], Apply))
    operations = {part.op for part in find(store.value, Apply) if part not in subscripts}
    if find(store.value, Cond) or not operations <= {"cast", *cube.finishes}:
        return ()
    if not others:
        return (member.but(joined=False),)
    bias, axes = others[0], [axis for axis in member.axes if axis in others[0].names]
    is_bias = len(others) == 1 and set(axes) <= set(columns) and bias.buffer is not store.buffer
    if not (is_bias and site.hardware.holder(Holds.BIAS)) or bias.buffer.name in site.pinned:
        return ()
    near = site.over(bias.buffer.label, bias.type.wide, axes, Holds.BIAS)
    if site.least(near.buffer) > site.level(Holds.BIAS).free / 2:
        return ()
    wide = cast(bias, near.type)
    transfer = Transfer(near.buffer, copy(near, wide, member.axes, member.line))
    return within([transfer], [moved(member, {wide: near, bias: cast(near, bias.type)})])


def _is_in(factor: Expr, what: Holds, site: Site) -> bool:
    return all(site.holds(element.buffer) is what for element in arrays_in(factor))


def _result_cuts(product: Contraction, site: Site, *, spread: bool) -> Cuts:
    """A short axis stays whole, and so does one that is a tile of the program's own."""
    cube, rows, columns = site.hardware.cube, product.rows, product.columns
    assert cube
    tiles = {a: site.each(a) for a in product.generic.parallel if a not in rows + columns}
    for side, multiple, has_window in (rows, cube.m, product.windows), (columns, cube.n, False):
        aligned = side[-1] if has_window else least_padded(side, multiple, site.whole)
        for axis in side if spread or has_window else site.too_long(side, multiple):
            tiles[axis] = site.tile(axis, multiple if axis is aligned else 1)
    return Cuts({axis: tiles[axis] for axis in product.generic.parallel if axis in tiles})


def _fed(product: Contraction, rows: list[Index], columns: list[Index], site: Site) -> Body:
    generic, target = product.generic, product.target
    if site.holds(target.buffer) is Holds.SUMS:
        return _in_blocks(product, site)
    near = site.over(target.buffer.label, target.type, rows + columns, Holds.SUMS)
    there, back = (
        copy(to, value, generic.parallel, generic.line)
        for to, value in ((near, target), (target, near))
    )
    update = Contraction(
        product.update(near, product.left, product.right), near, product.left, product.right
    )
    return within([Transfer(near.buffer, there, back)], _in_blocks(update, site))


def _in_blocks(product: Contraction, site: Site) -> Body:
    """One serial axis runs along the cube's depth. The taps of a window take turns."""
    generic, cube = product.generic, site.hardware.cube
    assert cube
    if _is_in(product.left, Holds.LEFT, site) and _is_in(product.right, Holds.RIGHT, site):
        return (generic,)
    *_, (_, multiple) = product.sides(cube)
    depth = least_padded(generic.serial, multiple, site.whole)
    taps = [axis for axis in generic.serial if axis is not depth]
    most_taps = site.level(Holds.FACTORS).free // (8 * COPIES * cube.k_bytes * cube.n)
    outer = Cuts({axis: site.tile(axis) for axis in site.too_long(taps, max(1, most_taps))})
    outer.tiles[depth] = site.tile(depth, multiple)
    block = _restricted(product, outer)
    depth = block.generic.axes[generic.axes.index(depth)]
    left, first = _brought(block, block.left, site)
    right, second = _brought(block, block.right, site)

    inner = Cuts({axis: site.each(axis) for axis in block.generic.serial if axis is not depth})
    inner.tiles[depth] = site.tile(depth, multiple, f"{depth.label}_{site.level(Holds.LEFT).name}")
    step = _restricted(Contraction(block.generic, block.target, left, right), inner)
    axes, serial, transfers, factors = step.generic.axes, list(step.generic.serial), [], []
    for value, what, own in (
        (step.left, Holds.LEFT, block.rows + serial),
        (step.right, Holds.RIGHT, serial + block.columns),
    ):
        if _is_in(value, what, site):
            factors.append(value)
        else:
            near = site.over(_label(value), value.type, own, what)
            transfers.append(Transfer(near.buffer, copy(near, value, axes, generic.line)))
            factors.append(near)
    body = inner.around_terms(generic, within(transfers, [step.update(step.target, *factors)]))
    return outer.around_terms(generic, within([*first, *second], body))


def _restricted(product: Contraction, cuts: Cuts) -> Contraction:
    """Only serial axes are cut, so the target stays."""
    ranges, generic = cuts.ranges, restricted(product.generic.but(body=()), cuts.ranges)
    pairs = zip(product.generic.axes, generic.axes, strict=True)
    moves = {old: ranges[old].start + new for old, new in pairs if old in ranges}
    return Contraction(generic, product.target, *substitute((product.left, product.right), moves))


def _brought(product: Contraction, factor: Expr, site: Site) -> tuple[Expr, list[Transfer]]:
    """A factor as read from `FACTORS`. A window keeps its halo if the loader can spread it."""
    generic, loader = product.generic, site.hardware.cube and site.hardware.cube.loader
    if all(site.holds(e.buffer) not in (None, Holds.VECTORS) for e in arrays_in(factor)):
        return factor, []
    if factor is product.left and product.windows and (element := element_of(factor)):
        excess = [text for window in product.windows if (text := loader and window.excess(loader))]
        box = Box.of(element, generic.axes, ())
        local = box.buffer(site, Holds.FACTORS)
        if not excess and box.is_tight and site.least(local) <= site.level(Holds.FACTORS).free / 2:
            near = box.at(local, element.indices)
            return moved(factor, {element: near}), [box.transfer(local, generic.line)]
        reason = excess[0] if excess else "its halo is too large"
        site.notes.append(
            f"line {generic.line}: {local.label} is spread out in {local.level}, as {reason}"
        )
    axes = [axis for axis in generic.axes if axis in factor.names]
    near = site.over(_label(factor), factor.type, axes, Holds.FACTORS)
    return near, [Transfer(near.buffer, copy(near, factor, generic.axes, generic.line))]


def _label(factor: Expr) -> str:
    return (element_of(factor) or arrays_in(factor)[0]).buffer.label
