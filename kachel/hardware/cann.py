"""Reads the platform files of Huawei's CANN toolkit, such as `Ascend910B1.ini`."""

from __future__ import annotations

import configparser
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from kachel.hardware.description import HardwareError
from kachel.hardware.reader import MAX_CORES, MAX_SCRATCHPAD, MIN_CAPACITY
from kachel.hardware.table import Table, read_bytes

_SIZES = {
    "UB": "ub_size",
    "L1": "l1_size",
    "L0A": "l0_a_size",
    "L0B": "l0_b_size",
    "L0C": "l0_c_size",
    "BT": "bt_size",
}
_TYPES = {"f16": "f16", "bf16": "bf16", "f32": "f32", "s8": "i8", "s16": "i16", "s32": "i32"}
"""Kachel's name for each of CANN's types that a cube may take."""
_UNSTATED_TYPES = ["f16", "i8"]
"""For a file that lists none: those of the oldest cubes."""


def read_platform(path: Path, template: dict[str, Any]) -> dict[str, Any]:
    """The keys of a description.

    `template` has those that no platform file gives, and the clock and rates that some leave out.
    """
    version, soc, core, rates, intrinsics = _sections(
        path, "version", "SoCInfo", "AICoreSpec", "AICoreMemoryRates", "AICoreintrinsicDtypeMap"
    )
    # The older chips have one kind of core, with both units.
    is_split = "cube_core_cnt" in soc or "ai_core_cnt" not in soc
    counts = ("cube_core_cnt", "vector_core_cnt") if is_split else ("ai_core_cnt",) * 2
    cubes, vectors = (soc.integer(key, 1, MAX_CORES) for key in counts)
    levels = {level["name"]: dict(level) for level in template["levels"]}
    soc = _with_defaults(soc, l2_size=0, memory_size=0)
    core = _with_defaults(core, cube_freq=round(template["ghz"] * 1000))
    rates = _with_defaults(
        rates,
        ddr_rate=template["memory"]["rate"],
        l2_read_rate=levels["L2"]["rate"],
        l2_write_rate=levels["L2"]["write_rate"],
        l1_to_l0_a_rate=levels["L0A"]["rate"],
        l1_to_l0_b_rate=levels["L0B"]["rate"],
    )
    if not core.values.get("bt_size"):
        del levels["BT"]
    for name in filter(_SIZES.__contains__, levels):
        least = MIN_CAPACITY + levels[name].get("reserved", 0)
        levels[name]["capacity"] = core.integer(_SIZES[name], least, MAX_SCRATCHPAD)
        levels[name]["alignment"] = core.power_of_two("ubblock_size", 1, MIN_CAPACITY)
    levels["L0A"]["rate"] = rates.rate("l1_to_l0_a_rate")
    levels["L0B"]["rate"] = rates.rate("l1_to_l0_b_rate")
    if soc.integer("l2_size", 0, 1 << 40):
        levels["L2"]["capacity"] = soc.integer("l2_size", MIN_CAPACITY, 1 << 40)
        levels["L2"]["rate"] = rates.rate("l2_read_rate")
        levels["L2"]["write_rate"] = rates.rate("l2_write_rate")
    else:
        del levels["L2"]
    m, n, k = (core.power_of_two(f"cube_{side}_size", 1, 256) for side in "mnk")
    cube = {**template["cores"]["cube"], "count": cubes, "m": m, "n": n, "k_bytes": 2 * k}
    cube["types"] = _cube_types(intrinsics, has_bf16=soc.values.get("support_bf16") == 1)
    memory = {"rate": rates.rate("ddr_rate")}
    if capacity := soc.integer("memory_size", 0, 1 << 56):
        memory["capacity"] = capacity
    return {
        **template,
        "name": version.get("SoC_version", str),
        "ghz": core.number("cube_freq", 10, 100_000) / 1000,
        "cores": {"vector": {**template["cores"]["vector"], "count": vectors}, "cube": cube},
        "levels": list(levels.values()),
        "memory": memory,
    }


def _with_defaults(table: Table, **defaults: float) -> Table:
    return replace(table, values={**defaults, **table.values})


def _cube_types(intrinsics: Table, *, has_bf16: bool) -> list[str]:
    """The factors in the line of the matrix instruction, `Intrinsic_mmad|s32s8s8,f162f32,s8`.

    An entry is both factors, perhaps after the sum, or their one type, perhaps with 2 and the sum.
    The files of the 910B leave `bf16` out of that line, and say `support_bf16=1` instead.
    """
    lines = (str(line).replace(" ", "").partition("|") for line in intrinsics.values.values())
    entries = [e for name, _, rest in lines if name == "Intrinsic_mmad" for e in rest.split(",")]

    def is_listed(factor: str) -> bool:
        total = "(f16|f32)" if "f" in factor else "s32"
        pattern = f"({total})?{factor}{factor}|{factor}(2{total})?"
        return any(re.fullmatch(pattern, entry) for entry in entries)

    types = (
        [_TYPES[each] for each in filter(is_listed, _TYPES)] if any(entries) else _UNSTATED_TYPES
    )
    return list(dict.fromkeys(types + ["bf16"] * has_bf16))


def _sections(path: Path, *names: str) -> list[Table]:
    """A key with no value counts as missing."""
    parser = configparser.ConfigParser(
        allow_no_value=True, inline_comment_prefixes=["#"], strict=False, interpolation=None
    )
    parser.optionxform = str  # type: ignore[method-assign, assignment]  # Keep the case of keys.
    data = read_bytes(path)
    try:
        # To the parser, an indented line would continue the value above.
        parser.read_file(map(str.strip, data.decode("utf-8-sig").splitlines()), path.name)
    except (configparser.Error, UnicodeDecodeError) as error:
        reason = str(error).splitlines()[0]
        raise HardwareError(f"{path}: not an .ini file in UTF-8: {reason}") from None
    sections = {name: parser.items(name) if parser.has_section(name) else [] for name in names}
    return [
        Table({key: _value(text) for key, text in items if text}, str(path), f"[{name}] ")
        for name, items in sections.items()
    ]


def _value(text: str) -> object:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text
