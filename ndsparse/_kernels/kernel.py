"""The one way to declare a primitive: typing, vmap, sharding and lowering come from here."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from ndsparse import _jax
from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend, current_backend
from ndsparse._kernels.partition import Columns, call_on_parts, label_axes

Spec = jax.ShapeDtypeStruct
# rule(platform, result_specs, *operands, n_batch, backend, **params) gives the results.
NativeRule = Callable[..., Sequence[jax.Array]]


class Kernel:
    """A primitive whose operands all start with `n_batch` broadcasting batch axes.

    Args:
        name: the primitive and its FFI target are both called `ndsparse_<name>`.
        portable: the rule in plain JAX for one batch element; returns a tuple of results.
        result_types: from one element's operand specs and the parameters, its result specs.
        native_rule: how to call the handler. By default it gets the operands, `n_batch` and the
            parameters as they are.
        fits: `fits(platform, *operands, n_batch, backend, **params)` says whether the handler
            takes such dtypes and sizes. Other calls go to the portable rule.
        handlers: a platform's module must hold one of these; by default, `name`.
        columns: the last axes that devices may split, as they may every batch axis.
        gpu_workspace: from the number of batch elements, one element's operand specs and the
            parameters, the bytes that the GPU's handler wants in one more result.

    Native rules never see an empty operand or result. A kernel that computes gradients takes the
    parameter `summed`: see `define_sum`.
    """

    of_primitive: ClassVar[dict[Primitive, "Kernel"]] = {}

    def __init__(
        self,
        name: str,
        portable: Callable[..., Sequence[jax.Array]],
        result_types: Callable[..., Sequence[Spec]],
        native_rule: NativeRule | None = None,
        *,
        fits: Callable[..., bool] = lambda *_, **__: True,
        handlers: Sequence[str] = (),
        columns: Columns | None = None,
        gpu_workspace: Callable[..., int] | None = None,
    ) -> None:
        self.name = name
        self._portable = portable
        self._result_types = result_types
        self._native_rule = native_rule or self._call_handler
        self._fits = fits
        self._handlers = handlers or (name,)
        self._columns = columns or Columns()
        self._gpu_workspace = gpu_workspace
        self._sum_rule: Callable[..., Any] = lambda *_, **__: None
        self._first_summed = 0
        self.primitive = primitive = Primitive(f"ndsparse_{name}")
        self.of_primitive[primitive] = self
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = _jax.lenient_modes()(self._batch)
        mlir.register_lowering(primitive, functools.partial(self._lower, None))
        for platform in native.PLATFORMS:
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)

    def __call__(
        self, *operands: Any, n_batch: int, backend: Backend | None = None, **params: Any
    ) -> Sequence[jax.Array]:
        backend = backend or current_backend()
        alike = _jax.vary_alike([jnp.asarray(x) for x in operands])
        return self.primitive.bind(*alike, n_batch=n_batch, backend=backend, **params)

    def define_jvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        ad.primitive_jvps[self.primitive] = _jax.lenient_modes()(rule)
        return rule

    def define_multilinear_jvp(self) -> None:
        """For a kernel with one result that is linear in each of its inexact operands."""

        @self.define_jvp
        def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
            terms = [
                self(*primals[:i], tangent, *primals[i + 1 :], **params)[0]
                for i, tangent in enumerate(tangents)
                if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
            ]
            (result,) = self(*primals, **params)
            return [result], [sum(terms[1:], terms[0]) if terms else zero_tangent(result)]

    def define_transpose(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """`rule(cotangent, *operands, **params)` gets the cotangent of the first result alone.

        It may leave out trailing operands, and need not sum over batch axes that an operand shares.
        """

        def transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
            if isinstance(cotangent := cotangents[0], ad.Zero):
                return [None] * len(operands)
            if params.pop("summed", None):
                cotangent = self._spread(cotangent, operands, params)
            found = rule(cotangent, *operands, **params)
            return [
                sum_to_operand(back, operand, params["n_batch"])
                if back is not None and ad.is_undefined_primal(operand)
                else None
                for back, operand in itertools.zip_longest(found, operands)
            ]

        ad.primitive_transposes[self.primitive] = _jax.lenient_modes()(transpose)
        return rule

    def _spread(self, cotangent: jax.Array, operands: Sequence[Any], params: Any) -> jax.Array:
        """The cotangent of a sum over batch axes, as that of its terms."""
        avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands]
        terms = self._abstract_eval(*avals, **params)[0]
        sharding = None if terms.sharding.mesh.empty else terms.sharding
        return jnp.broadcast_to(cotangent, terms.shape, out_sharding=sharding)

    def define_sum(self, rule: Callable[..., Any], first: int = 0) -> Callable[..., Any]:
        """How to sum the results from `first` on over the batch axes in the parameter `summed`.

        That is the gradient of an operand which those axes share. `rule(platform, *operands,
        **params)` runs on each device's part of the batch, and should hold no result for each
        element. Where that would not pay it returns None, and such results are added up.
        """
        self._sum_rule, self._first_summed = rule, first
        return rule

    def _added_up(self, results: Sequence[jax.Array], summed: Sequence[int]) -> list[jax.Array]:
        return [
            x.sum(summed, x.dtype, keepdims=True) if summed and i >= self._first_summed else x
            for i, x in enumerate(results)
        ]

    def _call_handler(
        self,
        platform: str,
        results: Sequence[Spec],
        *operands: Any,
        backend: Backend,
        **params: Any,
    ) -> Sequence[jax.Array]:
        if self._gpu_workspace and platform != "cpu":
            n_batch = params["n_batch"]
            specs = (Spec(x.shape[n_batch:], x.dtype) for x in operands)
            elements = math.prod(results[0].shape[:n_batch])
            params["workspace"] = self._gpu_workspace(elements, *specs, **params)
        return native.call(self.name, results, *operands, **params)

    def _without_handler(
        self, *operands: Any, n_batch: int, backend: Backend, **params: Any
    ) -> Sequence[jax.Array]:
        return map_batch(functools.partial(self._portable, **params), n_batch)(*operands)

    def result_specs(
        self, *operands: Any, n_batch: int, backend: Backend, summed: Any = (), **params: Any
    ) -> list[Spec]:
        batch = jax.lax.broadcast_shapes(*(x.shape[:n_batch] for x in operands))
        elements = [Spec(x.shape[n_batch:], x.dtype) for x in operands]
        results = self._result_types(*elements, **params)
        if not batch:
            return list(results)
        of_sums = [1 if axis in summed else size for axis, size in enumerate(batch)]
        return [
            Spec((*(batch if i < self._first_summed else of_sums), *x.shape), x.dtype)
            for i, x in enumerate(results)
        ]

    def _abstract_eval(self, *avals: Any, n_batch: int, **params: Any) -> Any:
        # Deriving results from an operand keeps its mesh and its varying axes.
        model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
        batch_spec = [
            next(filter(None, (aval.sharding.spec[axis] for aval in avals)), None)
            for axis in range(n_batch)
        ]
        last = []
        if self._columns.reach_results:
            last = [avals[self._columns.operands[0]].sharding.spec[-1]]

        def as_aval(number: int, result: Spec) -> Any:
            summed = params.get("summed", ()) if number >= self._first_summed else ()
            lead = [None if axis in summed else name for axis, name in enumerate(batch_spec)]
            spec = jax.P(*lead, *[None] * (result.ndim - n_batch - len(last)), *last)
            sharding = model.sharding.update(spec=spec)
            return model.update(
                shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
            )

        results = self.result_specs(*avals, n_batch=n_batch, **params)
        return [as_aval(number, result) for number, result in enumerate(results)]

    def _batch(self, operands: Any, axes: Any, /, *, n_batch: int, **params: Any) -> Any:
        leading = [
            jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
        ]
        if "summed" in params:
            params["summed"] = tuple(axis + 1 for axis in params["summed"])
        results = self(*leading, n_batch=n_batch + 1, **params)
        return results, [0] * len(results)

    def _lower(self, platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
        platform = None if params["backend"].name == "portable" else platform
        if _jax.is_partitioned(ctx):
            return self._lower_partitioned(platform, ctx, *values, **params)
        return self._lower_whole(platform, ctx, *values, **params)

    def _lower_whole(self, platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
        specs = [Spec(aval.shape, aval.dtype) for aval in ctx.avals_out]
        expand = _jax.lenient_modes()(functools.partial(self.expand, platform, specs, **params))
        return _jax.lower_on_plain_types(expand, ctx, *values)

    def _lower_partitioned(
        self, platform: str | None, ctx: Any, *values: Any, **params: Any
    ) -> Any:
        is_native = self._is_native(platform, ctx.avals_out, ctx.avals_in, params)
        stand_in = is_native and _jax.can_call_partitioned() and _jax.with_stand_in_devices(ctx)
        if not stand_in:
            # The compiler splits plain JAX by itself, but not the stack of a sum.
            summed = params.pop("summed", ())

            @_jax.lenient_modes()
            def plain(*operands: jax.Array) -> Sequence[jax.Array]:
                specs = self.result_specs(*operands, **params)
                return self._added_up(self.expand(None, specs, *operands, **params), summed)

            return _jax.lower_on_plain_types(plain, ctx, *values)

        @_jax.lenient_modes()
        def on_parts(*parts: jax.Array) -> Sequence[jax.Array]:
            return self.expand(platform, self.result_specs(*parts, **params), *parts, **params)

        ctx, devices = stand_in
        labels = label_axes(ctx.avals_in, ctx.avals_out, params["n_batch"], self._columns)
        call = functools.partial(call_on_parts, on_parts, labels, f"{self.name} {params}", devices)
        return _jax.lower_on_plain_types(call, ctx, *values)

    def _is_native(self, platform: str | None, results: Any, operands: Any, params: Any) -> bool:
        return (
            platform is not None
            and any(native.has_handler(platform, name) for name in self._handlers)
            and all(x.size for x in (*operands, *results))
            and self._fits(platform, *operands, **params)
        )

    def expand(
        self, platform: str | None, results: Sequence[Spec], /, *operands: Any, **params: Any
    ) -> Sequence[jax.Array]:
        """The results, by a call of this platform's handler or by the portable rule."""
        if not any(spec.size for spec in results):
            return [jnp.zeros(spec.shape, spec.dtype) for spec in results]
        if (summed := params.pop("summed", None)) is not None:
            sums = self._sum_rule(platform, *operands, summed=summed, **params)
            specs = self.result_specs(*operands, **params)
            return sums or self._added_up(self.expand(platform, specs, *operands, **params), summed)
        if platform and self._is_native(platform, results, operands, params):
            return self._native_rule(platform, results, *operands, **params)
        return self._without_handler(*operands, **params)


def map_batch(function: Callable[..., Any], n_batch: int) -> Callable[..., Any]:
    """vmap over `n_batch` leading axes, without copying operands along their axes of size 1."""
    if n_batch == 0:
        return function

    def mapped(*operands: jax.Array) -> Any:
        size = jax.lax.broadcast_shapes(*(x.shape[:1] for x in operands))[0]
        axes = [0 if x.shape[0] == size else None for x in operands]
        squeezed = [x if axis == 0 else x[0] for x, axis in zip(operands, axes, strict=True)]
        return jax.vmap(map_batch(function, n_batch - 1), tuple(axes))(*squeezed)

    return mapped


def shared_axes(operand: Any, cotangent: jax.Array, n_batch: int) -> tuple[int, ...]:
    """The batch axes along which the undefined `operand` was shared."""
    return tuple(i for i in range(n_batch) if operand.aval.shape[i] == 1 != cotangent.shape[i])


def sum_to_operand(cotangent: jax.Array, operand: Any, n_batch: int) -> jax.Array:
    """Sum a cotangent over the `shared_axes`."""
    shared = shared_axes(operand, cotangent, n_batch)
    return cotangent.sum(shared, keepdims=True) if shared else cotangent


def accumulator_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if dtype in (jnp.float16, jnp.bfloat16) else dtype)


def zero_tangent(x: jax.Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())
