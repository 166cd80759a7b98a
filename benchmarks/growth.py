"""Flags operations whose time, memory or compile time grows faster than their job.

Each runs under jit on a base array, on one with 10 times the entries, and on one with 10 times the
cells and the same entries. Memory is the compiler's figure for scratch plus results.
"""

import argparse
import re
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from harness import median_ms
from tqdm import tqdm

import ndsparse as nd

ROWS, COLUMNS, BATCH, WIDTH = 20_000, 20_000, 4, 8
# Ten times the entries also leave the caches, which may cost a further factor.
ALLOWED = {"entries": {"time": 30, "memory": 12}, "cells": {"time": 3, "memory": 1.5}}
ALLOWED_COMPILE_GROWTH = 3

ones = lambda *shape: jnp.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 3
first_rows = np.arange(0, 512 * 7, 7)

OPERATIONS = {
    "construct": lambda a, b: nd.BCOO(
        (a.data[..., ::-1], a.to_bcoo().indices[..., ::-1, :]), shape=a.shape
    ),
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "multiply broadcast": lambda a, b: a * b.sum(2, keepdims=True),
    "exp": lambda a, b: nd.exp(a),
    "where": lambda a, b: nd.where(a > 0.5, a, b),
    "compact": lambda a, b: (a * (a > 0.5)).compact(a.nse, remove_zeros=True),
    "transpose": lambda a, b: a.to_bcoo().mT,
    "transpose batch": lambda a, b: a.T,
    "reshape": lambda a, b: a.to_bcoo().reshape(len(a), -1, 100, 100),
    "concatenate": lambda a, b: nd.concatenate([a, b], 2),
    "stack": lambda a, b: nd.stack([a, b]),
    "pad": lambda a, b: nd.pad(a, 1),
    "roll": lambda a, b: nd.roll(a, 5, 2),
    "flip": lambda a, b: nd.flip(a),
    "tile": lambda a, b: nd.tile(a, 2),
    "repeat": lambda a, b: nd.repeat(a, 2, 2),
    "tril": lambda a, b: nd.tril(a),
    "diagonal": lambda a, b: nd.diagonal(a, 0, 1, 2),
    "diff": lambda a, b: nd.diff(a),
    "sum": lambda a, b: a.sum(),
    "sum rows": lambda a, b: a.sum(2),
    "sum columns": lambda a, b: a.sum(1),
    "sum batch": lambda a, b: a.to_bcoo().sum(0),
    "prod": lambda a, b: (a + 1).prod(2),
    "max": lambda a, b: a.max(1),
    "var": lambda a, b: a.var(2),
    "argmax": lambda a, b: a.argmax(2),
    "sort": lambda a, b: nd.sort(a),
    "top_k": lambda a, b: nd.top_k(a, 2),
    "norm": lambda a, b: nd.linalg.norm(a, axis=2),
    "slice": lambda a, b: a[:, 5:-5, ::2],
    "take": lambda a, b: nd.take(a, first_rows, 1, nse=a.nse),
    "look up": lambda a, b: a[:, first_rows, first_rows],
    "update": lambda a, b: a.at[:, first_rows, first_rows].add(1.0),
    "nonzero": lambda a, b: nd.nonzero(a, size=len(a) * a.nse),
    "kron": lambda a, b: nd.kron(a, ones(1, 2)),
    "softmax": lambda a, b: nd.softmax(a),
    "masked product": lambda a, b: nd.sampled_matmul(
        ones(a.shape[1], 2), ones(2, COLUMNS), pattern=a[..., :COLUMNS]
    ),
}
# Their dense operand or result is as long as the axis that grows, so they are excused from that.
WITH_DENSE_OPERAND = {
    "matmul": lambda a, b: a @ ones(a.shape[2], WIDTH),
    "matmul transposed": lambda a, b: a.mT @ ones(a.shape[1], WIDTH),
    "matmul gradient": lambda a, b: nd.grad(lambda a: jnp.sin(a @ ones(a.shape[2], WIDTH)).sum())(
        a
    ),
    "matmul max": lambda a, b: nd.matmul(a, ones(a.shape[2], WIDTH), reduce="max"),
    "einsum": lambda a, b: nd.einsum("bij,i,j->b", a, ones(a.shape[1]), ones(a.shape[2])),
}


def make(kind, entries, columns, seed):
    rng = np.random.default_rng(seed)
    rows = 1_000_000 if kind == "empty rows" else ROWS
    coords = [rng.integers(0, size, (BATCH, entries)) for size in (rows, columns)]
    mask = np.ones((BATCH, entries), bool)
    if kind == "huge row":
        coords[0][:, : entries // 2] = 7
    elif kind == "empty rows":
        coords[0] %= 1000
    elif kind == "heavy element":
        mask[1:] = False
    values = rng.random((BATCH, entries), np.float32)
    format = "bcsr" if kind == "empty rows" else "bcoo"
    return nd.from_coords(tuple(coords), values, (BATCH, rows, columns), mask=mask, format=format)


def measure(function, operands):
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*operands).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    return {
        "compile": seconds,
        "memory": memory.temp_size_in_bytes + memory.output_size_in_bytes,
        "time": median_ms(lambda: compiled(*operands)),
    }


def report(name, function, inputs):
    """One line, and whether it holds a flag."""
    base, line, flagged = measure(function, inputs["base"]), "", False
    for growth in ["entries"] + ["cells"] * (name in OPERATIONS):
        grown = measure(function, inputs[growth])
        line += f"  10x {growth}:"
        for quantity, limit in (ALLOWED[growth] | {"compile": ALLOWED_COMPILE_GROWTH}).items():
            ratio = grown[quantity] / base[quantity]
            line += f" {quantity} {ratio:4.1f}" + ("!" if ratio > limit else " ")
            flagged |= ratio > limit
    return f"{name:19}{base['time']:8.2f} ms{line}", flagged


def main():
    kinds = ["uniform", "huge row", "empty rows", "heavy element"]
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--entries", type=int, default=20_000, help="in each batch element")
    cli.add_argument("--kinds", nargs="+", default=kinds, choices=kinds)
    cli.add_argument("--only", default="", help="a regular expression for operation names")
    options = cli.parse_args()
    chosen = {
        k: f for k, f in (OPERATIONS | WITH_DENSE_OPERAND).items() if re.search(options.only, k)
    }
    sizes = {"base": (1, 1), "entries": (10, 1), "cells": (1, 10)}
    flags = 0
    for kind in options.kinds:
        print(f"# {kind}")
        inputs = {
            growth: [make(kind, options.entries * more, COLUMNS * wider, seed) for seed in (0, 1)]
            for growth, (more, wider) in sizes.items()
        }
        for name, function in tqdm(chosen.items(), leave=False, disable=None):
            line, flagged = report(name, function, inputs)
            tqdm.write(line)
            flags += flagged
    print(f"{flags} operations flagged with '!'")
    return flags > 0


if __name__ == "__main__":
    sys.exit(main())
