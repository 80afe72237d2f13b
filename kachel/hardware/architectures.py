"""The CPU and feature names that may reach LLVM, which aborts the process on some others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    flag: str
    """Its name in Linux's /proc/cpuinfo."""
    implies: tuple[str, ...] = ()
    """At least those that LLVM turns on with it."""


@dataclass(frozen=True)
class Architecture:
    baseline: str
    """The feature that every such CPU has."""
    features: Mapping[str, Feature]
    cpus: tuple[str, ...]

    def closure(self, names: Iterable[str]) -> tuple[str, ...]:
        """`names`, the baseline and all that they imply, in a fixed order."""
        found = {self.baseline, *names}
        for name in reversed(list(self.features)):  # A feature implies only earlier ones.
            if name in found:
                found.update(self.features[name].implies)
        return tuple(name for name in self.features if name in found)

    def usable(self, flags: Iterable[str]) -> tuple[str, ...]:
        """The features of a CPU with these flags. A hypervisor can hide one that others need."""
        listed = set(flags)
        present = {name for name, feature in self.features.items() if feature.flag in listed}
        present.update(self.closure([]))
        return self.closure(name for name in present if present.issuperset(self.closure([name])))


_X86_FEATURES = {
    "sse2": Feature("sse2"),
    "sse3": Feature("pni", ("sse2",)),
    "ssse3": Feature("ssse3", ("sse3",)),
    "sse4.1": Feature("sse4_1", ("ssse3",)),
    "sse4.2": Feature("sse4_2", ("sse4.1",)),
    "popcnt": Feature("popcnt"),
    "lzcnt": Feature("abm"),
    "bmi": Feature("bmi1"),
    "bmi2": Feature("bmi2"),
    "avx": Feature("avx", ("sse4.2",)),
    "avx2": Feature("avx2", ("avx",)),
    "fma": Feature("fma", ("avx",)),
    "f16c": Feature("f16c", ("avx",)),
    "avxvnni": Feature("avx_vnni", ("avx2",)),
    "avx512f": Feature("avx512f", ("avx2", "fma", "f16c")),
    "avx512cd": Feature("avx512cd", ("avx512f",)),
    "avx512vl": Feature("avx512vl", ("avx512f",)),
    "avx512dq": Feature("avx512dq", ("avx512vl",)),
    "avx512bw": Feature("avx512bw", ("avx512dq",)),
    "avx512vbmi": Feature("avx512vbmi", ("avx512bw",)),
    "avx512vbmi2": Feature("avx512_vbmi2", ("avx512bw",)),
    "avx512vnni": Feature("avx512_vnni", ("avx512bw",)),
    "avx512bf16": Feature("avx512_bf16", ("avx512bw",)),
    "avx512fp16": Feature("avx512_fp16", ("avx512bw",)),
}

_X86_CPUS = """
    generic x86-64 nehalem westmere sandybridge ivybridge haswell broadwell skylake skylake-avx512
    cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake alderlake raptorlake
    meteorlake arrowlake lunarlake sapphirerapids emeraldrapids graniterapids sierraforest
    znver1 znver2 znver3 znver4 znver5
"""

_ARM_FEATURES = {
    "fp-armv8": Feature("fp"),
    "neon": Feature("asimd", ("fp-armv8",)),
    "lse": Feature("atomics"),
    "fullfp16": Feature("asimdhp", ("neon",)),
    "dotprod": Feature("asimddp", ("neon",)),
    "i8mm": Feature("i8mm", ("neon",)),
    "bf16": Feature("bf16", ("neon",)),
}

_ARM_CPUS = """
    generic cortex-a53 cortex-a55 cortex-a72 cortex-a76 cortex-a78 cortex-x1 cortex-x2 cortex-x3
    neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3 ampere1 tsv110
    apple-m1 apple-m2 apple-m3 apple-m4
"""

GPUS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_90a")
PTX = "ptx80"
"""The oldest version that has all of those, so that the most drivers can read it."""

ARCHITECTURES = {
    "x86_64": Architecture("sse2", _X86_FEATURES, tuple(_X86_CPUS.split())),
    "aarch64": Architecture("neon", _ARM_FEATURES, tuple(_ARM_CPUS.split())),
}
