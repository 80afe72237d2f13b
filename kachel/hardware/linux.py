"""What Linux reports under /proc and /sys. Containers and virtual machines can hide any of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Cache:
    capacity: int
    line: int
    shared: bool


def cpu_info(root: Path) -> dict[str, str]:
    """The first processor's entry. Reading them all is slow on a large machine."""
    try:
        with (root / "proc/cpuinfo").open(errors="replace") as file:
            pairs = [line.partition(":") for line in takewhile(str.strip, file)]
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in pairs}


def physical_cores(root: Path, cpus: Iterable[int]) -> int:
    """The hardware threads of one core count once, as they share its FMA units and caches."""
    return len({_siblings(root, cpu) for cpu in cpus})


def ghz(root: Path, cpu: int) -> float | None:
    """The highest frequency. The current one changes from call to call."""
    return round(_number(_read(_folder(root, cpu) / "cpufreq/cpuinfo_max_freq")) / 1e6, 2) or None


def caches(root: Path, cpu: int) -> dict[int, Cache]:
    """The data caches, by level."""
    found = {}
    for index in sorted(_folder(root, cpu).glob("cache/index*")):
        capacity = _number(_read(index / "size").removesuffix("K")) << 10
        if not capacity or _read(index / "type") == "Instruction":
            continue
        line = _number(_read(index / "coherency_line_size"))
        shared = _read(index / "shared_cpu_list") not in ("", str(cpu), _siblings(root, cpu))
        found[_number(_read(index / "level"))] = Cache(
            capacity, line if line.bit_count() == 1 else 64, shared
        )
    return found


def quotas(root: Path) -> Iterator[int]:
    """Each limit on this process's CPU time, in cores, rounded up."""
    for group in _control_groups(root):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        words = _read(group / "cpu.max").split() or version_1
        quota, period = _number(words[0]), _number(words[-1])
        if quota and period:
            yield math.ceil(quota / period)


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's CPU control groups and of their visible ancestors."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or "cpu" in controllers.split(",")):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").split("\n"):
        mount, _, system = line.partition(" - ")
        kind, options = system.partition(" ")[0], system.rpartition(" ")[2].split(",")
        if kind not in groups or (kind == "cgroup" and "cpu" not in options):
            continue
        top, point = mount.split(" ")[3:5]
        group = groups[kind]
        inside = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
        for folder in (inside, *inside.parents):
            yield root / point.lstrip("/") / folder


def _siblings(root: Path, cpu: int) -> str:
    return _read(_folder(root, cpu) / "topology/thread_siblings_list") or str(cpu)


def _folder(root: Path, cpu: int) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _number(text: str) -> int:
    """0 stands for unknown, and for no limit, which is written "max" or "-1"."""
    return int(text) if text.isdecimal() else 0
