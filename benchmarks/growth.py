"""Flags operations whose time, peak memory or compile time grows faster than their job.

A job grows as its entries do, or as the bytes of an operand or of its dense results, of which
an `indptr` is one. The flags are a report, and no failure. It needs Linux with glibc.
"""

import argparse
import ctypes
import dataclasses
import functools
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import growth_cases as cases
import jax
import jax.numpy as jnp
import numpy as np
from growth_cases import Operands
from matplotlib.figure import Figure
from resident import peak_bytes

import ndsparse as nd

LIBC = ctypes.CDLL(None)
EVEN = {format: Operands(format) for format in ("bcoo", "bcsr")}
KINDS = {
    "even": EVEN["bcoo"],
    "huge row": Operands("bcsr", skew="huge row"),
    "empty rows": Operands("bcsr", rows=1_000_000),
    "heavy element": Operands(skew="heavy element"),
}
# How much more than the job each may grow. A larger job leaves the caches, and sorts more digits.
SLACK = {"time": 3, "memory": 2, "compile": 3}
# Smaller figures are noise: seconds, bytes, seconds.
FLOOR = {"time": 1e-4, "memory": 2**21, "compile": 0.05}


@functools.cache
def grown(operands, field):
    """Cached, so that each set of operands is built once."""
    return dataclasses.replace(operands, **{field: 10 * getattr(operands, field)})


def comparisons(kind):
    """{label: (operands before, operands after)}"""
    base = KINDS[kind]
    # BCSR must pay for its rows, so one of the BCOO kinds tests that axis.
    fields = ["entries", "rows" if kind == "heavy element" else "columns"]
    pairs = {f"10x {f}": (base, grown(base, f)) for f in fields + ["batch"] * (kind == "even")}
    return pairs if kind == "even" else pairs | {"against even": (EVEN[base.format], base)}


def keep_freed_memory():
    """Otherwise only large results would pay for fresh pages on every call."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    for option, value in [(trim_threshold, -1), (mmap_max, 0), (arena_max, 1)]:
        LIBC.mallopt(option, value)


def cpu_seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def measure(expression, operands, constants):
    names = set(re.findall(r"(?<![.\w\"/])[a-z]+\b", expression)) & set(vars(Operands))
    arrays = {name: getattr(operands, name) for name in names - {"format"}}
    function, figures = lambda arrays: eval(expression, constants | arrays), {}
    if expression in cases.EAGER:
        jax.block_until_ready(function(arrays))
    else:
        start = time.process_time()
        function = jax.jit(function).lower(arrays).compile()
        figures["compile"] = time.process_time() - start
    call = lambda: jax.block_until_ready(function(arrays))
    result, figures["memory"] = peak_bytes(call)
    laps = [cpu_seconds(call)]
    while len(laps) < 5 and sum(laps) < 0.05:
        laps.append(cpu_seconds(call))
    leaves = jax.tree.leaves(result, lambda x: isinstance(x, nd.SparseArray))
    leaves += [x.indptr for x in leaves if isinstance(x, nd.BCSR)]
    dense = [x for x in leaves if isinstance(x, jax.Array | np.ndarray)]
    sizes = [*(arrays[name].nbytes for name in sorted(arrays)), sum(x.nbytes for x in dense)]
    job = [] if expression in cases.LOOK_UPS else [operands.batch * operands.entries, *sizes]
    return figures | {"time": min(laps), "job": [operands.batch, *job]}


def job_growth(before, after):
    return max(new / max(old, 1) for old, new in zip(before["job"], after["job"], strict=True))


def ratios(before, after):
    """{quantity: (its growth, whether that is too much)}"""
    job = job_growth(before, after)
    found = {q: after[q] / max(before[q], FLOOR[q]) for q in SLACK if q in before}
    return {q: (x, x > SLACK[q] * (1 if q == "compile" else job)) for q, x in found.items()}


def report(expression, kinds, constants):
    """Print a line for each comparison, and return how many of them hold a flag."""
    figures = functools.cache(lambda operands: measure(expression, operands, constants))
    flags = 0
    print(expression)
    for kind in kinds:
        for label, pair in comparisons(kind).items():
            before, after = map(figures, pair)
            if any(bad for _, bad in ratios(before, after).values()):
                again = measure(expression, pair[1], constants)
                after = {quantity: min(x, again[quantity]) for quantity, x in after.items()}
            found = ratios(before, after)
            cells = [f"{q} {x:6.1f}{'!' if bad else ' '}" for q, (x, bad) in found.items()]
            job = f"job {job_growth(before, after):5.1f} "
            print(f"    {kind:14}{label:13}{after['time'] * 1e3:9.2f} ms ", job, *cells, flush=True)
            flags += any(bad for _, bad in found.values())
    return flags


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--kinds", nargs="+", default=list(KINDS), choices=KINDS)
    cli.add_argument("--only", default="", help="a regular expression that selects expressions")
    options = cli.parse_args()
    if missing := cases.uncovered():
        sys.exit(f"neither measured nor excused in growth_cases.py: {', '.join(missing)}")
    # With one core no thread spins, so CPU time is work.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    keep_freed_memory()
    work = [(expression, options.kinds) for expression in cases.JITTED + cases.EAGER]
    if "even" in options.kinds:
        work += [(expression, ["even"]) for expression in cases.JITTED_ONCE]
    with tempfile.TemporaryDirectory() as folder:
        constants = {
            "nd": nd,
            "jax": jax,
            "jnp": jnp,
            "Figure": Figure,
            "folder": Path(folder),
            "MESH": jax.sharding.Mesh(jax.devices()[:1], "devices"),
            "ROW_GATHER": jax.lax.GatherDimensionNumbers((1,), (0,), (0,)),
            "UNIT_STRIDES": {"window_strides": (1, 1), "padding": "VALID"},
        }
        flags = [report(e, kinds, constants) for e, kinds in work if re.search(options.only, e)]
    print(f"{len(flags)} expressions, {sum(flags)} comparisons flagged with '!'")


if __name__ == "__main__":
    main()
