"""Stages a contraction on a cube core, through its hierarchy of scratchpads."""

from __future__ import annotations

import math

from kachel.hardware import Cube, Holds
from kachel.ir.expr import ONE, Apply, Cond, Expr, Index, cast, round_up
from kachel.ir.kernel import Generic, Group, Load
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Buffer, Statement
from kachel.lowering.analysis.contractions import Axes, only_store, unwidened
from kachel.lowering.analysis.extents import upper_bound
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.ascend.boxes import TensorBox
from kachel.lowering.ascend.convolutions import Convolution, axes_using, convolution_of
from kachel.lowering.ascend.cost_model import COSTS
from kachel.lowering.ascend.patterns import CubeProduct, element_of, least_padded
from kachel.lowering.ascend.stage_vector import on_vector_core, shrink_to_tile
from kachel.lowering.ascend.staging import (
    COPIES,
    Stager,
    TileLoops,
    Transfer,
    copy,
    replaced,
    with_transfers,
)
from kachel.lowering.transforms.subranges import restricted


def contraction_in(member: Generic, stager: Stager) -> CubeProduct | None:
    """None if the author pinned an operand to the vector core's scratchpad."""
    pinned = (buffer for buffer in find(member, Buffer) if buffer.name in stager.pinned)
    if any(stager.holds(buffer) is Holds.VECTORS for buffer in pinned):
        return None
    return CubeProduct.of(member, stager.hardware)


def on_cube(
    group: Group, main: CubeProduct, private: frozenset[Buffer], stager: Stager, across_cores: bool
) -> Body:
    """With `across_cores`, the loops over tiles of the result are parallel.

    Before:  sum[m, n] += x[m, k] * w[k, n];  y[m, n] = sum[m, n] + bias[n]
    After:   parallel ms, ns:
                 for ks:  x1 = x[ms, ks];  w1 = w[ks, ns]            in FACTORS
                     for js in ks:  a = x1[js];  b = w1[js]          in LEFT and RIGHT
                         sum += a * b                                in SUMS
                 y[ms, ns] = sum + bias
    """
    tiling = _result_tiles(main, stager, across_cores)
    members = [restricted(member, tiling.ranges).but(joined=False) for member in group]
    axes = dict(zip(group[0].parallel, members[0].parallel, strict=True))
    rows, columns = (tuple(axes[axis] for axis in side) for side in (main.rows, main.columns))
    products = (contraction_in(member, stager) for member in group)
    alike = [p for p in products if p and (p.rows, p.columns) == (main.rows, main.columns)]
    sums = {product.target.buffer: rows + columns for product in alike}
    members, transfers = shrink_to_tile(members, private, sums, stager)
    body: list[Statement] = []
    for whole, member in zip(group, members, strict=True):
        if any(p.generic is whole for p in alike) and (product := contraction_in(member, stager)):
            body += _with_accumulator(product, rows + columns, stager)
        elif epilogue := cube_epilogue(member, stager):
            body += epilogue
        else:
            body += on_vector_core([member], frozenset(), stager, across_cores=False)
    return tiling.around(with_transfers(transfers, body), main.generic, across_cores)


def cube_epilogue(member: Generic, stager: Stager) -> Body:
    """A statement that the cube can fuse with writing its sums, its bias staged. Else nothing."""
    store, cube, elements = only_store(member), stager.hardware.cube, arrays_in(member)
    others = [element for element in elements if stager.holds(element.buffer) is not Holds.SUMS]
    if not (store and cube) or member.serial or len(elements) - len(others) != 1:
        return ()
    subscripts = set(find([store.indices, *(element.indices for element in elements)], Apply))
    operations = {part.op for part in find(store.value, Apply) if part not in subscripts}
    if find(store.value, Cond) or not operations <= {"cast", *cube.finishes}:
        return ()
    if not others:
        return (member.but(joined=False),)
    bias, sums = others[0], next(element for element in elements if element is not others[0])
    axes = [axis for axis in member.axes if axis in bias.names and axis.stop is not ONE]
    columns = find([sums.indices[n] for n in stager.columns.get(sums.buffer, ())], Index)
    is_bias = len(others) == 1 and set(axes) <= set(columns) and bias.buffer is not store.buffer
    if not (is_bias and stager.hardware.holder(Holds.BIAS)) or bias.buffer.name in stager.pinned:
        return ()
    local = stager.temporary(bias.buffer.label, bias.type.wide, axes, Holds.BIAS)
    if not stager.fits(local.buffer, Holds.BIAS):
        return ()
    wide, narrow = cast(bias, local.type), cast(local, bias.type)
    transfer = Transfer(local.buffer, _bias_transfer(local, wide, bias, member, stager))
    return with_transfers([transfer], [replaced(member, {wide: local, bias: narrow})])


def bias_copy(member: Generic, stager: Stager) -> Body:
    """An author's own copy from memory to `BIAS`, by the way that the chip takes. Else nothing."""
    store = only_store(member)
    if not store or member.serial or stager.holds(store.buffer) is not Holds.BIAS:
        return ()
    source = element_of(store.value)
    if not source or stager.holds(source.buffer):
        return ()
    return _bias_transfer(store.target, store.value, unwidened(store.value), member, stager)


def _bias_transfer(target: Load, value: Expr, bias: Expr, user: Generic, stager: Stager) -> Body:
    """Copy `value`, which is `bias` or that widened, to `BIAS`."""
    cube, axes = stager.hardware.cube, [axis for axis in user.axes if axis in bias.names]
    if not (cube and cube.stages_bias):
        return copy(target, value, user.axes, user.line)
    staged = stager.temporary(_label(bias), bias.type, axes, Holds.FACTORS)
    first = Transfer(staged.buffer, copy(staged, bias, user.axes, user.line))
    return with_transfers([first], copy(target, cast(staged, value.type), user.axes, user.line))


def _is_in(factor: Expr, what: Holds, stager: Stager) -> bool:
    return all(stager.holds(element.buffer) is what for element in arrays_in(factor))


def _is_on_cube(factor: Expr, stager: Stager) -> bool:
    return all(stager.holds(e.buffer) not in (None, Holds.VECTORS) for e in arrays_in(factor))


def _is_staged(product: CubeProduct, stager: Stager) -> bool:
    return _is_in(product.left, Holds.LEFT, stager) and _is_in(product.right, Holds.RIGHT, stager)


def _result_tiles(product: CubeProduct, stager: Stager, across_cores: bool) -> TileLoops:
    """A short axis stays whole, and so does one that is a tile of the program's own."""
    cube, rows, columns = stager.hardware.cube, product.rows, product.columns
    if not cube or _is_staged(product, stager):
        return TileLoops()
    tiles = {axis: stager.unit_tile(axis) for axis in product.batch}
    conv = convolution_of(product, stager.windows)
    for side, multiple, has_window in (
        (rows, cube.m, conv or product.windows),
        (columns, cube.n, False),
    ):
        aligned: Index | None = least_padded(side, multiple, stager.whole)
        if has_window:
            aligned = conv.across if conv else side[-1]
        for axis in side if across_cores or has_window else stager.axes_to_tile(side, multiple):
            tiles[axis] = stager.tile(axis, multiple if axis is aligned else 1)
    return TileLoops({axis: tiles[axis] for axis in product.generic.parallel if axis in tiles})


def _with_accumulator(product: CubeProduct, axes: Axes, stager: Stager) -> Body:
    """If the target is not in `SUMS`, accumulate in a copy that is."""
    generic, target = product.generic, product.target
    if stager.holds(target.buffer) is Holds.SUMS:
        return _tiled_along_depth(product, stager)
    local = stager.temporary(target.buffer.label, target.type, axes, Holds.SUMS)
    copy_in = copy(local, target, generic.parallel, generic.line)
    copy_out = copy(target, local, generic.parallel, generic.line)
    body = _tiled_along_depth(product.on(local, product.left, product.right), stager)
    return with_transfers([Transfer(local.buffer, copy_in, copy_out)], body)


def _tiled_along_depth(product: CubeProduct, stager: Stager) -> Body:
    """One reduction axis is the cube's depth. The others, a window's taps, are loops around it."""
    generic, cube = product.generic, stager.hardware.cube
    stager.columns[product.target.buffer] = axes_using(product.target, product.columns)
    if not cube or _is_staged(product, stager):
        return (generic,)
    *_, (_, multiple) = product.sides(cube)
    if conv := convolution_of(product, stager.windows):
        outer = TileLoops({axis: stager.tile(axis, multiple) for axis in [conv.depth] if axis})
        if staged := _staged_for_loader(_restricted(product, outer), conv, cube, stager):
            return outer.around(_through_cube(*staged, conv.depth, generic, stager), generic)
    depth = least_padded(generic.serial, multiple, stager.whole)
    taps = [axis for axis in generic.serial if axis is not depth]
    tap_bytes = COSTS.weight_tiles * COPIES * cube.k_bytes * cube.n
    max_taps = max(1, stager.level(Holds.FACTORS).free // tap_bytes)
    outer = TileLoops({axis: stager.tile(axis) for axis in stager.axes_to_tile(taps, max_taps)})
    outer.tiles[depth] = stager.tile(depth, multiple)
    block = _restricted(product, outer)
    left, first = _staged_factor(block, block.left, stager)
    right, second = _staged_factor(block, block.right, stager)
    block = CubeProduct(block.generic, block.target, left, right)
    return outer.around(_through_cube(block, first + second, depth, generic, stager), generic)


def _staged_for_loader(
    block: CubeProduct, conv: Convolution, cube: Cube, stager: Stager
) -> tuple[CubeProduct, list[Transfer]] | None:
    """A convolution's feature map with its halo, and whole windows of its weights, in `FACTORS`.

    None, with a note for the plan, if the loader cannot do the im2col.
    """
    element, generic = element_of(block.left), block.generic
    assert element
    right, transfers = _staged_factor(block, block.right, stager)
    if _is_on_cube(block.left, stager):
        return CubeProduct(generic, block.target, block.left, right), transfers
    box = TensorBox.of(element, generic.axes, ())
    halo = box.buffer(stager, Holds.FACTORS)
    # The smallest tiles: one block of channels, for all taps and one side of the cube.
    taps = (a.stop for a in conv.product.generic.serial if a is not conv.depth)
    pixels = (halo.shape[n] for n in conv.spatial)
    taps_count, pixel_count = (
        math.prod(upper_bound(extent, stager.smallest) for extent in each)
        for each in (taps, pixels)
    )
    needed = (pixel_count + taps_count * cube.n * len(transfers)) * cube.k_bytes
    level = stager.level(Holds.FACTORS)
    bias = COPIES * round_up(cube.n * block.target.type.bytes, level.alignment)
    spare = level.free - stager.declared_factors - bias - 2 * COPIES * level.alignment
    problems = [text for w in block.windows if (text := cube.loader and w.violation(cube.loader))]
    if problems or not box.is_tight or needed > spare:
        reason = problems[0] if problems else "its windows are too large"
        note = f"{halo.label} is expanded by im2col in {halo.level}, as {reason}"
        stager.notes.append(f"line {generic.line}: {note}")
        return None
    stager.windows[halo.name] = conv.spatial
    left = replaced(block.left, {element: box.at(halo, element.indices)})
    transfers = [box.transfer(halo, generic.line), *transfers]
    # Without room for double buffers, there is one copy of each.
    single = {t.buffer: t.buffer.but(copies=1) for t in transfers if COPIES * needed > spare}
    left, right = substitute((left, right), single)
    transfers = [Transfer(*substitute((t.buffer, t.before), single)) for t in transfers]
    return CubeProduct(generic, block.target, left, right), transfers


def _through_cube(
    block: CubeProduct, staged: list[Transfer], axis: Index | None, whole: Generic, stager: Stager
) -> Body:
    """Multiply a block whose factors are `staged`. `axis` is the cube's depth in the `whole`."""
    cube = stager.hardware.cube
    assert cube
    depth = block.generic.axes[whole.axes.index(axis)] if axis else None
    inner = TileLoops({a: stager.unit_tile(a) for a in block.generic.serial if a is not depth})
    if depth:
        label = f"{depth.label}_{stager.level(Holds.LEFT).name}"
        inner.tiles[depth] = stager.tile(depth, block.sides(cube)[2][1], label)
    step = _restricted(block, inner)
    axes, serial, transfers, factors = step.generic.axes, step.generic.serial, [], []
    for value, what, own in (
        (step.left, Holds.LEFT, block.rows + serial),
        (step.right, Holds.RIGHT, serial + block.columns),
    ):
        if _is_in(value, what, stager):
            factors.append(value)
        else:
            local = stager.temporary(_label(value), value.type, own, what)
            transfers.append(Transfer(local.buffer, copy(local, value, axes, whole.line)))
            factors.append(local)
    update = step.on(step.target, *factors).generic
    return with_transfers(staged, inner.around(with_transfers(transfers, [update]), block.generic))


def _restricted(product: CubeProduct, tiling: TileLoops) -> CubeProduct:
    """One tile of a product. Only reduction axes are tiled, so the target is unchanged."""
    ranges, generic = tiling.ranges, restricted(product.generic.but(body=()), tiling.ranges)
    pairs = zip(product.generic.axes, generic.axes, strict=True)
    moves = {old: ranges[old].start + new for old, new in pairs if old in ranges}
    return CubeProduct(generic, product.target, *substitute((product.left, product.right), moves))


def _staged_factor(
    product: CubeProduct, factor: Expr, stager: Stager
) -> tuple[Expr, list[Transfer]]:
    """A factor copied to `FACTORS`, with an element for each point of its axes."""
    generic = product.generic
    if _is_on_cube(factor, stager):
        return factor, []
    axes = [axis for axis in generic.axes if axis in factor.names]
    local = stager.temporary(_label(factor), factor.type, axes, Holds.FACTORS)
    return local, [Transfer(local.buffer, copy(local, factor, generic.axes, generic.line))]


def _label(factor: Expr) -> str:
    return (element_of(factor) or arrays_in(factor)[0]).buffer.label
