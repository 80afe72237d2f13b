import re
from dataclasses import replace

import pytest

from kachel import hardware
from kachel.hardware import HardwareError, Isa

AVX2 = hardware.load("avx2")
TEXT = str(AVX2)


@pytest.fixture
def load_text(tmp_path):
    def load(text):
        path = tmp_path / "chip.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return hardware.load(path)

    return load


def test_builtin_names():
    assert hardware.builtin_names() == (
        "host",
        "ascend910_93",
        "ascend910b",
        "ascend950",
        "avx2",
        "avx512",
        "h100",
        "neon",
    )


@pytest.mark.parametrize("name", hardware.builtin_names())
def test_text_loads_back_equal(name, load_text):
    description = hardware.load(name)
    assert description.name == name
    assert {load_text(str(description))} == {description}


def test_the_first_format_stays_readable(load_text):
    text = """
        format = 1
        name = "small board"
        ghz = 2
        isa = { arch = "aarch64", features = ["fullfp16"] }
        levels = [{ name = "L1", capacity = 32768, rate = 16 }]
        memory = { rate = 2.5 }
        [cores.vector]
        count = 4
        bytes = 16
        registers = 32
        fma_units = 1
        fma_latency = 5
        loads = 3
    """
    assert load_text(text) == hardware.Hardware(
        "small board",
        cores=4,
        ghz=2,
        isa=Isa("aarch64", "generic", ("fp-armv8", "neon", "fullfp16")),
        vector=hardware.VectorUnit(bytes=16, registers=32, fma_units=1, fma_latency=5, loads=3),
        levels=(hardware.Level("L1", 32768, reserved=0, alignment=64, rate=16, shared=False),),
        memory_rate=2.5,
    )


@pytest.mark.parametrize(
    "text", ["\ufeff" + TEXT + "\n", TEXT.replace("\n", "\r\n"), TEXT.replace(" = ", "\t=\t")]
)
def test_the_editor_makes_no_difference(text, load_text):
    assert load_text(text) == AVX2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2\nnovel = 1", "format is 2, and this version of Kachel reads 1"),
        ("format = 1", "", "format is missing"),
        ("registers", "regsters", "cores.vector.regsters is not a known key; did you mean 'regis"),
        ("[memory]", "[ram]", "ram is not a known key; expected one of format, name"),
        ("[cores.vector]", "[cores.tensor]", "cores.tensor is not a known key"),
        ("count = 8", "count = 0", "cores.vector.count must be from 1 to 1,024, not 0"),
        ("count = 8", "count = true", "cores.vector.count must be an integer, not True"),
        ("count = 8", "count = 8.0", "cores.vector.count must be an integer, not 8.0"),
        ("count = 8", "count = 0x" + "f" * 5000, "not an integer of 20000 bits"),
        ("bytes = 32", "bytes = 24", "cores.vector.bytes must be a power of two, not 24"),
        ("bytes = 32", "bytes = 65536", "cores.vector.bytes must be from 8 to 256"),
        ("ghz = 3.0", "ghz = nan", "ghz must be from 0.01 to 100, not nan"),
        ("rate = 8", "rate = inf", "memory.rate must be from"),
        ("rate = 8", "rate = [8]", "memory.rate must be a number, not an array"),
        ("capacity = 32768", 'capacity = "32K"', "levels[0].capacity must be an integer"),
        ("reserved = 0", "reserved = 32768", "levels[0].reserved must be from 0 to 32,512"),
        ("alignment = 64", "alignment = 48", "levels[0].alignment must be a power of two"),
        ("shared = true", "shared = 1", "levels[2].shared must be true or false"),
        ('"L2"', '"L1"', "levels[1].name repeats 'L1'"),
        ('"L2"', '"L\\"2"', "levels[1].name must be a name"),
        ('name = "avx2"', 'name = "a\\nb"', "name must be 1 to 64 letters"),
        ('"x86_64"', '"riscv64"', "isa.arch cannot be 'riscv64'; expected one of x86_64, aarch64"),
        ('"generic"', '"i386"', "isa.cpu cannot be 'i386'"),
        ('"generic"', '"zen4"', "isa.cpu cannot be 'zen4'; did you mean 'znver4'?"),
        ('"sse2"', '"-sse2"', "isa.features[0] cannot be '-sse2'"),
        ('"sse2"', '"neon"', "isa.features[0] cannot be 'neon'"),
        ('"sse2"', "2", "isa.features[0] must be a string, not 2"),
        ("ghz = 3.0", "ghz = ", "not TOML in UTF-8: Invalid value (at line 3"),
        ("ghz = 3.0", "ghz = " + "9" * 5000, "not TOML in UTF-8"),
        ("ghz = 3.0", "ghz = " + "[" * 5000, "nested too deeply"),
        ("ghz = 3.0", "#" * 300_000, "limited to 262,144 bytes"),
    ],
    ids=lambda value: value[:24],
)
def test_an_error_names_the_file_and_the_key(old, new, message, load_text):
    with pytest.raises(HardwareError, match=r"chip\.toml: .*" + re.escape(message)):
        load_text(TEXT.replace(old, new, 1))


def test_any_value_of_another_type_is_refused_by_its_key(load_text):
    lines = TEXT.split("\n")
    for number, line in enumerate(lines):
        key, equals, _ = line.partition(" = ")
        for value in ("{}", "[[]]", "-1", "1979-05-27", '""') if equals else ():
            with pytest.raises(HardwareError, match=key):
                load_text("\n".join([*lines[:number], f"{key} = {value}", *lines[number + 1 :]]))


def test_what_is_no_description(load_text, tmp_path):
    with pytest.raises(HardwareError, match="not TOML in UTF-8"):
        load_text(TEXT.encode("utf-16"))
    with pytest.raises(HardwareError, match="directory"):
        hardware.load(tmp_path)
    with pytest.raises(HardwareError, match="did you mean 'avx512'"):
        hardware.load("avx-512")
    for name in ("", "a\0b", TEXT * 10):
        with pytest.raises(HardwareError, match="neither a file nor a built-in"):
            hardware.load(name)
    with pytest.raises(TypeError, match="not NoneType"):
        hardware.load(None)


def test_an_object_is_validated_like_a_file():
    assert hardware.load(AVX2) == AVX2
    with pytest.raises(HardwareError, match="levels must have 1 to 8 entries, not 0"):
        hardware.load(replace(AVX2, levels=()))
    with pytest.raises(HardwareError, match=r"hardware 'avx2': isa\.cpu"):
        hardware.load(replace(AVX2, isa=replace(AVX2.isa, cpu="pentium")))


@pytest.mark.parametrize(
    ("machine", "wanted", "runs"),
    [
        ("avx512", "avx2", True),
        ("avx2", "avx2", True),
        ("avx2", "avx512", False),
        ("neon", "avx2", False),
        ("avx512", "neon", False),
    ],
)
def test_only_the_hosts_instructions_are_compiled(machine, wanted, runs, monkeypatch):
    machine, wanted = hardware.load(machine), hardware.load(wanted)
    monkeypatch.setattr(hardware, "host", lambda: machine)
    assert hardware.for_host(wanted) == (wanted if runs else replace(wanted, isa=machine.isa))
