"""Running a repeated eager call without the Python of its operation.

An operation decides what to run from shapes, dtypes and options, and from the few numbers that it
reads back, such as a size. So it is run once on stand-ins for its arrays, which note each program
and each reading. Later calls run those same programs, and follow the readings that they make.

A stand-in refuses every other use. An operation that needs one is simply never replayed.
"""

import contextlib
import contextvars
import dataclasses
import functools
import operator
import pickle
import warnings
from collections.abc import Callable, Iterator, MappingView, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._kernels import native
from ndsparse._run.arrays import LAYOUT, Layout, call_in_layout

_REMEMBERED_CALLS, _MOST_LEAVES, _LARGEST_CONSTANT, _LARGEST_KEPT = 1024, 64, 2**12, 16
# An outcome that was not seen before repeats the programs up to its reading, so past this many
# recordings of one call, its readings are taken to be ever new.
_MOST_RECORDINGS = 64
_PLAIN = frozenset([int, bool, str, range, type, type(...), type(jax.numpy.float32)])

_flatten = functools.partial(call_in_layout, Layout.AS_HELD, jax.tree_util.tree_flatten)

RECORDER: contextvars.ContextVar[Any] = contextvars.ContextVar("recorder", default=None)


@functools.lru_cache(maxsize=256)
def _is_lazy(kind: type) -> bool:
    """JAX warns if it is asked to flatten a generator or the like."""
    return issubclass(kind, Iterator | MappingView)


class _Unrecordable(Exception):
    pass


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise _Unrecordable


class _StandIn:
    """For the value at `_position` among those of a recording."""

    def __init__(self, recorder: "_Recorder", position: int) -> None:
        self._recorder, self._position = recorder, position

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name in own or name in ("__class__", "__dict__"):
            return object.__getattribute__(self, name)
        getattr(own["_recorder"].values[own["_position"]], name)  # It may lack the attribute too.
        _refuse()

    __array__ = __bool__ = __eq__ = __float__ = __hash__ = __index__ = __len__ = _refuse  # type: ignore[assignment]
    __repr__ = __str__ = _refuse  # type: ignore[assignment]


class _Shaped(_StandIn):
    # These hide the abstract properties of `jax.Array`.
    shape = dtype = ndim = size = weak_type = None
    aval: Any = None

    def __init__(self, recorder: "_Recorder", position: int) -> None:
        super().__init__(recorder, position)
        aval = jax.typeof(recorder.values[position])
        vars(self).update(shape=aval.shape, dtype=aval.dtype, ndim=aval.ndim, size=aval.size)
        vars(self).update(weak_type=aval.weak_type, aval=aval)

    def __len__(self) -> int:  # type: ignore[override]
        return self.aval.shape[0]


class _Array(_Shaped, jax.Array):  # type: ignore[misc]
    pass


class _NumPyArray(_Shaped):
    __class__ = np.ndarray  # type: ignore[assignment]


class _Float(_StandIn):
    """So that `A * s` is one recording for all `s`. Operations ask only whether it is zero."""

    __class__ = float  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        if type(other) not in (int, float):
            _refuse()
        return self._recorder.decide(functools.partial(operator.eq, other), self)


@dataclasses.dataclass
class _Node:
    """Steps that each add values, and then either a reading that picks what follows, or the end."""

    steps: list[Callable[[list[Any]], Any]] = dataclasses.field(default_factory=list)
    reading: Callable[[list[Any]], Any] | None = None
    following: dict[Any, "_Node"] = dataclasses.field(default_factory=dict)
    finish: Any = None

    def merge(self, other: "_Node") -> None:
        for outcome, node in other.following.items():
            if self.following.setdefault(outcome, node) is not node:
                self.following[outcome].merge(node)


@functools.lru_cache(maxsize=256)
def _sent(pickled: bytes, settings: Any) -> jax.Array:
    return jax.device_put(pickle.loads(pickled))


def _on_device(x: Any) -> Any:
    """Sending even one number to a GPU holds up a program, so those in use stay there."""
    if isinstance(x, jax.Array) or np.size(x) > _LARGEST_KEPT:
        return x
    sent = _sent(pickle.dumps(x), _jax.settings())
    return x if sent.is_deleted() else sent


class _Recorder:
    def __init__(self) -> None:
        self.values: list[Any] = []
        self.first = self._last = _Node()
        # False once a program has run on the host.
        self.is_complete = True

    def stand_in(self, value: Any) -> _StandIn:
        self.values.append(value)
        kind = {float: _Float, np.ndarray: _NumPyArray}.get(type(value), _Array)
        return kind(self, len(self.values) - 1)

    def stand_in_for(self, leaves: Any, values: Any, keeps_floats: bool) -> list[Any]:
        """`leaves`, with stand-ins for those among them that `_describe` gave as `values`."""
        stand_ins = list(map(self.stand_in, values))
        floats = (x for x in stand_ins if type(x) is _Float and not keeps_floats)
        arrays = {id(x): y for x, y in zip(values, stand_ins, strict=True)}
        return [next(floats, x) if type(x) is float else arrays.get(id(x), x) for x in leaves]

    def has_stand_in(self, operands: Sequence[Any]) -> bool:
        return any(isinstance(x, _StandIn) for x in operands)

    def values_of(self, operands: Sequence[Any]) -> list[Any]:
        return [self.values[x._position] if isinstance(x, _StandIn) else x for x in operands]

    def _position_of(self, x: Any) -> int:
        if isinstance(x, _StandIn):
            return x._position
        # No stand-in can have led to this value, so it is the same in every call.
        if np.size(x) > _LARGEST_CONSTANT:
            _refuse()
        self._last.steps.append(lambda values: values.append(x))
        self.values.append(x)
        return len(self.values) - 1

    def add_program(self, program: Any, operands: Sequence[Any], outputs: Any) -> list[_StandIn]:
        self.is_complete &= program is not None
        positions, device = list(map(self._position_of, operands)), _jax.default_device()
        is_remote = device.platform != "cpu" and all(x.devices() == {device} for x in outputs)
        send = _on_device if is_remote else lambda x: x
        run = lambda values: values.extend(program(*[send(values[i]) for i in positions])[0])
        self._last.steps.append(run)
        return list(map(self.stand_in, outputs))

    def decide(self, function: Callable[..., Any], *operands: Any) -> Any:
        positions = list(map(self._position_of, operands))
        node, self._last = self._last, _Node()
        node.reading = lambda values: function(*[native.read(values[i]) for i in positions])
        outcome = node.reading(self.values)
        node.following[outcome] = self._last
        return outcome

    def read(self, x: _StandIn) -> np.ndarray:
        self.decide(np.ndarray.tobytes, x)
        return native.read(self.values[x._position])

    def run(self, function: Callable[..., Any], args: Any, options: Any) -> Any:
        RECORDER.set(self)
        LAYOUT.set(Layout.UNSEALED)  # A seal would ask a stand-in for its sharding.
        leaves, tree = _flatten(function(*args, **options))
        if not all(isinstance(x, _StandIn | np.generic) or type(x) in _PLAIN for x in leaves):
            _refuse()
        positions = list(map(self._position_of, leaves))
        self._last.finish = lambda values: tree.unflatten([values[i] for i in positions])
        return self._last.finish(self.values)


def decide(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of `operands` in NumPy: a hashable outcome that an operation may use."""
    if (recorder := RECORDER.get()) and recorder.has_stand_in(operands):
        return recorder.decide(function, *operands)
    return function(*map(native.read, operands))


def warn(message: str, category: type[Warning], stacklevel: int) -> None:
    """`warnings.warn`, for a warning that a replay would leave out."""
    if RECORDER.get():
        _refuse()
    warnings.warn(message, category, stacklevel=stacklevel + 1)


@dataclasses.dataclass
class _Calls:
    """The calls of one operation with one signature."""

    was_made: bool = False
    first: _Node | None = None
    recordings: int = 0
    # Whether the operation uses the values of Python floats, or refuses stand-ins altogether.
    needs_floats: bool = False
    is_refused: bool = False

    def add(self, recording: _Node) -> None:
        self.recordings += 1
        if self.recordings > _MOST_RECORDINGS:
            self.first, self.is_refused = None, True
        elif self.first:
            self.first.merge(recording)
        else:
            self.first = recording


@functools.lru_cache(maxsize=_REMEMBERED_CALLS)
def _calls_with(*signature: Any) -> _Calls:
    return _Calls()


def _describe(leaves: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
    """The values that get stand-ins, each once, and what an operation can know of the leaves."""
    values: list[Any] = []
    known: list[Any] = []
    places: dict[int, int] = {}
    for x in leaves:
        kind = type(x)
        if kind is _jax.ConcreteArray or (kind is np.ndarray and is_as_jax_holds_it(x.dtype)):
            if (place := places.setdefault(id(x), len(values))) == len(values):
                values.append(x)
            known += (
                (place, x.shape, x.dtype) if kind is np.ndarray else (place, x.aval, x.sharding)
            )
        elif kind is float:
            values.append(x)
            known.append(float)
        elif kind in _PLAIN or isinstance(x, np.dtype):
            known += (kind, x)
        elif kind is slice and {type(x.start), type(x.stop), type(x.step)} <= {int, type(None)}:
            known += (kind, x.start, x.stop, x.step)
        elif isinstance(x, complex | np.number | np.bool_):
            known += (kind, repr(x))
        else:
            return None
    return values, known


def is_as_jax_holds_it(dtype: np.dtype) -> bool:
    """Wider values are checked on their way in."""
    return (
        dtype.kind in "biufc" and dtype.isnative and jax.dtypes.canonicalize_dtype(dtype) == dtype
    )


def replaying(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """`function(*args, **options)`, for a function without side effects."""
    kinds = map(type, (*args, *options.values()))
    if _jax.is_tracing() or RECORDER.get() or any(map(_is_lazy, kinds)):
        return function(*args, **options)
    leaves, tree = _flatten((args, options))
    if len(leaves) > _MOST_LEAVES or (described := _describe(leaves)) is None:
        return function(*args, **options)
    values, known = described
    signature = function, tree, _jax.settings(), *known
    calls = _calls_with(*signature)
    if keeps_floats := calls.needs_floats:
        calls = _calls_with(*signature, repr([x for x in values if type(x) is float]))
    node, found = calls.first, list(values)
    while node:
        for step in node.steps:
            step(found)
        if node.reading is None:
            return node.finish(found)
        node = node.following.get(node.reading(found))
    if calls.is_refused or not calls.was_made:
        calls.was_made = True
        return function(*args, **options)
    recorder = _Recorder()
    # A stand-in may be refused in any way. If the call itself is at fault, it raises again below.
    with contextlib.suppress(Exception):
        operands = recorder.stand_in_for(leaves, values, keeps_floats)
        result = contextvars.copy_context().run(recorder.run, function, *tree.unflatten(operands))
        if recorder.is_complete:
            calls.add(recorder.first)
        return result
    result = function(*args, **options)
    calls.needs_floats = not keeps_floats and float in map(type, values)
    calls.is_refused = not calls.needs_floats
    return result
