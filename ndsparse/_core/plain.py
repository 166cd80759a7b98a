"""Dense functions that compile nothing for a new shape. Their options go by keyword."""

import jax.numpy as jnp

from ndsparse._run import staged

astype = staged(lambda x, *, dtype: x.astype(dtype))
broadcast_to = staged(jnp.broadcast_to)
concatenate = staged(jnp.concatenate)
full = staged(lambda *, shape, value, dtype: jnp.full(shape, value, dtype))
reshape = staged(jnp.reshape)
squeeze = staged(jnp.squeeze)
transpose = staged(jnp.transpose)
unstack = staged(jnp.unstack)
