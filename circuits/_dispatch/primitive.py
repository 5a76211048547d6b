"""A JAX primitive that each platform lowers with its own kernel.

`lax.platform_dependent` would trace and plan for every back end on every call. A primitive's
lowering is chosen late, so each program pays for the one that it runs on.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from adjoint._trees import PyTree

from .._base.arrays import mixed_dtypes
from .backend import NATIVE_KERNELS, Backend

Axes = Sequence[int | None]
Rule = Callable[..., PyTree]
"""Takes the operands, and the one hashable parameter `call`, which has a `backend`."""


class _Call(Protocol):
    @property
    def backend(self) -> Backend: ...


def define_primitive(
    name: str, shapes: Rule, lower: Rule, batch: Rule, multiple_results: bool = False
) -> Primitive:
    """Its first operand is `NO_PLAN`, the data of some `PackedPlans`, or a `Chosen` number.

    `lower` takes a `Kernel` before the operands, and `batch` the axes of all but the first.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(shapes)
    compiled = jax.jit(primitive.bind, static_argnames="call")

    @primitive.def_impl
    def run(*operands: jax.Array, call: object) -> PyTree:
        # Each of these would have `jit` call the primitive itself, and so come back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return compiled(*operands, call=call)

    def lower_on(
        platform: str | None, context: mlir.LoweringRuleContext, *operands: object, call: _Call
    ) -> PyTree:
        exporting = context.module_context.lowering_parameters.for_export
        rule = functools.partial(lower, call.backend.on(platform, exporting), call=call)
        if not any(getattr(result, "size", 1) for result in context.avals_out):  # an empty batch
            rule = functools.partial(_empty, context.avals_out, multiple_results)
        # A kernel is traced now, outside any `jax.enable_x64` that the call was made in.
        wide = any(map(_needs_64_bits, (*context.avals_in[1:], *context.avals_out)))
        with jax.enable_x64(wide or jax.enable_x64.value), mixed_dtypes():
            return mlir.lower_fun(rule, multiple_results)(context, *operands)

    for platform in (*NATIVE_KERNELS, None):
        mlir.register_lowering(primitive, functools.partial(lower_on, platform), platform)

    def batch_if_mapped(
        _: object, operands: Sequence[jax.Array], axes: Axes, *, call: object
    ) -> PyTree:
        # Only a `vmap` that returned a pullback can have made copies of it.
        plans = operands[0] if axes[0] is None else jnp.take(operands[0], 0, axes[0])
        if any(axis is not None for axis in axes[1:]):
            return batch(plans, operands[1:], axes[1:], call=call)
        results = primitive.bind(plans, *operands[1:], call=call)
        return results, [None] * len(results) if multiple_results else None

    batching.fancy_primitive_batchers[primitive] = batch_if_mapped
    return primitive


def _empty(types: PyTree, multiple_results: bool, *_: jax.Array) -> PyTree:
    results = [jnp.zeros(own.shape, own.dtype) for own in types]
    return results if multiple_results else results[0]


def _needs_64_bits(array: object) -> bool:
    """For its numbers, or for its indices."""
    assert isinstance(array, ShapedArray)
    return array.dtype in (np.float64, np.complex128, np.int64) or max(array.shape) >= 2**31


def fold_batch(
    operands: Sequence[jax.Array], axes: Axes, shared: int
) -> tuple[int, int, list[jax.Array]]:
    """The length of a `vmap` axis, the samples in each of its entries, and the two axes merged.

    The first `shared` operands may keep a single row to serve every sample.
    """
    stacks = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    size, samples = jnp.broadcast_shapes(*(stack.shape[:2] for stack in stacks))

    def fold(place: int, stack: jax.Array) -> jax.Array:
        if place < shared and stack.shape[:2] == (1, 1) and axes[place] is None:
            return operands[place]
        width = stack.shape[2]
        return jnp.broadcast_to(stack, (size, samples, width)).reshape(size * samples, width)

    return size, samples, [fold(*pair) for pair in enumerate(stacks)]


def one_row(vector: jax.Array) -> jax.Array:
    """As a single sample. A reshape is free, where XLA may copy for `vector[None]`."""
    return vector.reshape(1, len(vector))


def like(shape: tuple[int, ...], dtype: DTypeLike, *operands: ShapedArray) -> ShapedArray:
    """The type of a result. Inside `shard_map`, it varies over whatever an operand varies over."""
    varying = max(operands, key=lambda operand: len(operand.manual_axis_type.varying))
    return varying.update(shape=shape, dtype=dtype, weak_type=False)
