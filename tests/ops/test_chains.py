"""Each kind of step, a few whole chains, and proof that they can fail and reach every operation."""

import chain_gradients
import chain_reach
import chain_steps
import chains
import jax
import pytest

import ndsparse as nd


@pytest.mark.parametrize("kind", chain_reach.KINDS)
def test_each_kind_of_step_matches_numpy(kind):
    for seed, foreseen in chain_reach.seeds_of(kind).items():
        chain = chain_reach.OneStep(kind, seed)
        with chain_reach.operations_called() as called:
            chain.run()
        assert chain.counts["results"] and foreseen <= called, f"seed {seed}"


@pytest.mark.parametrize("kind", chain_reach.KINDS)
def test_each_kind_of_step_on_the_host_and_compiled(kind):
    chain = chain_reach.OneStep(kind, next(iter(chain_reach.seeds_of(kind))))
    chain.mode, chain.width = "eager", 1
    chain.backends = ["auto"]
    chain.run()
    assert chain.counts["results"]


def test_those_steps_call_every_operation():
    """The test above shows that the foreseen calls happen."""
    foreseen = [
        names for kind in chain_reach.KINDS for names in chain_reach.seeds_of(kind).values()
    ]
    assert set().union(*foreseen) == set(chain_reach.OPERATIONS.values())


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
