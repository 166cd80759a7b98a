"""Eager calls compile nothing for a new shape or offset, and repeated ones skip their Python."""

import contextlib

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsparse as nd
from ndsparse._run import route


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def cells(*shape):
    rng = np.random.default_rng(shape)
    return (rng.integers(1, 9, shape) * (rng.random(shape) < 0.4)).astype("f")


@settings(max_examples=80)
@given(st.data(), st.sampled_from([(0, 0), (1, 0), (0, 1), (1, 1), (2, 1)]), st.booleans())
def test_slices_with_any_step(data, split, is_compressed):
    dense = cells(4, 7, 6)
    a = nd.asarray(dense, n_batch=split[0], n_dense=split[1])
    a = a.to_bcsr() if is_compressed and a.n_sparse == 2 else a
    key = tuple(data.draw(st.slices(size)) for size in dense.shape)
    np.testing.assert_array_equal(a[key].todense(), dense[key], strict=True)


@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("axis", range(4), ids=["batch", "rows", "columns", "dense"])
def test_windows_of_one_size_share_their_programs(cls, axis, step):
    dense = np.arange(1, 7**4 + 1, dtype="f").reshape(7, 7, 7, 7)
    a = cls.fromdense(dense, n_batch=1, n_dense=1)
    keys = [(slice(None),) * axis + (slice(i, i + 2 * step, step),) for i in (4, 5)]
    with route.forced("compiled"):
        a[keys[0]]
        with compilations() as found:
            results = [a[key] for key in keys]
    assert not found
    for key, result in zip(keys, results, strict=True):
        np.testing.assert_array_equal(result.todense(), dense[key])
