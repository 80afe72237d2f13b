"""Describes this machine from what its system reports. Nothing is timed, so the answer repeats."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable, Iterable
from pathlib import Path

from kachel.hardware import linux
from kachel.hardware.affinity import usable_cpus
from kachel.hardware.architectures import ARCHITECTURES
from kachel.hardware.description import Hardware, HardwareError, Isa, Level, VectorUnit
from kachel.hardware.linux import Cache
from kachel.hardware.reader import MAX_CORES

_USUAL_GHZ = 3.0
_USUAL_CACHES = {1: Cache(32 << 10, 64, shared=False), 2: Cache(512 << 10, 64, shared=False)}
_MEMORY_RATE = 8

_INTEL_BY_FEATURE = {
    "avx512fp16": "sapphirerapids",
    "avx512vbmi2": "icelake-server",
    "avx512f": "skylake-avx512",
    "avxvnni": "alderlake",
    "avx2": "skylake",
}
_ARM_BY_PART = {
    "0xd08": "cortex-a72",
    "0xd0b": "cortex-a76",
    "0xd0c": "neoverse-n1",
    "0xd40": "neoverse-v1",
    "0xd49": "neoverse-n2",
    "0xd4f": "neoverse-v2",
    "0xd84": "neoverse-v3",
    "0xd8e": "neoverse-n3",
}
_APPLE_FLAGS = {
    "LSE": "atomics",
    "FP16": "asimdhp",
    "DotProd": "asimddp",
    "I8MM": "i8mm",
    "BF16": "bf16",
}


def detect_host() -> Hardware:
    system, machine = platform.system(), platform.machine()
    if system == "Linux" and machine in ARCHITECTURES:
        return detect_linux(machine, usable_cpus(), Path("/"))
    if (system, machine) == ("Darwin", "arm64"):
        return detect_macos(_sysctl)
    raise HardwareError(
        f"Kachel runs on Linux (x86_64, aarch64) and macOS (arm64), not on {system} ({machine})"
    )


def detect_linux(arch: str, affinity: Iterable[int], root: Path) -> Hardware:
    cpus = sorted(affinity)
    info = linux.cpu_info(root)
    flags = info.get("flags") or info.get("Features", "")
    features = ARCHITECTURES[arch].usable(flags.split())
    isa = Isa(arch, _cpu_name(info, features), features)
    cores = min([linux.physical_cores(root, cpus), *linux.quotas(root)])
    return _describe(isa, cores, linux.ghz(root, cpus[0]), linux.caches(root, cpus[0]))


def detect_macos(sysctl: Callable[[str], int]) -> Hardware:
    """Only the performance cores count: an even split would wait for the others."""
    flags = [flag for name, flag in _APPLE_FLAGS.items() if sysctl(f"hw.optional.arm.FEAT_{name}")]
    isa = Isa("aarch64", "apple-m1", ARCHITECTURES["aarch64"].usable(flags))
    line = sysctl("hw.cachelinesize") or 128
    caches = {
        level: Cache(size, line, shared=level > 1)
        for level, key in enumerate(["l1dcachesize", "l2cachesize"], start=1)
        if (size := sysctl(f"hw.perflevel0.{key}") or sysctl(f"hw.{key}"))
    }
    cores = sysctl("hw.perflevel0.physicalcpu") or sysctl("hw.physicalcpu") or 1
    return _describe(isa, cores, None, caches)


def _sysctl(name: str) -> int:
    """An integer of up to 64 bits, or 0 if this macOS lacks it."""
    value, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return 0 if failed else value.value


def _cpu_name(info: dict[str, str], features: tuple[str, ...]) -> str:
    if info.get("CPU implementer") == "0x41":
        return _ARM_BY_PART.get(info.get("CPU part", ""), "generic")
    if info.get("CPU implementer") == "0x61":
        return "apple-m1"
    if info.get("vendor_id") == "GenuineIntel":
        names = (name for feature, name in _INTEL_BY_FEATURE.items() if feature in features)
        return next(names, "generic")
    if info.get("vendor_id") == "AuthenticAMD":
        zen = {"23": "znver2", "25": "znver4" if "avx512f" in features else "znver3"}
        return {**zen, "26": "znver5"}.get(info.get("cpu family", ""), "generic")
    return "generic"


def _vector_unit(isa: Isa) -> VectorUnit:
    if isa.arch == "aarch64":
        wide = isa.cpu.startswith(("apple", "neoverse-v"))
        return VectorUnit(16, 32, fma_units=4 if wide else 2, fma_latency=4, loads=3 if wide else 2)
    if "avx512f" in isa.features:
        units = 1 if isa.cpu == "znver4" else 2  # Zen 4 runs a vector as two halves.
        return VectorUnit(64, 32, fma_units=units, fma_latency=4, loads=units)
    return VectorUnit(32 if "avx" in isa.features else 16, 16, fma_units=2, fma_latency=4, loads=2)


def _describe(isa: Isa, cores: int, ghz: float | None, caches: dict[int, Cache]) -> Hardware:
    vector = _vector_unit(isa)
    nearest = vector.bytes * vector.loads
    second = 64 if isa.cpu == "znver5" else min(nearest, 32)
    rates = {1: nearest, 2: second, 3: 24 if isa.cpu.startswith("znver") else 12}
    levels = tuple(
        Level(f"L{level}", cache.capacity, 0, cache.line, rates[level], cache.shared)
        for level, cache in sorted({**_USUAL_CACHES, **caches}.items())
        if level in rates
    )
    cores = min(cores, MAX_CORES)
    return Hardware("host", cores, ghz or _USUAL_GHZ, isa, vector, levels, _MEMORY_RATE)
