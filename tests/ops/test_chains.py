"""A few random chains, and proof that the chains can fail and that they reach every operation."""

import re
from pathlib import Path

import chain_steps
import chains
import jax
import pytest

import ndsparse as nd

# By the module that defines them. They have tests of their own.
NO_STEP = (
    "_legacy",
    "_interop",
    "_transforms",
    "_core",
    "_kernels",
    "_ops.building.aliases",
    "_ops.building.random",
)
NO_STEP_BY_NAME = {"broadcast_shapes", "count_stored", "diags", "nanreduce", "linalg"}
NEVER_TRACED = {"unique_counts", "unique_values"}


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
    monkeypatch.setattr(chains, "draw_step", lambda draw, x: ("faulty", step))
    with pytest.raises(AssertionError, match=message):
        chains.Chain(5, examples=8).run()


def test_the_steps_name_every_operation():
    source = Path(chain_steps.__file__).read_text()
    words = re.findall(r"\b(?:nd|xp)\.(\w+)", source)
    words += " ".join(re.findall(r'"([a-z][\w\s]*)"', source)).split()
    named = [getattr(nd, word, None) for word in words]
    skipped = tuple(f"ndsparse.{module}" for module in NO_STEP)
    assert not [
        name
        for name in set(nd.__all__) - NO_STEP_BY_NAME - NEVER_TRACED
        if (module := getattr(nd, name).__module__).startswith("ndsparse")
        and not module.startswith(skipped)
        and getattr(nd, name) not in named
    ]
