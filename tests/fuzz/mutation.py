"""Damaged sources and descriptions: `python -m tests.fuzz.mutation FIRST_SEED COUNT`.

The only outcomes allowed are a result and an error of Kachel's own.
"""

import random
import re
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np

import kachel
from kachel import hardware
from kachel.dsl.module import parse_module
from tests.language import examples

ROOT = Path(__file__).parents[2]
TOKEN = re.compile(r"\w+|[-+*/<>=!?]+|\n *|.")
ODD_TOKENS = (
    *("0", "-1", "1e999", "2**62", "9" * 30, "0.5", "nan", "inf", "True", "true", '""', '"'),
    *("(", ")", "[", "]", "[]", "()", "{}", ",", ":", ".", "\\", "\t", "\n", "\0", "é", "@", "#"),
    *("def", "return", "break", "while", "not", "import", "dynamic", "tiles", "span", "f16"),
)
GALLERY = (ROOT / "examples" / "gallery.tile").read_text(encoding="utf-8")
SOURCES = [text for name, text in vars(examples).items() if name.isupper() and "op " in str(text)]
SOURCES += re.findall(r"(?:^def (?:.+\n)+\n)*^op (?:.+\n)+", GALLERY, re.MULTILINE)
DESCRIPTIONS = [str(hardware.load(name)) for name in hardware.builtin_names() if name != "host"]


def mutated(text, chooser):
    tokens = TOKEN.findall(text)
    places = [at for at, token in enumerate(tokens) if token != " "]
    for _ in range(chooser.choice([1, 1, 1, 2, 4])):
        at, other = chooser.sample(places, 2)
        alike = [t for t in tokens if t[:1].isalnum() == tokens[at][:1].isalnum()]
        odd = chooser.choice(ODD_TOKENS)
        changes = "", odd, f"{tokens[at]} {odd}", tokens[other], *chooser.choices(alike, k=4)
        tokens[at] = chooser.choice(changes)
    return "".join(tokens)


def try_source(seed):
    """Whether the damaged source was still accepted."""
    chooser = random.Random(seed)
    source = mutated(chooser.choice(SOURCES), chooser)
    with suppress(kachel.CompileError):
        module = parse_module(source)
        return bool([module.op(name).program() for name in module.op_names])
    return False


def try_description(seed, folder):
    """Whether the damaged description was still accepted, and could be planned for."""
    chooser, path = random.Random(seed), folder / "machine.toml"
    path.write_text(mutated(chooser.choice(DESCRIPTIONS), chooser), encoding="utf-8")
    with suppress(hardware.HardwareError, kachel.CompileError):
        op = kachel.compile(examples.LINEAR, hardware=path)
        return bool(op.plan(*(np.ones(shape, "f4") for shape in [(70, 90), (90, 50), 50])))
    return False


def main(first, count):
    accepted = failed = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            try:
                accepted += try_source(seed) if seed % 4 else try_description(seed, Path(folder))
            except Exception:
                failed += 1
                print(f"{traceback.format_exc(limit=-3)}seed {seed} failed\n", flush=True)
    print(f"{accepted} accepted, {count - accepted - failed} refused, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
