import re
from dataclasses import replace

import pytest

from kachel import hardware
from kachel.hardware import HardwareError, Holds

PLATFORM = """\
# A made-up chip, laid out like the files that CANN ships.
#****
[version]
SoC_version=Ascend999X1
Short_SoC_version=Ascend999

[SoCInfo]
ai_core_cnt=5
cube_core_cnt=5
vector_core_cnt=10
memory_type=
memory_size=1073741824
l2_size=4194304
core_type_list=CubeCore,VectorCore

[AICoreSpec]
cube_freq=1200
cube_m_size=16
cube_n_size=32
cube_k_size=8
l0_a_size=32768
l0_b_size=16384
l0_c_size=65536
l1_size=262144
bt_size=512
ub_size=131072
ubblock_size=64

[AICoreMemoryRates]
ddr_rate=20
l2_read_rate=70
l2_write_rate=50
l1_to_l0_a_rate=128
l1_to_l0_b_rate=64

[AICoreintrinsicDtypeMap]
0=Intrinsic_one|float16,float32
0=Intrinsic_two|100%,""
2=Intrinsic_mmad|s32s8s8,f32f16f16
3=Intrinsic_mmad_sp|f322f32

[VectorCoreSpec]
ub_size=1
"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="chip.ini"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return hardware.load(tmp_path / name)

    return load


def capacities(chip):
    return {level.name: level.capacity for level in chip.levels}


@pytest.mark.parametrize(
    ("name", "cubes", "ghz", "ub", "l0c", "bt", "l2"),
    [
        ("ascend910b", 24, 1.85, 196_608, 131_072, 1024, 192),
        ("ascend910_93", 24, 1.85, 196_608, 131_072, 1024, 192),
        ("ascend950", 32, 1.65, 253_952, 262_144, 4096, 128),
    ],
)
def test_the_built_in_chips(name, cubes, ghz, ub, l0c, bt, l2):
    chip = hardware.load(name)
    assert (chip.name, chip.cube.count, chip.cores, chip.ghz) == (name, cubes, 2 * cubes, ghz)
    fixed = {"L1": 524_288, "L0A": 65_536, "L0B": 65_536}
    assert capacities(chip) == {"UB": ub, "L0C": l0c, "BT": bt, "L2": l2 << 20, **fixed}
    assert chip.cube.loader == hardware.Loader(255, 63, 63, 255, 16)
    assert hardware.for_host(chip) == chip
    assert "isa" not in str(chip)


def test_a_platform_file(load):
    chip = load(PLATFORM)
    assert (chip.name, chip.cores, chip.ghz) == ("Ascend999X1", 10, 1.2)
    assert (chip.cube.count, chip.cube.m, chip.cube.n, chip.cube.k_bytes) == (5, 16, 32, 16)
    assert list(capacities(chip).values()) == [131072, 262144, 32768, 16384, 65536, 512, 1 << 22]
    assert {level.alignment for level in chip.scratchpads.values()} == {64}
    assert [chip.holder(side).rate for side in (Holds.LEFT, Holds.RIGHT)] == [128, 64]
    assert (chip.levels[-1].rate, chip.levels[-1].write_rate) == (70, 50)
    assert (chip.memory_rate, chip.memory_capacity) == (20, 1 << 30)
    assert load(str(chip), "copy.toml") == chip


def test_a_platform_file_as_people_save_it(load):
    untidy = PLATFORM.replace("l0_b_size=16384", "\tl0_b_size = 16384  # halved")
    assert load("\ufeff" + untidy.replace("\n", "\r\n"), "CHIP.INI") == load(PLATFORM)


def test_an_older_chip_has_one_kind_of_core_and_no_bias_table(load):
    chip = load(PLATFORM.replace("cube_core_cnt=5\n", "").replace("bt_size=512\n", ""))
    assert (chip.cores, chip.cube.count, chip.holder(Holds.BIAS)) == (5, 5, None)


def test_what_a_platform_file_leaves_empty_or_out_has_a_default(load):
    text = re.sub(r"(memory_size|l2_size|\w+_rate)=\d+", r"\1=", PLATFORM)
    chip, usual = load(text.replace("cube_freq=1200\n", "")), hardware.load("ascend910b")
    assert (chip.memory_capacity, "L2" in capacities(chip)) == (None, False)
    assert (chip.ghz, chip.memory_rate) == (usual.ghz, usual.memory_rate)
    assert [chip.holder(side).rate for side in (Holds.LEFT, Holds.RIGHT)] == [512, 256]


@pytest.mark.parametrize(
    ("entries", "flag", "types"),
    [
        ("s32s8s8,f32f16f16,u8s8,f16u2,h322f32", "", {"f16", "i8"}),
        ("f162f32,f32f32f32", "support_bf16=1", {"f16", "f32", "bf16"}),
        ("s8, bf162f32, f322f32", "support_bf16=0", {"i8", "bf16", "f32"}),
        ("s16s16,f16s8,f162s32", "", {"i16"}),
        ("", "", {"f16", "i8"}),
    ],
)
def test_the_types_of_the_cube_are_those_of_its_instruction(load, entries, flag, types):
    text = PLATFORM.replace("s32s8s8,f32f16f16", entries).replace("memory_type=", flag)
    assert set(load(text).cube.types) == types


def test_a_description_that_was_saved_without_the_rules_keeps_them(load):
    chip = hardware.load("ascend910b")
    rules = "blocked|stages_bias|one_image|whole_windows|even_steps"
    text, count = re.subn(rf"({rules}) = true\n", "", str(chip))
    assert (count, load(text, "old.toml")) == (5, chip)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("l0_a_size=32768", "l0_a_size=0", "[AICoreSpec] l0_a_size must be from 256"),
        ("ub_size=131072", "ub_size=", "[AICoreSpec] ub_size is missing"),
        ("ub_size=131072", "ub_size=big", "[AICoreSpec] ub_size must be an integer, not 'big'"),
        ("l1_size=262144", "l1_size=-1", "[AICoreSpec] l1_size must be from 256"),
        ("ddr_rate=20", "ddr_rate=nan", "[AICoreMemoryRates] ddr_rate must be from"),
        ("[SoCInfo]", "[Other]", "[SoCInfo] cube_core_cnt is missing"),
        ("=Ascend999X1", "=" + "x" * 65, "name must be"),
        ("[version]", "", "not an .ini file"),
        ("[version]", "[version]\n=1", "not an .ini file"),
        ("#****", "#" * 300_000, "limited to 262,144 bytes"),
    ],
    ids=lambda value: value[:16],
)
def test_a_fault_in_a_platform_file_is_named(load, old, new, message):
    with pytest.raises(HardwareError, match=r"chip\.ini: .*" + re.escape(message)):
        load(PLATFORM.replace(old, new, 1))


def test_a_platform_file_must_be_text(load):
    with pytest.raises(HardwareError, match="UTF-8"):
        load(PLATFORM.encode("utf-16"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('holds = "left"', 'holds = "right"', "levels[3].holds repeats 'right'"),
        ('holds = "sums"', "rate = 1", "levels must have one with holds = 'sums'"),
        ('holds = "sums"', 'holds = "sum"', "did you mean 'sums'"),
        ("shared = false", "shared = true", "a scratchpad belongs to one core"),
        ('"f16"', '"f8"', "cores.cube.types[0] cannot be 'f8'"),
        ("stride = 63", "stride = 0", "cores.cube.loader.stride must be from 1"),
        ("[memory]", '[isa]\narch = "x86_64"\n[memory]', "isa must be left out"),
    ],
)
def test_a_fault_in_a_description_with_scratchpads_is_named(load, old, new, message):
    with pytest.raises(HardwareError, match=re.escape(message)):
        load(str(hardware.load("ascend910b")).replace(old, new, 1), "chip.toml")


def test_only_a_cube_has_more_than_one_scratchpad():
    chip = hardware.load("ascend910b")
    assert hardware.load(replace(chip, cube=None, levels=chip.levels[:1])).cube is None
    with pytest.raises(HardwareError, match=r"cores\.cube is missing"):
        hardware.load(replace(chip, cube=None))
