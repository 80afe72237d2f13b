import platform

import pytest

from kachel import hardware
from kachel.hardware import detect

AVX2 = "sse2 pni ssse3 sse4_1 sse4_2 avx avx2 fma f16c"
AVX512 = f"{AVX2} avx512f avx512vl avx512dq avx512bw"
CPU = "sys/devices/system/cpu/cpu"
VERSION_1 = "37 36 0:33 {} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct"
VERSION_2 = "46 36 0:42 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw"


@pytest.fixture
def linux(tmp_path):
    """Describes a machine that has only these files."""

    def describe(files, arch="x86_64", affinity=range(8)):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return hardware.load(detect.detect_linux(arch, affinity, tmp_path))

    return describe


def cache(index, level, kind, size, cpus):
    files = {"level": level, "type": kind, "size": size, "shared_cpu_list": cpus}
    return {f"{CPU}0/cache/index{index}/{name}": text for name, text in files.items()}


def test_detection_repeats():
    assert detect.detect_host() == detect.detect_host()
    assert [level.name for level in hardware.host().levels[:2]] == ["L1", "L2"]
    assert hardware.for_host(hardware.host()) is hardware.host()


def test_a_zen_5_with_two_threads_a_core(linux):
    machine = linux(
        {
            "proc/cpuinfo": f"vendor_id\t: AuthenticAMD\ncpu family\t: 26\n"
            f"flags\t\t: {AVX512} avx512_bf16\n\nflags : sse2",
            f"{CPU}0/cpufreq/cpuinfo_max_freq": 4_100_000,
            **{f"{CPU}{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)},
            **cache(0, 1, "Data", "48K", "0,4"),
            **cache(1, 1, "Instruction", "32K", "0,4"),
            **cache(2, 2, "Unified", "1024K", "0,4"),
            **cache(3, 3, "Unified", "32768K", "0-7"),
        }
    )
    assert (machine.cores, machine.ghz, machine.isa.cpu) == (4, 4.1, "znver5")
    assert (machine.vector.bytes, machine.vector.registers) == (64, 32)
    assert {"avx512bf16", "f16c", "fma"} <= set(machine.isa.features)
    assert [(each.name, each.capacity, each.rate, each.shared) for each in machine.levels] == [
        ("L1", 48 << 10, 128, False),
        ("L2", 1 << 20, 64, False),
        ("L3", 32 << 20, 24, True),
    ]


def test_a_feature_is_dropped_when_one_that_it_implies_is_hidden(linux):
    flags = AVX512.replace(" f16c", "")
    machine = linux({"proc/cpuinfo": f"vendor_id : GenuineIntel\nflags : {flags}"})
    assert machine.isa.features[-3:] == ("avx", "avx2", "fma")
    assert (machine.isa.cpu, machine.vector.bytes) == ("skylake", 32)


def test_a_neoverse(linux):
    info = "Features : fp asimd asimdhp bf16 sve\nCPU implementer : 0x41\nCPU part : 0xd40"
    machine = linux({"proc/cpuinfo": info}, "aarch64")
    features = ("fp-armv8", "neon", "fullfp16", "bf16")
    assert machine.isa == hardware.Isa("aarch64", "neoverse-v1", features)
    assert (machine.vector.bytes, machine.vector.fma_units) == (16, 4)


@pytest.mark.parametrize(("arch", "feature"), [("x86_64", "sse2"), ("aarch64", "neon")])
def test_a_machine_that_reports_nothing(linux, arch, feature):
    machine = linux({}, arch, affinity=[2, 5, 7])
    assert (machine.cores, machine.isa.cpu, machine.isa.features[-1]) == (3, "generic", feature)
    assert [level.name for level in machine.levels] == ["L1", "L2"]


@pytest.mark.parametrize(
    ("parent", "own", "cores"),
    [("max", "max", 8), ("max", 250_000, 3), (200_000, 600_000, 2), ("max", 1000, 1)],
)
def test_a_version_2_quota(linux, parent, own, cores):
    files = {
        "proc/self/cgroup": "0::/pods/mine",
        "proc/self/mountinfo": VERSION_2,
        "sys/fs/cgroup/pods/cpu.max": f"{parent} 100000",
        "sys/fs/cgroup/pods/mine/cpu.max": f"{own} 100000",
        "sys/fs/cgroup/pods/other/cpu.max": "100000 100000",
    }
    assert linux(files).cores == cores


@pytest.mark.parametrize(("quota", "cores"), [(-1, 8), (200_000, 2), (6_400_000, 8)])
@pytest.mark.parametrize(("mounted", "folder"), [("/", "docker/mine/"), ("/docker/mine", "")])
def test_a_version_1_quota(linux, mounted, folder, quota, cores):
    files = {
        "proc/self/cgroup": "3:cpuset:/elsewhere\n2:cpu,cpuacct:/docker/mine\n0::/",
        "proc/self/mountinfo": VERSION_1.format(mounted),
        f"sys/fs/cgroup/cpu/{folder}cpu.cfs_quota_us": quota,
        f"sys/fs/cgroup/cpu/{folder}cpu.cfs_period_us": 100_000,
    }
    assert linux(files).cores == cores


def test_a_mac():
    values = {
        "hw.physicalcpu": 10,
        "hw.perflevel0.physicalcpu": 8,
        "hw.perflevel0.l1dcachesize": 128 << 10,
        "hw.perflevel0.l2cachesize": 12 << 20,
        "hw.cachelinesize": 128,
        "hw.optional.arm.FEAT_FP16": 1,
    }
    machine = hardware.load(detect.detect_macos(lambda name: values.get(name, 0)))
    assert (machine.cores, machine.isa.features) == (8, ("fp-armv8", "neon", "fullfp16"))
    assert [(level.capacity, level.alignment, level.shared) for level in machine.levels] == [
        (128 << 10, 128, False),
        (12 << 20, 128, True),
    ]


def test_another_system_is_named(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(hardware.HardwareError, match="not on Windows"):
        detect.detect_host()
