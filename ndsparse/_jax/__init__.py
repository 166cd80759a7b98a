"""All that JAX does not promise. `tests/jax_facing` has a test for each assumption made here."""

# ruff: noqa: F403
from ndsparse._jax.config import *
from ndsparse._jax.copies import *
from ndsparse._jax.forked_trace import *
from ndsparse._jax.jaxprs import *
from ndsparse._jax.keys import *
from ndsparse._jax.pairing import *
from ndsparse._jax.partitioning import *
from ndsparse._jax.traces import *
from ndsparse._jax.value_trace import *
from ndsparse._jax.versions import *
from ndsparse._jax.vmap_axes import *
