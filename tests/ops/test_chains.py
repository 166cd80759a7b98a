"""Each kind of step, a few whole chains, and proof that they can fail and reach every operation."""

import chain_exemptions
import chain_gradients
import chain_reach
import chain_steps
import chains
import jax
import numpy as np
import pytest
from helpers import assert_same, dense_values, sparse_from

import ndsparse as nd
from ndsparse._run.host import interpreter
from ndsparse._run.host.agreement import NeedsCompiler


@pytest.mark.parametrize("kind", chain_reach.KINDS)
def test_each_kind_of_step_matches_numpy(kind):
    for seed, foreseen in chain_reach.seeds_of(kind).items():
        chain = chain_reach.OneStep(kind, seed)
        with chain_reach.operations_called() as called:
            chain.run()
        assert chain.counts["results"] and foreseen <= called, f"seed {seed}"


def compare_routes(kind):
    """With the first seed that runs a program: a cast to the same dtype, say, runs none."""
    for seed in range(5):
        chain = chain_reach.OneStep(kind, seed)
        chain.mode, chain.width = "eager", 1
        chain.backends = ["auto"]
        chain.run()
        assert chain.counts["results"]
        if chain.counts["host tries"]:
            break
    assert chain.counts["host runs"], "nothing ran on the host"


@pytest.mark.parametrize("kind", chain_reach.KINDS)
def test_each_kind_of_step_on_the_host_and_compiled(kind):
    compare_routes(kind)


def test_a_host_that_always_gives_up_is_found(monkeypatch):
    def give_up(*_):
        raise NeedsCompiler

    monkeypatch.setattr(interpreter.HostTrace, "run", give_up)
    with pytest.raises(AssertionError, match="nothing ran on the host"):
        compare_routes("unary")


def test_a_wrong_rule_of_the_host_is_found(monkeypatch):
    wrap = interpreter.HostTrace._wrap
    spoilt = lambda self, x, dtype, weak: wrap(self, x + (dtype.kind == "f"), dtype, weak)
    monkeypatch.setattr(interpreter.HostTrace, "_wrap", spoilt)
    with pytest.raises(AssertionError, match="NumPy gives"):
        compare_routes("pooling")


def test_those_steps_call_every_operation():
    """The test above shows that the foreseen calls happen."""
    foreseen = [
        names for kind in chain_reach.KINDS for names in chain_reach.seeds_of(kind).values()
    ]
    assert set().union(*foreseen) == set(chain_reach.OPERATIONS.values())


@pytest.mark.parametrize("test", chain_exemptions.TESTED_ELSEWHERE)
def test_a_name_without_a_step_is_in_its_own_test(test):
    names = set(chain_exemptions.TESTED_ELSEWHERE[test].split())
    assert names <= set(nd.__all__) and not names - chain_exemptions.words_of(test)


def test_names_that_need_no_chain():
    x = dense_values((4, 6))
    a, mesh = sparse_from(x), jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
    assert isinstance(nd.distribute(a, mesh, "d"), nd.DistributedMatrix)
    assert isinstance(nd.split_rows(a, mesh, "d"), nd.RowBlocks)
    assert nd.broadcast_shapes((2**40, 1), (2**40,), ()) == (2**40, 2**40)
    assert_same(nd.jacobian(lambda v: a @ v)(x[0]), x, dense=True)
    for name in ("unique", "unique_values"):
        assert_same(getattr(nd, name)(a), np.unique(x), dense=True)
    for name in ("unique_all", "unique_counts", "unique_inverse"):
        for got, want in zip(getattr(nd, name)(a), getattr(np, name)(x), strict=True):
            np.testing.assert_array_equal(nd.todense(got), want)


@pytest.mark.parametrize("seed", range(6))
def test_random_chain_matches_numpy(seed):
    chain = chains.Chain(seed, examples=8)
    chain.run()
    assert chain.counts["results"]


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda v: v + 0.01, "NumPy gives"), (jax.lax.stop_gradient, "slope")]
)
def test_a_wrong_value_or_gradient_is_found(monkeypatch, fault, message):
    step = chain_steps.versus(lambda a: nd.map_values(a, fault), lambda x: x)
    monkeypatch.setattr(chains, "draw_step", lambda draw, x, steps: ("faulty", step))
    with pytest.raises(AssertionError, match=message):
        chains.Chain(5, examples=8).run()


@pytest.mark.parametrize("variation", ["traced_fill", "stored_zeros", "half_precision"])
@pytest.mark.parametrize("kind", chain_reach.KINDS)
def test_gradients_of_each_kind_of_step(kind, variation):
    if chain_gradients.check(kind, getattr(chain_gradients, variation), range(60)) is None:
        pytest.skip("this kind of step has no slope here")
