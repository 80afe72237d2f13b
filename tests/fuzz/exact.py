"""Runs the body of an integer program as Python, on Python's own integers.

It shares no code with Kachel, and has one rule of its own: a value wraps where it is stored or
cast, and beyond 64 bits.
"""

import ast
import math
import re
from itertools import accumulate

import numpy as np

from tests.fuzz.model import Expected


def limits(type):
    bits = int(type[1:])
    return (0, 2**bits - 1) if type[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _wrapper(type):
    low, high = limits(type)
    return lambda value: (int(value) - low) % (high - low + 1) + low


def _f32(value):
    return float(np.array(value).astype(np.float32))


def python_random(*arguments):
    def mixed(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    left, right = 0x243F6A88, 0x85A308D3
    for value in arguments:
        left = (left + value) % 2**32
        right = (right + (value >> 32)) % 2**32 ^ mixed(left)
        left ^= mixed(right)
    return (left >> 8) / 2**24


CASTS = {f"{kind}{bits}": _wrapper(f"{kind}{bits}") for kind in "iu" for bits in (8, 16, 32, 64)}
CASTS |= {"f32": _f32, "f64": float}
FUNCTIONS = {
    "prod": math.prod,
    "argmax": lambda terms: max(enumerate(terms), key=lambda pair: pair[1])[0],
    "argmin": lambda terms: min(enumerate(terms), key=lambda pair: pair[1])[0],
    "LShift": lambda value, count: value << count if 0 <= count < 64 else 0,
    "RShift": lambda value, count: value >> (count if count >= 0 else 64),
    "popcount": lambda value, bits: (value % 2**bits).bit_count(),
    "clz": lambda value, bits: bits - (value % 2**bits).bit_length(),
    "sign": lambda value: (value > 0) - (value < 0),
    "clamp": lambda value, low, high: min(max(value, low), high),
    "random": python_random,
    "element_or": dict.get,
    "wrapped": lambda x: x if -(2**63) <= x < 2**63 else CASTS["i64"](x),
}


class _Stored(dict):
    """The elements of an output, or a scalar, by subscript. They start as zeros."""

    def __init__(self, type):
        self.cast = CASTS[type]

    def __missing__(self, key):
        return 0

    def __setitem__(self, key, value):
        super().__setitem__(key, self.cast(value))


class _Operators(ast.NodeTransformer):
    """Gives Kachel's meaning to what overflows, to shifts, and to `@`, which stands for `??`."""

    def visit(self, node):
        match node := self.generic_visit(node):
            case ast.BinOp(ast.Subscript(array, at), ast.MatMult(), default):
                return _call("element_or", array, at, default)
            case ast.BinOp(left, ast.LShift() | ast.RShift() as op, right):
                return _call("wrapped", _call(type(op).__name__, left, right))
            case ast.Call(ast.Name("popcount" | "clz" as name), [cast]):
                return _call(name, cast, ast.Constant(int(cast.func.id[1:])))
            case ast.BinOp(op=ast.Div()):
                return node
            case ast.BinOp() | ast.UnaryOp() | ast.Call(ast.Name("abs" | "sum" | "prod")):
                return _call("wrapped", node)
        return node


def _call(name, *arguments):
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _as_python(line, scalars):
    """`y[i] max= v for i in r` becomes `for i in r:` and `y[i] = max(y[i], v)` inside it."""
    indent, line = re.fullmatch(r"( *)(.*)", line).groups()
    line = re.sub(r"^parallel ", "for ", line).replace("??", "@")
    line = re.sub(r"^(\w+): (\w+)\[.*\]$", r"\1 = declared('\2')", line)
    line = re.sub(r"\w+", lambda word: word[0] + "[()]" * (word[0] in scalars), line)
    depths = list(accumulate((c in "([") - (c in ")]") for c in line))
    cuts = [found.start() for found in re.finditer(" for ", line) if not depths[found.start()]]
    statement, *loops = (line[a:b].strip() for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    statement = re.sub(r"^(if .*: )?(.*) (max|min)= (.*)", r"\1\2 = \3(\2, \4)", statement)
    parts = [*(f"{loop}:" for loop in loops), statement]
    return [indent + " " * depth + part for depth, part in enumerate(parts)]


def _keys(shape):
    return range(shape[0]) if len(shape) == 1 else np.ndindex(shape)


def run(lines, sizes, outputs, scalars, arguments):
    """`outputs` and `scalars` are all that the lines write."""
    names = {**CASTS, **FUNCTIONS, **sizes, **arguments, "declared": _Stored}
    for name, x in arguments.items():
        if isinstance(x, np.ndarray):
            elements = x.ravel().tolist()
            names[name] = dict(zip(_keys(x.shape), elements, strict=True)) if x.ndim else x.item()
    stored = {array.name: _Stored(array.type) for array in (*outputs, *scalars)}
    shapes = {array.name: array.extents(sizes) for array in outputs}

    no_axes = {array.name for array in (*outputs, *scalars) if not array.shape}
    source = "\n".join(part for line in lines for part in _as_python(line, no_axes))
    tree = ast.fix_missing_locations(_Operators().visit(ast.parse(source)))
    exec(compile(tree, "<exact>", "exec"), names | stored)

    def result(array):
        values, shape = stored[array.name], shapes[array.name]
        dtype = f"{array.type[0]}{int(array.type[1:]) // 8}"
        return np.array([values[key] for key in _keys(shape)], dtype).reshape(shape)

    return Expected(tuple(map(result, outputs)))
