"""Chains of one step, and the seeds with which a kind of step calls each of its operations."""

import contextlib
import functools
import math
import zlib
from unittest import mock

import chain_steps
import chains
import numpy as np
from chain_exemptions import NAMES_TESTED_ELSEWHERE
from helpers import elementwise_names

import ndsparse as nd

KINDS = {make.__name__: (make, fits) for make, fits in chain_steps.STEPS}
SEEDS_SEARCHED = 150

_WITHOUT_STEP = {*NAMES_TESTED_ELSEWHERE, *elementwise_names(1), *elementwise_names(2)}
# One name for each function that a step must call, though it may have several.
OPERATIONS = {
    function: name
    for name in sorted(set(nd.__all__) - _WITHOUT_STEP)
    if getattr(function := getattr(nd, name), "__module__", "").startswith("ndsparse")
}


class OneStep(chains.Chain):
    """Its arrays have several cells and no fill value, so the step cannot refuse them."""

    length = 1

    def __init__(self, kind, seed):
        super().__init__(zlib.crc32(kind.encode()) + seed, examples=8)
        self.choices = [KINDS[kind]]

    def draw_start(self):
        [(_, fits)] = self.choices
        while True:
            shape, dtype, _ = super().draw_start()
            if math.prod(shape) > 3 and fits(np.zeros(shape, dtype)):
                return shape, dtype, False


class _Spy:
    """Stands for the package, and notes which operations are called."""

    def __init__(self, instead):
        self.instead, self.called = instead, set()

    def __getattr__(self, name):
        function = getattr(nd, name)
        if function not in OPERATIONS:
            return self.instead or function

        def noted(*args, **kwargs):
            self.called.add(OPERATIONS[function])
            return (self.instead or function)(*args, **kwargs)

        return noted


@contextlib.contextmanager
def operations_called(instead=None):
    """The set of operations that steps call in this block; `instead` replaces every function."""
    spy = _Spy(instead)
    with mock.patch.object(chain_steps, "nd", spy), mock.patch.object(chains, "nd", spy):
        yield spy.called


@functools.cache
def seeds_of(kind):
    """{seed: the operations that it is first to call}, foreseen by a run on mock arrays."""
    anything = mock.MagicMock()
    anything.return_value = anything
    found = {}
    for seed in range(SEEDS_SEARCHED):
        chain = OneStep(kind, seed)
        shape, dtype, _ = chain.draw_start()
        chain.draw.sparse(shape, dtype)  # As a real run does, to keep the draws in step.
        _, function, *samplers = chain.draw_step(shape, dtype)
        # A mock stops a step that hands it to JAX; the calls until then still count.
        with (
            operations_called(anything) as called,
            mock.patch.multiple(chain_steps, no_fill=anything, only_nonzeros=anything),
            contextlib.suppress(TypeError, ValueError),
        ):
            function(chain_steps.nd, anything, *[anything] * len(samplers))
        if (new := called.difference(*found.values())) or not found:
            found[seed] = new
    return found
