"""JAX's settings: reading them, easing the strict ones, and restoring them after Ctrl-C.

A `with` block is not enough: the interrupt can come in `__enter__` or `__exit__`, ours or JAX's.
"""

import contextlib
import contextvars
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import find_top_trace, set_current_trace
from jaxlib._jax import config as runtime_config

from ndsparse._jax.versions import rely_on

Function = TypeVar("Function", bound=Callable[..., Any])

# JAX has no public list of its settings.
_SETTINGS: list[Any] = [x for x in jax.config._value_holders.values() if hasattr(x, "get_local")]


def default_device() -> Any:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


# JAX's opt-in checks on the user's code, each with the setting that turns it off.
_STRICT_MODES: list[tuple[Any, str]] = [
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
]
_LENIENT_VALUES = {None, "allow", "standard"}


def has_strict_modes() -> bool:
    return not {mode.value for mode, _ in _STRICT_MODES} <= _LENIENT_VALUES


@contextlib.contextmanager
def lenient_modes() -> Iterator[None]:
    """Allow implicit promotion and transfers, which index arithmetic and sizing rely on."""
    with contextlib.ExitStack() as stack:
        for mode, off in _STRICT_MODES:
            if mode.value not in _LENIENT_VALUES:
                stack.enter_context(mode(off))
        yield


def settings() -> tuple[Any, ...]:
    """All that can change what a function traces to, user contexts included. It is hashable."""
    return runtime_config.trace_context(), jax.debug_nans.value


def is_x64_on_in_every_thread() -> bool:
    """Whether 64-bit mode is on for the process, rather than by a `with` block."""
    return bool(jax.enable_x64.get_global())


def _check_settings() -> None:
    """A setting that went unseen would have a call replayed under another, or left switched on."""
    rely_on(jax.enable_x64 in _SETTINGS, "listing JAX's settings")
    own = jax.make_user_context(default_value=False)
    for setting, values in (
        (jax.enable_x64, (False, True)),
        (jax.default_device, (None, "cpu")),
        (own, (False, True)),
    ):
        seen = set()
        for value in values:
            with setting(value):
                seen.add(settings())
        rely_on(len(seen) == 2, "reading all the settings that a trace depends on")


_check_settings()


class _Snapshot:
    def __init__(self) -> None:
        self._current = find_top_trace(())
        self._mesh = jax.sharding.get_abstract_mesh()
        self._locals = [setting.get_local() for setting in _SETTINGS]

    def restore(self) -> None:
        """May be cut short and run again."""
        set_current_trace(self._current).__enter__()
        if jax.sharding.get_abstract_mesh() != self._mesh:
            jax.sharding.use_abstract_mesh(self._mesh).__enter__()
        for setting, local in zip(_SETTINGS, self._locals, strict=True):
            setting.set_local(local)
            if tell_runtime := getattr(setting, "_update_thread_local_hook", None):
                tell_runtime(local if local is setting.value else None)


def _close_abandoned_contexts(error: BaseException | None) -> None:
    """A traceback can hold a context's generator, which would restore stale settings when freed."""
    while error is not None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        # A signal handler's frame also holds the one that it interrupted.
        for frame in [*frames, *(frame.f_back for frame in frames)]:
            if frame is not None and frame.f_globals is vars(contextlib):
                with contextlib.suppress(RuntimeError):  # The frame is still running.
                    frame.clear()
                    # Before Python 3.13, this is what drops the frame's copy of its variables.
                    _ = frame.f_locals
        error = error.__context__


def _restoring_on_error(function: Callable[..., Any], args: Any, options: Any) -> Any:
    snapshot = _Snapshot()
    try:
        return function(*args, **options)
    except BaseException as error:
        while True:
            try:
                _close_abandoned_contexts(error)
                snapshot.restore()
                break
            except KeyboardInterrupt as another:
                error = another
        raise error


def call_safely(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call `function`. However it ends, JAX's settings and context variables are as before."""
    return contextvars.copy_context().run(_restoring_on_error, function, args, options)


def lenient(function: Function) -> Function:
    """`function` under `lenient_modes`, which it cannot leave switched on."""
    eased = lenient_modes()(function)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if has_strict_modes():
            return call_safely(eased, *args, **options)
        return function(*args, **options)

    return cast(Function, call)
