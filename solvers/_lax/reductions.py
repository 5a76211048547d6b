"""Reductions of a whole array. Those of a few entries are written out."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adjoint._tracing.barrier import barrier
from adjoint._trees import PyTree, is_differentiable

from .tuning import tuning


def in_pairs(combine: Callable[..., PyTree], terms: Sequence[Any]) -> PyTree:
    """`functools.reduce` as a tree, in which fewer operations wait for one another."""
    if len(terms) == 1:
        return terms[0]
    half = (len(terms) + 1) // 2
    return combine(in_pairs(combine, terms[:half]), in_pairs(combine, terms[half:]))


def _reduce(combine: Callable[..., PyTree], whole: Callable[..., PyTree], x: Any) -> jax.Array:
    x = jnp.asarray(x)
    if x.ndim == 0:
        return x
    is_few = 0 < x.size <= tuning().written_out
    return in_pairs(combine, jnp.unstack(x.ravel())) if is_few else barrier(whole(x))


def total(x: jax.Array) -> jax.Array:
    return _reduce(jax.lax.add, jnp.sum, x)


def greatest(x: jax.Array) -> jax.Array:
    return _reduce(jax.lax.max, jnp.max, x)


def _reduce_each(one: Callable, whole: Callable, vectors: Sequence[jax.Array]) -> jax.Array:
    if vectors[0].size <= tuning().written_out or vectors[0].size > tuning().small_array:
        return barrier(jnp.stack(list(map(one, vectors))))
    return barrier(whole(barrier(jnp.stack(vectors)), axis=1))


def totals(vectors: Sequence[jax.Array]) -> jax.Array:
    """Of several vectors of one size, in few kernels."""
    return _reduce_each(total, jnp.sum, vectors)


def greatest_of_each(vectors: Sequence[jax.Array]) -> jax.Array:
    return _reduce_each(greatest, jnp.max, vectors)


def largest(values: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.maximum, values)


def every(x: Any) -> jax.Array:
    return _reduce(jax.lax.bitwise_and, jnp.all, x)


def _is_small(x: jax.Array) -> bool:
    return tuning().written_out < x.size <= tuning().small_array


def rms(x: jax.Array) -> jax.Array:
    # Under `vmap` a library may take over the sum, and leave the work before it in pieces.
    squares = barrier(x * x) if _is_small(x) else x * x
    return jnp.sqrt(total(squares) * (1 / x.size))


def all_finite(tree: PyTree) -> jax.Array:
    """Zero times a number is zero, unless the number is infinite or NaN."""
    leaves = [x for x in jax.tree.leaves(tree) if is_differentiable(x) and x.size]
    parts = [x for x in leaves if not _is_small(x)]
    small = [x.ravel() for x in leaves if _is_small(x)]
    for dtype in dict.fromkeys(x.dtype for x in small):
        parts.append(jnp.concatenate([x for x in small if x.dtype == dtype]))
    large = tuning().largest_reduction
    flags = (jnp.isfinite(x).all() if x.size > large else total(0 * x) == 0 for x in parts)
    return in_pairs(jax.lax.bitwise_and, [jnp.bool_(True), *flags])
