"""Reads and validates descriptions. The ranges keep LLVM from aborting and the search short."""

from __future__ import annotations

import math
import tomllib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kachel.hardware.architectures import ARCHITECTURES, GPUS, PTX
from kachel.hardware.description import (
    CPU_ONLY,
    FORMAT,
    Cube,
    Gpu,
    Hardware,
    HardwareError,
    Holds,
    Isa,
    Level,
    Loader,
    VectorUnit,
)
from kachel.hardware.table import Table, read_bytes, show
from kachel.hardware.tuned import PACKINGS, Choice, Sizes, Tuned

MAX_DOTS = 200
"""In a line. The time to read a dotted key grows with the square of its parts."""
MAX_CORES = 1024
MAX_LEVELS = 8
MIN_CAPACITY = 256
MAX_SCRATCHPAD = 1 << 26
"""Each thread of the host gets an arena of this size."""

_CUBE_TYPES = ("i8", "i16", "i32", "f16", "bf16", "f32", "f64")
_FINISHES = ("add", "sub", "mul", "min", "max")
_CUBE_NEEDS = (Holds.FACTORS, Holds.LEFT, Holds.RIGHT, Holds.SUMS)
_FOLDER = r"[a-z][a-z0-9_]*"
_LEVEL_KEYS = "name capacity reserved alignment rate shared holds write_rate"
_RESERVED = ("memory", "registers")
_NAME = r"[^\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]{1,64}"
"""Any text without control characters, line breaks or lone surrogates."""


def read_toml(path: Path) -> dict[str, Any]:
    data = read_bytes(path)
    if any(line.count(b".") > MAX_DOTS for line in data.split(b"\n") if line[:1] != b"#"):
        raise HardwareError(f"{path}: nested too deeply: a line has over {MAX_DOTS} dots")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise HardwareError(f"{path}: not TOML in UTF-8: {error}") from None
    except RecursionError:
        raise HardwareError(f"{path}: nested too deeply") from None


def read_table(values: dict[str, Any], source: str, host: Callable[[], Hardware]) -> Hardware:
    """A chip with scratchpads is emulated, so gets the instruction set of `host`."""
    top = Table(values, source)
    if (version := top.get("format", int)) != FORMAT:  # First, as other formats have other keys.
        top.fail("format", f"is {show(version)}, and this version of Kachel reads {FORMAT}")
    top.allow("format name target ghz isa gpu cores levels memory tuned")
    cores = top.table("cores", "vector cube")
    core = cores.table("vector", "count bytes registers fma_units fma_latency loads")
    name = top.word("name", _NAME, "1 to 64 letters or other characters, on one line")
    levels, memory = _levels(top), top.table("memory", "rate capacity")
    held = [level.holds for level in levels if level.holds]
    _check_scratchpads(top, held, has_cube="cube" in cores)
    gpu = _gpu(top, levels) if "gpu" in top else None
    if held or gpu:
        core = replace(core, values={**CPU_ONLY, **core.values})
    return Hardware(
        name=name,
        cores=core.integer("count", 1, MAX_CORES),
        ghz=top.number("ghz", 0.01, 100),
        isa=host().isa if held else Isa("nvptx64", gpu.arch, (PTX,)) if gpu else _isa(top),
        vector=VectorUnit(
            bytes=core.power_of_two("bytes", 8, 256),
            registers=core.integer("registers", 8, 64),
            fma_units=core.integer("fma_units", 1, 8),
            fma_latency=core.integer("fma_latency", 1, 16),
            loads=core.integer("loads", 1, 8),
        ),
        levels=levels,
        memory_rate=memory.rate(),
        memory_capacity=memory.integer("capacity", 1, 1 << 56) if "capacity" in memory else None,
        cube=_cube(cores) if "cube" in cores else None,
        tuned=tuple(map(_tuned, top.tables("tuned", "op arguments tiles statements"))),
        gpu=gpu,
        named_target=top.word("target", _FOLDER, "a folder's name") if "target" in top else None,
    )


def _gpu(top: Table, levels: tuple[Level, ...]) -> Gpu:
    if "isa" in top:
        top.fail("isa", "must be left out: the instructions of a GPU are named by gpu.arch")
    if any(level.holds for level in levels) or levels[0].shared or levels[0].name in _RESERVED:
        top.fail("levels", "of a GPU must start with one core's shared memory, and have no holds")
    if levels[0].alignment < 8:
        top.fail("levels", "of a GPU must align shared memory to at least 8 bytes")
    keys = "arch warp block threads registers transaction widest_load latency launch"
    table = top.table("gpu", keys)
    warp = table.power_of_two("warp", 2, 32)
    block = table.power_of_two("block", warp, 1024)
    threads = table.integer("threads", block, 4096)
    return Gpu(
        arch=table.choice("arch", GPUS),
        warp=warp,
        block=block,
        threads=threads,
        registers=table.integer("registers", threads, 64 * threads),
        transaction=table.power_of_two("transaction", 8, 256),
        widest_load=table.power_of_two("widest_load", 8, 32),
        latency=table.integer("latency", 1, 1 << 20),
        launch=table.integer("launch", 1, 1 << 20),
    )


def _isa(top: Table) -> Isa:
    table = top.table("isa", "arch cpu features")
    arch = table.choice("arch", ARCHITECTURES)
    known = ARCHITECTURES[arch]
    features = known.closure(table.choices("features", known.features))
    return Isa(arch, table.choice("cpu", known.cpus, "generic"), features)


def _cube(cores: Table) -> Cube:
    table = cores.table("cube", "count m n k_bytes types finishes loader blocked stages_bias")
    return Cube(
        count=table.integer("count", 1, MAX_CORES),
        m=table.power_of_two("m", 1, 256),
        n=table.power_of_two("n", 1, 256),
        k_bytes=table.power_of_two("k_bytes", 1, 1024),
        types=table.choices("types", _CUBE_TYPES),
        finishes=table.choices("finishes", _FINISHES) if "finishes" in table else (),
        loader=_loader(table) if "loader" in table else None,
        blocked=table.get("blocked", bool, default=True),
        stages_bias=table.get("stages_bias", bool, default=True),
    )


def _loader(cube: Table) -> Loader:
    limits, rules = "padding stride dilation side width", "one_image whole_windows even_steps"
    table = cube.table("loader", f"{limits} {rules}")
    values: dict[str, Any] = {key: table.get(key, bool, default=True) for key in rules.split()}
    values |= {key: table.integer(key, key != "padding", 1 << 31) for key in limits.split()}
    return Loader(**values)


def _tuned(table: Table) -> Tuned:
    statements = table.tables("statements", "statement vector registers tile packed threaded")
    names = table.get("op", str), table.get("arguments", str)
    return Tuned(*names, _sizes(table, "tiles"), tuple(map(_choice, statements)))


def _choice(table: Table) -> Choice:
    packed = table.mapping("packed")
    return Choice(
        table.get("statement", str),
        table.get("vector", str),
        _sizes(table, "registers"),
        _sizes(table, "tile"),
        tuple((name, packed.choice(name, PACKINGS)) for name in packed.values),
        table.get("threaded", bool),
    )


def _sizes(table: Table, key: str) -> Sizes:
    sizes = table.mapping(key)
    return tuple((name, sizes.integer(name, 1, 1 << 62)) for name in sizes.values)


def _levels(top: Table) -> tuple[Level, ...]:
    if not 1 <= (count := len(top.get("levels", list))) <= MAX_LEVELS:
        top.fail("levels", f"must have 1 to {MAX_LEVELS} entries, not {count}")
    levels: dict[str, Level] = {}
    for table in top.tables("levels", _LEVEL_KEYS):
        level = _level(table)
        if level.name in levels:
            table.fail("name", f"repeats {level.name!r}")
        if level.holds and level.holds in (other.holds for other in levels.values()):
            table.fail("holds", f"repeats '{level.holds}'")
        levels[level.name] = level
    return tuple(levels.values())


def _level(table: Table) -> Level:
    name = table.word("name", r"[A-Za-z]\w{0,15}", "a name of 1 to 16 characters, like L1")
    holds = Holds(table.choice("holds", list(map(str, Holds)))) if "holds" in table else None
    capacity = table.integer("capacity", MIN_CAPACITY, MAX_SCRATCHPAD if holds else 1 << 40)
    reserved = table.integer("reserved", 0, capacity - MIN_CAPACITY, 0)
    alignment = table.power_of_two("alignment", 1, min(4096, capacity - reserved), 64)
    shared = table.get("shared", bool, default=False)
    if holds and shared:
        table.fail("shared", "must be false: a scratchpad belongs to one core")
    if holds and name in _RESERVED:
        table.fail("name", f"cannot be {name!r} for a scratchpad")
    rate = math.inf if holds and "rate" not in table else table.rate()
    write_rate = table.rate("write_rate") if "write_rate" in table else None
    return Level(name, capacity, reserved, alignment, rate, shared, holds, write_rate)


def _check_scratchpads(top: Table, held: list[Holds], *, has_cube: bool) -> None:
    if held and "isa" in top:
        top.fail("isa", "must be left out: plans for scratchpads run in the host's instructions")
    for what in (*[Holds.VECTORS] * bool(held), *_CUBE_NEEDS * has_cube):
        if what not in held:
            top.fail("levels", f"must have one with holds = '{what}'")
    if not has_cube and len(held) > 1:
        top.fail("cores.cube", "is missing, and only a cube has more than one scratchpad")
