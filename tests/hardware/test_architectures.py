"""The tables of names, against the LLVM that is installed."""

import subprocess
from importlib.resources import files

import pytest

from kachel.hardware.architectures import ARCHITECTURES

LLC = str(files("llvm") / "bin" / "llc")


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_feature_implies_only_earlier_ones(arch):
    earlier = set()
    for name, feature in ARCHITECTURES[arch].features.items():
        assert earlier.issuperset(feature.implies), name
        earlier.add(name)


@pytest.mark.parametrize(("arch", "base"), [("x86_64", "x86-64"), ("aarch64", "generic")])
def test_llvm_knows_every_name_and_tuning_selects_no_instructions(arch, base):
    if arch.replace("_", "-") not in subprocess.check_output([LLC, "--version"], text=True):
        pytest.skip(f"this LLVM has no {arch} target")
    known = ARCHITECTURES[arch]

    def function(number, cpu, features):
        listed = ",".join(f"+{name}" for name in features)
        attributes = f'"target-cpu"="{base}" "tune-cpu"="{cpu}" "target-features"="{listed}"'
        return f"""define <4 x half> @f{number}(<4 x half> %a, <4 x half> %b) {attributes} {{
            %c = fadd <4 x half> %a, %b
            ret <4 x half> %c
        }}"""

    def assembly(targets):
        text = "\n".join(function(number, *target) for number, target in enumerate(targets))
        command = [LLC, f"-mtriple={arch}-linux-gnu"]
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
        assert done.stderr == ""
        return done.stdout

    half_instruction = {"x86_64": "vcvtph2ps", "aarch64": "fadd\tv0.4h"}[arch]
    assert half_instruction in assembly(("generic", known.closure([f])) for f in known.features)
    assert half_instruction not in assembly((cpu, known.closure([])) for cpu in known.cpus)
