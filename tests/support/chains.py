"""Random chains of operations: the native kernels and the portable rules against dense NumPy.

A seed fixes a chain: its steps, shapes, splits, capacities, transformation and 64-bit mode. Each
step compiles once and runs on many examples, which differ in their patterns and values.

As a command, it runs seeds until it has checked enough examples. It logs each chain, carries on
after a failure, and skips the seeds that the log already holds.
"""

import argparse
import collections
import itertools
import json
import logging
import sys
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from chain_draws import Draws
from chain_steps import STEPS, draw_step
from helpers import to_numpy

import ndsparse as nd
from ndsparse._run import route

DTYPES = [*[np.float32] * 4, np.int32, np.complex64, np.int8, np.uint8, np.bool_, np.float16]
WIDE_DTYPES = [*[np.float64] * 3, np.int64, np.complex128]
MODES = [*["jit"] * 3, *["vmap"] * 3, *["grad"] * 3, "eager", "constant indices"]
LENGTH = 4
# Checking a gradient costs several times as much as checking a result.
SLOPES = 50

is_sparse = lambda x: isinstance(x, nd.SparseArray)
is_real = lambda x: x.dtype in (np.float32, np.float64)
as_bytes = lambda tree: [(x.shape, x.dtype, np.asarray(x).tobytes()) for x in jax.tree.leaves(tree)]
on_host = lambda tree: jax.tree.map(np.asarray, tree)


def with_values(x, change):
    return x._replace(data=change(x.data)) if is_sparse(x) else change(x)


def expected(function, arrays):
    with warnings.catch_warnings(action="ignore"):
        return np.asarray(function(np, *arrays))


def assert_close(got, want, inputs):
    got, source = to_numpy(got), inputs[0]
    assert got.shape == want.shape, f"shape {got.shape}, but NumPy gives {want.shape}"
    if source.dtype.kind in "fc" and source.dtype == want.dtype:
        assert got.dtype == want.dtype, f"{source.dtype} became {got.dtype}"
    if np.array_equal(got, want):
        return
    inexact = [x.dtype for x in (got, source) if x.dtype.kind in "fc"]
    tolerance = max((np.finfo(dtype).eps ** 0.65 * 8 for dtype in inexact), default=0)
    scale = max(1, abs(source.astype(complex)).max(initial=0))
    got, want = got.astype(complex), want.astype(complex)
    if not np.allclose(got, want, tolerance, tolerance * scale, equal_nan=True):
        raise AssertionError(f"got\n{got}\nbut NumPy gives\n{want}\nfor\n{inputs}")


def unless_refused(call, arrays):
    """The result of `call`, or None if it refuses a non-zero fill value, as documented."""
    try:
        return on_host(call())
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if "fill value" in str(error) and any(np.any(a.fill_value) for a in arrays):
            return None
        raise


def one_by_one(program, examples):
    return [unless_refused(lambda x=x: program(*x), x[:1]) for x in examples]


def by_both_routes(function, examples, counts):
    """The results on the host, once they agree with the compiled ones in all but rounding.

    The host may hand any program to the compiler, so `counts` gets how many it tried and finished.
    """
    run_on_host = route._run_on_host

    def counted(*args):
        counts["host tries"] += 1
        result = run_on_host(*args)
        counts["host runs"] += 1
        return result

    with mock.patch.object(route, "_run_on_host", counted):
        before = counts["host tries"]
        with route.forced("compiled"):
            compiled = one_by_one(function, examples)
        assert counts["host tries"] == before
        with route.forced("host"):
            interpreted = one_by_one(function, examples)
    assert jax.tree.structure(interpreted) == jax.tree.structure(compiled)
    for ours, theirs, example in zip(interpreted, compiled, examples, strict=True):
        for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
            assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if ours is not None:
            assert_close(ours, to_numpy(theirs), [to_numpy(x) for x in example])
    return interpreted


def all_at_once(function, examples, in_axes):
    stack = lambda column: jax.tree.map(lambda *leaves: np.stack(leaves), *column)
    columns = zip(zip(*examples, strict=True), in_axes, strict=True)
    stacked = [column[0] if axis is None else stack(column) for column, axis in columns]
    program = jax.jit(jax.vmap(function, in_axes))
    result = unless_refused(lambda: program(*stacked), stacked[:1])
    return [jax.tree.map(lambda leaf, i=i: leaf[i, ...], result) for i in range(len(examples))]


def with_constant_indices(function):
    def program(*arrays):
        rebuilt = lambda data: (
            with_values(x, lambda _, new=new: new) for x, new in zip(arrays, data, strict=True)
        )
        data = [x.data if is_sparse(x) else x for x in arrays]
        return jax.jit(lambda data: function(*rebuilt(data)))(data)

    return program


def weights_like(x):
    return np.cos(np.arange(x.size)).reshape(x.shape).astype(x.dtype)


def with_gradient(function, example):
    """A program for the gradients of a weighted sum, and the result."""

    def loss(*arrays):
        result = function(*arrays)
        return jnp.sum(nd.todense(result) * weights_like(result)), result

    return jax.jit(
        nd.grad(loss, tuple(i for i, x in enumerate(example) if is_real(x)), has_aux=True)
    )


def slope_to_check(function, example, rng):
    """A point near `example`, a direction among its stored values, and NumPy's slope there.

    None at a kink, where the one-sided differences disagree, and if `function` rounds to float32.
    """
    shift = lambda values: values + rng.uniform(-0.1, 0.1, values.shape).astype(values.dtype)
    point = [with_values(x, shift) if is_real(x) else x for x in example]
    dense = [to_numpy(x).astype(float) if is_real(x) else to_numpy(x) for x in point]
    direction = {
        i: 10 * (to_numpy(with_values(x, shift)) - dense[i])
        for i, x in enumerate(point)
        if is_real(x)
    }
    moved = lambda by: [x + by * direction[i] if i in direction else x for i, x in enumerate(dense)]
    before, at, after = (expected(function, moved(by)) for by in (-1e-6, 0, 1e-6))
    if at.dtype != float or not np.isfinite([before, after]).all():
        return None
    left, right = (at - before) * 1e6, (after - at) * 1e6
    if not np.allclose(left, right, 1e-3, 1e-3):
        return None
    return point, list(direction.values()), (left + right) / 2 * weights_like(at)


def check_slope(program, point, direction, terms):
    if (answer := unless_refused(lambda: program(*point), point[:1])) is None:
        return False
    got = [to_numpy(gradient) * way for gradient, way in zip(answer[0], direction, strict=True)]
    size = 1 + abs(terms).sum() + sum(abs(x).sum() for x in got)
    slope = sum(x.sum() for x in got)
    assert abs(slope - terms.sum()) < 1e-3 * size, f"slope {slope}, not {terms.sum()}, at {point}"
    return True


class Chain:
    choices, length, backends = STEPS, LENGTH, ("auto", "portable")

    def __init__(self, seed, examples):
        self.draw, self.rng = Draws(seed), np.random.default_rng([seed, 1])
        self.mode = self.draw.pick(MODES)
        # Concrete indices size each result exactly, so every example would compile again.
        self.width = examples if self.mode in ("jit", "vmap", "grad") else 1
        self.steps, self.counts = [], collections.Counter()

    def draw_start(self):
        """The shape and dtype of the first arrays, and whether they have a fill value."""
        draw = self.draw
        sizes = [0, 1, 1, *[2, 3, 4] * 4, 5, 5, 9]
        shape = tuple(draw.pick(sizes) for _ in range(draw.pick([1, 2, 2, 3, 3, 3, 4])))
        dtypes = DTYPES + WIDE_DTYPES * draw.x64
        dtype = draw.pick([d for d in dtypes if self.mode != "grad" or is_real(np.zeros(0, d))])
        return shape, dtype, draw.between(0, 5) == 0

    def draw_step(self, shape, dtype):
        return draw_step(self.draw, np.zeros(shape, dtype), self.choices)

    def run(self):
        sample = self.draw.sparse(*self.draw_start())
        arrays = [sample(self.rng) for _ in range(self.width)]
        with jax.enable_x64(self.draw.x64):
            while arrays and len(self.steps) < self.length:
                arrays = self._step(arrays)

    def _step(self, arrays):
        """Check one more step, and return the results that can take another."""
        name, function, *samplers = self.draw_step(arrays[0].shape, arrays[0].dtype)
        self.steps.append(name)
        in_axes = (0, *(self.draw.pick([0, 0, None]) for _ in samplers))
        common = [sample(self.rng) for sample in samplers]
        own = lambda i: self.mode != "vmap" or in_axes[i + 1] == 0
        examples = [
            (a, *(sample(self.rng) if own(i) else common[i] for i, sample in enumerate(samplers)))
            for a in arrays
        ]
        inputs = [[to_numpy(x) for x in example] for example in examples]
        wanted = [expected(function, dense) for dense in inputs]
        slopes = None
        if self.mode == "grad" and is_real(arrays[0]) and is_real(wanted[0]):
            slopes = [slope_to_check(function, example, self.rng) for example in examples[:SLOPES]]
        results = {}
        for backend in self.backends:
            with nd.backend(backend):
                results[backend] = self._results(function, examples, in_axes, slopes)
        kept = []
        for native, portable, want, dense in zip(
            results[self.backends[0]], results[self.backends[-1]], wanted, inputs, strict=True
        ):
            assert jax.tree.structure(native) == jax.tree.structure(portable)
            if native is None:
                self.counts["refusals"] += 1
                continue
            assert_close(native, want, dense)
            if as_bytes(portable) != as_bytes(native):
                assert_close(portable, want, dense)
            self.counts.update(results=1, examples=len(self.steps) == 1)
            small = want.size <= 400 and want.ndim <= 5 and (abs(want.astype(complex)) < 100).all()
            kept += [native] * bool(is_sparse(native) and small)
        return kept

    def _results(self, function, examples, in_axes, slopes):
        ours = lambda *arrays: function(nd, *arrays)
        if self.mode == "vmap":
            return all_at_once(ours, examples, in_axes)
        if self.mode == "eager":
            return by_both_routes(ours, jax.device_put(examples), self.counts)
        if self.mode == "constant indices":
            return one_by_one(with_constant_indices(ours), jax.device_put(examples))
        if slopes is None:
            return one_by_one(jax.jit(ours), examples)
        program = with_gradient(ours, examples[0])
        self.counts["gradients"] += sum(check_slope(program, *slope) for slope in slopes if slope)
        return one_by_one(lambda *arrays: program(*arrays)[1], examples)


def record_of(seed, examples):
    chain, start, failure = Chain(seed, examples), time.process_time(), None
    try:
        chain.run()
    except Exception:
        failure = traceback.format_exc()
    about = {"mode": chain.mode, "x64": chain.draw.x64, "steps": chain.steps}
    cost = {"seconds": round(time.process_time() - start, 2)}
    return {
        "seed": seed,
        "width": examples,
        **about,
        "counts": {**chain.counts, **cost},
        "failure": failure,
    }


def summarise(records):
    totals = collections.Counter()
    for record in records:
        totals.update(record["counts"], chains=1, steps=len(record["steps"]))
        if record["failure"]:
            print(f"seed {record['seed']}, {record['steps']}: {record['failure'][-300:]}")
    failures = sum(bool(record["failure"]) for record in records)
    print(
        *(f"{count:,.0f} {name}" for name, count in totals.items()), f"{failures} failed", sep=", "
    )
    return failures


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("log", type=Path, help="a JSON line for each chain; an existing log resumes")
    cli.add_argument("--examples", type=int, default=100_000, help="stop when the log has so many")
    cli.add_argument("--width", type=int, default=80, help="examples for each chain")
    cli.add_argument("--shard", default="0/1", help="I/N takes the seeds I, I + N, I + 2N, ...")
    cli.add_argument("--failed", action="store_true", help="only rerun the chains that failed")
    options = cli.parse_args()
    # Tracing and compiling are nearly all of the cost.
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # JAX logs a traceback for every refusal on the portable path.
    logging.disable()

    options.log.touch()
    records = {r["seed"]: r for r in map(json.loads, options.log.read_text().splitlines())}
    checked = lambda: sum(r["counts"].get("examples", 0) for r in records.values())
    if options.failed:
        work = [(seed, r["width"]) for seed, r in records.items() if r["failure"]]
    else:
        seeds = (
            s for s in itertools.count(*map(int, options.shard.split("/"))) if s not in records
        )
        work = itertools.takewhile(
            lambda _: checked() < options.examples, ((seed, options.width) for seed in seeds)
        )
    with options.log.open("a", buffering=1) as log:
        for done, (seed, width) in enumerate(work, 1):
            # A later line replaces this one, unless the process dies.
            unfinished = {"seed": seed, "width": width, "steps": [], "counts": {}}
            print(json.dumps(unfinished | {"failure": "did not finish"}), file=log)
            records[seed] = record_of(seed, width)
            print(json.dumps(records[seed]), file=log)
            if done % 100 == 0:
                jax.clear_caches()
    return summarise(records.values()) > 0


if __name__ == "__main__":
    sys.exit(main())
