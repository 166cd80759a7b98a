"""What `_jax/keys.py` assumes of PRNG keys."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ndsparse import _jax

# JAX caches types, so the first tag that it sees with a shape stays. No seal has this shape.
COUNT = 1009


def refuse(*_, **__):
    raise TypeError("our refusal")


@pytest.fixture(scope="module")
def keys():
    kind = _jax.key_kind("our remedy")
    return _jax.inert_keys(jnp.asarray(np.ones((COUNT, *kind.key_shape), np.uint32)), kind, refuse)


@pytest.mark.parametrize("compute", [lambda x: x + x, lambda x: 2 * x, jnp.square])
def test_jax_refuses_arithmetic_and_prints_the_tag(keys, compute):
    with pytest.raises((TypeError, ValueError), match="our remedy"):
        compute(keys)


def test_the_tag_leaves_the_dtype_equal_to_one_of_jax(keys):
    own = jax.random.wrap_key_data(jax.random.key_data(keys), impl="unsafe_rbg").dtype
    assert keys.dtype == own and hash(keys.dtype) == hash(own)


def test_methods_can_be_replaced_on_one_array(keys):
    with pytest.raises(TypeError, match="our refusal"):
        keys.sum()


@pytest.mark.parametrize("read", [np.asarray, lambda x: pickle.loads(pickle.dumps(x))])
def test_numpy_and_pickle_see_float0(keys, read):
    assert (read(keys).dtype, read(keys).shape) == (jax.dtypes.float0, (COUNT,))


def test_moved_keys_keep_their_words_and_lose_their_mark(keys):
    assert keys.is_untouched and not hasattr(keys[1:], "is_untouched")
    assert np.all(jax.random.key_data(keys[1:]) == 1)


def test_zeros_like_makes_keys_of_zero_words(keys):
    assert not np.any(jax.random.key_data(jnp.zeros_like(keys)))
