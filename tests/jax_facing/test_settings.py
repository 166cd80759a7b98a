"""What `_jax/config.py` assumes of JAX's settings."""

import jax
import pytest

import ndsparse as nd
from ndsparse import _jax
from ndsparse._jax import config

CONTEXTS = {
    "x64": lambda: jax.enable_x64(True),
    "a user context": lambda: nd.backend("portable"),
    "default device": lambda: jax.default_device(jax.devices("cpu")[1]),
    "mesh": lambda: jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("d",))),
    "rank promotion": lambda: jax.numpy_rank_promotion("warn"),
    "dtype promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "precision": lambda: jax.default_matmul_precision("bfloat16"),
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
}


@pytest.mark.parametrize("name", CONTEXTS)
def test_settings_cover(name):
    before = _jax.settings()
    with CONTEXTS[name]():
        assert len({before, _jax.settings()}) == 2
    assert _jax.settings() == before


def test_settings_that_miss_one_raise(monkeypatch):
    monkeypatch.setattr(config, "settings", lambda: jax.enable_x64.value)
    with pytest.raises(RuntimeError, match="reading all the settings"):
        config._check_settings()


@pytest.mark.parametrize("name", [name for name in CONTEXTS if name != "a user context"])
def test_a_setting_that_was_left_on_is_restored(name):
    context = CONTEXTS[name]

    def interrupted():
        entered = context()
        entered.__enter__()
        raise KeyboardInterrupt

    # To older versions, no mesh and an empty one are two settings.
    with _jax.without_mesh():
        before = _jax.settings()
        with pytest.raises(KeyboardInterrupt):
            _jax.call_safely(interrupted)
        assert _jax.settings() == before


def test_a_restored_transfer_guard_is_restored_in_the_runtime_too():
    def interrupted():
        jax.transfer_guard_host_to_device("disallow").__enter__()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _jax.call_safely(interrupted)
    assert jax.jit(lambda x: x)(1.0) == 1


def test_a_trace_that_was_left_current_is_restored():
    def interrupted():
        jax.extend.core.set_current_trace(_jax.ValueTrace()).__enter__()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _jax.call_safely(interrupted)
    assert not _jax.is_tracing()


def test_strict_modes_can_be_read_and_eased():
    with jax.numpy_dtype_promotion("strict"), jax.transfer_guard("disallow"):
        assert _jax.has_strict_modes()
        assert not _jax.lenient(_jax.has_strict_modes)()


def test_the_default_device_can_be_read():
    assert _jax.default_device() == jax.devices()[0]
    for chosen, device in ((jax.devices("cpu")[1],) * 2, ("cpu", jax.devices("cpu")[0])):
        with jax.default_device(chosen):
            assert _jax.default_device() == device


def test_a_block_does_not_turn_on_64_bit_mode_for_other_threads():
    before = config.is_x64_on_in_every_thread()
    assert before == jax.config.jax_enable_x64
    with jax.enable_x64(not before):
        assert config.is_x64_on_in_every_thread() == before
