"""No entry is lost or misplaced, and no integer result wraps round, without an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, dense_values, layouts, sparse_from
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd

REFUSAL = (ValueError, IndexError, jax.errors.JaxRuntimeError)
SHAPE = (2, 3)


def refuses(match, function, *args):
    with pytest.raises(REFUSAL, match=match):
        jax.block_until_ready(function(*args))


def from_bcoo(values, cells):
    return nd.BCOO((values, cells), shape=SHAPE).todense()


BUILDERS = {
    "concrete": from_bcoo,
    "traced": jax.jit(from_bcoo),
    "mapped": jax.jit(lambda v, i: jax.vmap(from_bcoo, (0, None))(jnp.stack([0 * v, v]), i)[1]),
    "differentiated": lambda v, i: jax.vjp(lambda v: from_bcoo(v, i), v)[0],
    "looped": jax.jit(
        lambda v, i: jax.vjp(lambda vs: jax.lax.map(lambda v: from_bcoo(v, i), vs)[0], v[None])[0]
    ),
}
entries = st.tuples(st.integers(-2, 3), st.integers(-3, 3), st.integers(0, 2))


@pytest.mark.parametrize("way", BUILDERS)
@given(listed=st.lists(entries, min_size=3, max_size=3))
def test_an_entry_is_kept_or_refused(way, listed):
    cells, values = np.int32(listed)[:, :2], np.float32(listed)[:, 2]
    want, is_lost = np.zeros(SHAPE, np.float32), False
    for cell, value in zip(map(tuple, cells), values, strict=True):
        try:
            want[cell] += value
        except IndexError:
            is_lost |= cell != SHAPE and value != 0
    if is_lost:
        refuses("lies outside", BUILDERS[way], values, cells)
    else:
        np.testing.assert_array_equal(BUILDERS[way](values, cells), want)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
def test_a_stray_entry_raises_even_if_only_the_pattern_is_used(dtype):
    count = lambda i, **check: nd.BCOO((jnp.ones(2, dtype), i), shape=(3,), **check).count_stored()
    for stray in (7, -4):
        refuses("lies outside", jax.jit(count), np.int32([[0], [stray]]))
        assert jax.jit(lambda i: count(i, check=False))(np.int32([[0], [stray]])) == 1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_padding_goes_back_into_a_constructor(wrap):
    build = wrap(lambda v, i: nd.BCOO((v, i), shape=SHAPE))
    a = build(np.float32([1, 0]), np.int32([[0, 1], [1, 9]]))
    assert_same(build(a.data + 1, a.indices), np.float32([[0, 2, 0], [0, 0, 0]]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_derivative_rule_may_build_an_array_of_tangents(wrap):
    @jax.jit
    def slope(v, i):
        total = jax.custom_jvp(lambda v, i: from_bcoo(v, i).sum())
        total.defjvp(lambda x, dx: (from_bcoo(*x).sum(), from_bcoo(dx[0], x[1]).sum()))
        return jax.grad(wrap(total))(v, i)

    assert slope(np.float32([5, 6]), np.int32([[0, 1], SHAPE])).tolist() == [1, 0]


@pytest.mark.parametrize(
    "build",
    [
        lambda v, i: nd.Pattern(i, SHAPE).with_data(v),
        lambda v, i: nd.COO((v, i[:, 0], i[:, 1]), shape=SHAPE),
    ],
)
def test_other_constructors_check_traced_coordinates(build):
    times = jax.jit(lambda i: build(jnp.ones(2), i) @ jnp.ones(3))
    assert times(np.int32([[0, -1], SHAPE])).tolist() == [1, 0]
    for stray in ([0, 3], [-3, 0]):
        refuses("lies outside", times, np.int32([[0, 1], stray]))


@pytest.mark.parametrize("cls", [nd.BCSR, nd.CSR])
def test_traced_rows_are_checked(cls):
    times = jax.jit(lambda i, p: cls((jnp.ones(3), i, p), shape=SHAPE) @ jnp.ones(3))
    assert times(np.int32([2, 0, 9]), np.int32([0, 1, 2])).tolist() == [1, 1]
    for indices, indptr in [
        ([0, 3, 1], [0, 1, 3]),
        ([0, -1, 1], [0, 1, 3]),
        ([0, 1, 2], [1, 2, 3]),
        ([0, 1, 2], [0, 3, 2]),
        ([0, 1, 2], [0, 1, 4]),
    ]:
        refuses("indptr must rise", times, np.int32(indices), np.int32(indptr))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("length", [2, 2**14 + 1])
def test_from_coords_refuses_a_negative_coordinate(wrap, length):
    cells, ones = jnp.zeros(length, int).at[1].set(-1), jnp.ones(length)
    refuses("lies outside", wrap(lambda i: nd.from_coords((i,), ones, (4,))), cells)
    assert wrap(lambda i: nd.from_coords((i,), ones, (4,), mask=i >= 0).sum())(cells) == length - 1


@pytest.mark.parametrize("format", ["bcoo", "bcsr"])
@given(seed=st.integers(0, 99))
def test_coords_line_up_with_data(format, seed):
    dense = dense_values((2, 2), seed=seed)
    a = (sparse_from(dense, format=format, spare=seed % 2) * (dense > 0)).T
    want = np.maximum(dense, 0).T
    values = a.data[: len(a.coords[0])]
    np.testing.assert_array_equal(want[a.coords], values)
    assert_same(nd.from_coords(a.coords, values, a.shape), want)
    refuses("no list of cells", lambda: sparse_from(dense, 1).coords)


@pytest.mark.parametrize("layout", layouts(2))
@pytest.mark.parametrize("axis", [0, 1])
def test_top_k_of_lines_without_entries(layout, axis):
    dense = np.float32([[0, 0, 0], [0, -1, 2], [0, 0, 0]])
    stored_zeros = sparse_from(dense, *layout) * 0
    for a, x in [(sparse_from(dense, *layout) + 1, dense + 1), (stored_zeros, 0 * abs(dense))]:
        want = [np.moveaxis(y, -1, axis) for y in jax.lax.top_k(np.moveaxis(x, axis, -1), 2)]
        values, indices = nd.top_k(a, 2, axis)
        assert_same([values, indices], want)
        np.testing.assert_array_equal(values.indices, indices.indices)


def test_top_k_refuses_to_list_a_billion_empty_lines():
    a = nd.from_coords(([0], [1]), 5.0, (10**9, 3))
    for top in (lambda a: nd.top_k(a, 2)[1], jax.jit(lambda a: nd.top_k(a, 2)[1])):
        refuses("stored_only=True", top, a)
    assert jax.jit(lambda a: nd.top_k(a, 2)[0].sum())(a) == 5


@pytest.mark.parametrize("layout", [(0, 0, "bcoo"), (0, 0, "bcsr"), (1, 1, "bcoo")])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_traced_index_is_in_range_or_has_a_mode(layout, axis):
    dense = jnp.asarray(dense_values((3, 3)))
    a = sparse_from(dense, *layout)
    at = lambda a, i: a.at[(slice(None),) * axis + (i,)]
    read, write = jax.jit(lambda i: at(a, i).get()), jax.jit(lambda i: at(a, i).add(1))
    assert_same(read(np.int32([-3, 2])), at(dense, np.int32([-3, 2])).get())
    for index in (np.int32([0, 3]), np.int32([-4, 1])):
        refuses("out of range", read, index)
        refuses("out of range", write, index)
    outside = np.int32([-5, -1, 7])
    with_modes = lambda a, i: [
        at(a, i).get(mode="clip"),
        at(a, i).add(1, mode="drop"),
        at(a, i).add(1, mode="clip"),
    ]
    for function in (with_modes, jax.jit(with_modes)):
        assert_same(function(a, outside), with_modes(dense, outside))


INTEGER_WORK = {
    "sum": lambda xp, a: a.sum(),
    "row sums": lambda xp, a: a.T.sum(0, dtype=int),
    "sums with a fill value": lambda xp, a: (a | 2**30).sum(0),
    "prod": lambda xp, a: a.prod(1),
    "cumsum": lambda xp, a: a.cumsum(1),
    "cumprod": lambda xp, a: a.cumprod(0),
    "trace": lambda xp, a: a.trace(),
    "times dense": lambda xp, a: a @ xp.ones(2, int),
    "times sparse": lambda xp, a: a @ (a != 0),
}
JITTED = {name: jax.jit(lambda a, f=f: f(jnp, a)) for name, f in INTEGER_WORK.items()}
integers = st.sampled_from([0, 1, -3, 46341, 2**30, -(2**30), 2**31 - 1])


@pytest.mark.parametrize("name", INTEGER_WORK)
@given(values=st.lists(integers, min_size=4, max_size=4))
def test_an_integer_result_is_numpys_or_raises(name, values):
    dense = np.int64(values).reshape(2, 2)
    want, a = INTEGER_WORK[name](np, dense), nd.asarray(dense, nse=4)
    for function in (lambda a: INTEGER_WORK[name](jnp, a), JITTED[name]):
        if np.array_equal(want, want.astype(np.int32)):
            np.testing.assert_array_equal(nd.asnumpy(function(a)), want)
        else:
            refuses("does not fit int32", function, a)


def test_a_narrow_dtype_wraps_only_if_it_was_asked_for():
    dense = np.uint8([200, 0, 100])
    a = nd.asarray(dense)
    assert a.sum() == 300 and a.sum(dtype=np.uint8) == dense.sum(dtype=np.uint8)
    assert_same(a.cumsum(dtype=np.uint8), dense.cumsum(dtype=np.uint8))
    refuses("does not fit uint8", a.cumsum)
    assert nd.asarray([2**30] * 5 + [0]).prod() == 0


def test_a_file_whose_values_do_not_fit(tmp_path):
    path = tmp_path / "tiny.mtx"
    path.write_text("%%MatrixMarket matrix coordinate real general\n1 2 2\n1 1 1e-60\n1 2 3\n")
    refuses("underflow to zero", nd.load, path)
    assert_same(nd.load(path, dtype="float32", format="bcsr"), np.float32([[0, 3]]))


def test_the_first_operand_may_be_named():
    assert_same(nd.from_blocks(blocks=nd.to_blocks(nd.eye(4), (2, 2))), np.eye(4, dtype="f"))
