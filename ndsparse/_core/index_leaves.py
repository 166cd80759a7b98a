"""Temporary."""

import jax

from ndsparse._core.tangents import refuse_placeholder  # noqa: F401

# Whether `debug_checks` is on.
checking = jax.make_user_context(default_value=False)
