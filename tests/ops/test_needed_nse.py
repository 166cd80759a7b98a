"""Every `nse=` can give the count that it needs, in place of an error."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, dense_values, elementwise_names, sparse_from, to_numpy

import ndsparse as nd

M, N = dense_values((6, 6)), dense_values((6, 6), seed=1)
IDS = np.int32([4, 1, 1, 5])
IMAGE, KERNEL = (lambda a: a[..., None]), np.ones((2, 2, 1, 1), np.float32)

# Of two matrices and some indices.
CALLS = {
    "add": lambda a, b, i, nse: nd.add(a, b, nse=nse),
    "multiply": lambda a, b, i, nse: nd.multiply(a, b, nse=nse),
    "greater": lambda a, b, i, nse: nd.greater(a, b.sum(1, keepdims=True), nse=nse),
    "divide": lambda a, b, i, nse: nd.divide(a, 2.0, nse=nse),
    "power": lambda a, b, i, nse: nd.power(a, 2, nse=nse),
    "where": lambda a, b, i, nse: nd.where(a > 0, a, b, nse=nse),
    "elemwise": lambda a, b, i, nse: nd.elemwise(jnp.add, a, b, nse=nse),
    "asarray": lambda a, b, i, nse: nd.asarray(a.todense(), nse=nse),
    "fromdense": lambda a, b, i, nse: type(a).fromdense(a.todense(), nse=nse),
    "update_layout": lambda a, b, i, nse: a.update_layout(n_batch=1, nse=nse),
    "compact": lambda a, b, i, nse: nd.compact(a, nse=nse),
    "from_coords": lambda a, b, i, nse: nd.from_coords((i, i), 1.0, (6, 6), nse=nse),
    "map_indices": lambda a, b, i, nse: nd.map_indices(a, lambda i, j: (i // 2, j), nse=nse),
    "take": lambda a, b, i, nse: nd.take(a, i, 0, nse=nse),
    "take_along_axis": lambda a, b, i, nse: nd.take_along_axis(a, i[None], 1, nse=nse),
    "get": lambda a, b, i, nse: a.at[jnp.ix_(i, i)].get(nse=nse),
    "set": lambda a, b, i, nse: a.at[i].set(2.0, nse=nse),
    "dynamic_slice": lambda a, b, i, nse: nd.dynamic_slice(a, (i[1], 0), (3, 6), nse=nse),
    "delete": lambda a, b, i, nse: nd.delete(a, 1, 0, nse=nse),
    "drop": lambda a, b, i, nse: nd.drop(a, a < 0, nse=nse),
    "keep_top_k": lambda a, b, i, nse: nd.keep_top_k(a, i[1], nse=nse),
    "concatenate": lambda a, b, i, nse: nd.concatenate([a, b], nse=nse),
    "stack": lambda a, b, i, nse: nd.stack([a, b], nse=nse),
    "block": lambda a, b, i, nse: nd.block([[a, None], [None, b]], nse=nse),
    "block_diag": lambda a, b, i, nse: nd.block_diag(a, b, nse=nse),
    "pad": lambda a, b, i, nse: nd.pad(a, 1, "edge", nse=nse),
    "to_blocks": lambda a, b, i, nse: nd.to_blocks(a, (2, 2), nse=nse),
    "kronsum": lambda a, b, i, nse: nd.kronsum(a, b, nse=nse),
    "matrix_power": lambda a, b, i, nse: nd.matrix_power(a, 2, nse=nse),
    "sum_duplicates": lambda a, b, i, nse: a.sum_duplicates(nse=nse),
    "tile": lambda a, b, i, nse: nd.tile(a, 2, nse=nse),
    "repeat": lambda a, b, i, nse: nd.repeat(a, np.arange(6), 0, nse=nse),
    "cumsum": lambda a, b, i, nse: nd.cumsum(a, 1, nse=nse),
    "matmul": lambda a, b, i, nse: nd.matmul(a, b, nse=nse),
    "einsum": lambda a, b, i, nse: nd.einsum("ij,kj->ik", a, b, nse=nse),
    "outer": lambda a, b, i, nse: nd.outer(a, b, nse=nse),
    "kron": lambda a, b, i, nse: nd.kron(a, b, nse=nse),
    "radius_graph": lambda a, b, i, nse: nd.radius_graph(i[:, None] * 1.0, 1.5, nse=nse),
    "top_k": lambda a, b, i, nse: nd.matmul(a, b, top_k=2, nse=nse),
    "conv": lambda a, b, i, nse: nd.conv(IMAGE(a), KERNEL, nse=nse),
    "conv_transpose": lambda a, b, i, nse: nd.conv_transpose(IMAGE(a), KERNEL, (2, 2), nse=nse),
    "pool": lambda a, b, i, nse: nd.pool(a, (2, 2), nse=nse),
    "UnionPlan": lambda a, b, i, nse: nd.UnionPlan(a, b, nse=nse).pattern.ones(),
    "ProductPlan": lambda a, b, i, nse: nd.ProductPlan(a, b, nse=nse)(a, b),
    "Pattern": lambda a, b, i, nse: nd.Pattern(jnp.stack([i, i], 1), shape=(6, 6), nse=nse).ones(),
    "pack": lambda a, b, i, nse: nd.pack(nd.stack([a, b]), nse=nse).matrix,
    "to_batched": lambda a, b, i, nse: nd.pack(nd.stack([a, b])).to_batched(nse=nse),
    "mini-batch": lambda a, b, i, nse: (
        nd.pack(nd.stack([a, b])).take(i % 2, rows=24, nse=nse).matrix
    ),
}


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_the_count_is_exact_and_an_overflow_is_empty(name, is_jitted):
    format = "bcsr" if (len(name) + is_jitted) % 2 or name == "take" else "bcoo"
    operands = sparse_from(M, format=format), sparse_from(N, format=format), IDS
    wrap = jax.jit if is_jitted else lambda f: f
    want = wrap(lambda *operands: CALLS[name](*operands, 400))(*operands)
    count, counting = int(want.count_stored().max()), nd.with_needed_nse(CALLS[name])
    both = wrap(lambda *operands: [counting(*operands, nse=nse) for nse in (count, count - 1)])
    (fits, needed), (overflows, needed_too) = both(*operands)
    assert_same(fits, want)
    assert (needed, needed_too, overflows.nse) == (count, count, count - 1)
    assert not to_numpy(overflows.with_fill(None)).any()


def test_the_table_has_every_function_that_can_overflow():
    functions = [name for name in nd.__all__ if inspect.isfunction(getattr(nd, name))]
    takes_nse = {
        name for name in functions if "nse" in inspect.signature(getattr(nd, name)).parameters
    }
    thin = """bcoo_sum_duplicates bcsr_sum_duplicates concat dot hstack inner nancumsum pow
        tensordot true_divide vstack"""
    assert takes_nse - {*CALLS, *elementwise_names(2), *thin.split()} == {
        "random",
        "random_bcoo",
        "zeros",
    }


def test_a_list_of_graphs_that_does_not_fit():
    batch, needed = nd.with_needed_nse(nd.pack)([nd.eye(2), nd.eye(3)], nse=4)
    assert (needed, batch.matrix.nse, batch.matrix.count_stored()) == (5, 4, 0)


def test_a_loop_reports_the_room_to_run_it_again_with():
    def run(frames, room):
        def step(state, frame):
            return nd.with_needed_nse(nd.add)(state, frame, nse=room)

        return jax.lax.scan(step, nd.zeros_like(frames[0], nse=room), frames)

    m = dense_values((3, 6, 6))
    frames, run = sparse_from(m, 1), jax.jit(run, static_argnums=1)
    assert "ndsparse_check" not in run.lower(frames, 5).as_text()
    assert run(frames, 5)[1].max() > 5
    total, needed = run(frames, 36)
    assert_same(total, m.sum(0))
    assert needed.tolist() == (abs(m).cumsum(0) > 0).sum((1, 2)).tolist()


def test_each_element_of_a_vmap_has_its_own_count():
    m = np.tri(3, dtype=np.float32)
    result, needed = jax.vmap(lambda x: nd.with_needed_nse(nd.asarray)(x, nse=2))(m)
    assert needed.tolist() == [1, 2, 3]
    assert_same(result, m * np.float32([[1], [1], [0]]))


def test_no_cached_program_can_swallow_the_count():
    with pytest.raises((TypeError, ValueError), match="hashable"):
        nd.with_needed_nse(jax.jit(nd.compact, static_argnames="nse"))(nd.eye(3), nse=2)
    with pytest.raises(TypeError, match="did not hand nse"):
        nd.with_needed_nse(lambda nse: 1)(nse=2)
