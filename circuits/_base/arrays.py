"""Converts users' numbers to arrays, and keeps known values in NumPy where that saves tracing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adjoint._tracing.regroup import is_eager, regroup
from adjoint._trees import PyTree

from .indexing import gather

Array: TypeAlias = jax.Array | np.ndarray
"""Known numbers stay in NumPy for as long as they can, where they cost no tracing."""

Numbers: TypeAlias = ArrayLike | Sequence["Numbers"]
"""As users give them: a number, an array, or lists of those."""


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def known_now() -> contextlib.AbstractContextManager[None]:
    """Keeps work on known values out of a trace, except in `shard_map`, where JAX cannot."""
    in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
    return contextlib.nullcontext() if in_shard_map else jax.ensure_compile_time_eval()


@contextlib.contextmanager
def mixed_dtypes() -> Iterator[None]:
    """Real angles meet complex states by design, even where users hold their own code strict."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@jax.jit
def _weakly_typed(values: Array) -> jax.Array:
    """An array that, like the Python numbers it came from, takes its precision from others."""
    return jnp.full(values.shape, 0j if jnp.iscomplexobj(values) else 0.0).at[...].set(values)


@mixed_dtypes()
def as_array(value: Numbers) -> Array:
    """An array of inexact numbers. Python's, alone or in lists, do not fix the precision."""
    if hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact):
        return value if isinstance(value, jax.Array | WeaklyTyped) else np.asarray(value)
    if isinstance(value, jax.Array):
        return value * 1.0
    leaves = jax.tree.leaves(value)
    if any(map(is_traced, leaves)):
        return jnp.asarray(value) * 1.0
    known = np.asarray(value)
    if known.dtype.kind not in "biufc":
        raise TypeError(f"Expected numbers, but got {value!r}.")
    if known.dtype.kind in "fc" and any(hasattr(leaf, "dtype") for leaf in leaves):
        return known
    return np.asarray(known * 1.0).view(WeaklyTyped)


def as_own_array(value: Numbers) -> Array:
    """`as_array`, for a value that is kept: a later write to the user's array must not reach it."""
    array = as_array(value)
    return array.copy() if isinstance(array, np.ndarray) else array


class WeaklyTyped(np.ndarray):
    """Numbers that the user typed, whose precision is left to the rest of the circuit."""


def to_leaf(value: Array) -> Array:
    """The result of `as_array`, as it is stored in a pytree."""
    if not isinstance(value, WeaklyTyped):
        return value
    with known_now():
        return _weakly_typed(np.asarray(value))


def take(values: jax.Array, positions: np.ndarray) -> jax.Array:
    """`values[positions]`, for positions known to be in range, as a slice where one serves.

    A GPU adds scattered values in no fixed order. So a value that is wanted several times is first
    copied, and its cotangent is a plain sum.
    """
    flat, rest = positions.ravel().astype(int), values.shape[1:]
    if flat.size and np.array_equal(flat, flat[0] + np.arange(flat.size)):
        return values[flat[0] : flat[-1] + 1].reshape(positions.shape + rest)
    if np.bincount(flat).max(initial=0) > 1:
        owners, tables = zip(*_by_place(flat, len(values)), strict=True)
        copies = (
            jnp.repeat(take(values, own), table.shape[1], axis=0)
            for own, table in zip(owners, tables, strict=True)
        )
        values = jnp.concatenate(list(copies))
        flat = np.argsort(np.concatenate([table.ravel() for table in tables]))[: flat.size]
    return gather(values, flat.reshape(positions.shape).astype(np.int32), unique=True)


def add_up(values: jax.Array, places: np.ndarray, count: int) -> jax.Array:
    """`count` sums, each of the values that `places` sends there, with no scatter.

    A place of -1 drops its value.
    """
    owners, tables = zip(*_by_place(places, count), strict=True)
    padded = jnp.pad(values, [(0, 1)] + [(0, 0)] * (values.ndim - 1))
    sums = [gather(padded, table.astype(np.int32)).sum(axis=1) for table in tables]
    return take(jnp.concatenate(sums), np.argsort(np.concatenate(owners)))


def _by_place(places: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of the `count` places, and for each a row of where it occurs, padded with `len(places)`.

    Rows of like length share a table, so padding at most doubles the work.
    """
    order = np.argsort(places, kind="stable")[np.sum(places < 0) :]
    sizes = np.bincount(places[order], minlength=count)
    starts, order = np.cumsum(sizes) - sizes, np.append(order, len(places))
    powers = np.ceil(np.log2(np.maximum(sizes, 1))).astype(int)
    for power in np.unique(powers):
        own, steps = np.flatnonzero(powers == power), np.arange(2**power)
        yield own, order[np.where(steps < sizes[own, None], starts[own, None] + steps, -1)]


def stacked(numbers: Sequence[ArrayLike]) -> jax.Array:
    """Along a new last axis. Outside `jit`, a new count of real numbers compiles nothing."""
    if any(np.shape(x) or np.iscomplexobj(x) for x in numbers) or not is_eager():
        return jnp.stack(list(map(jnp.asarray, numbers)), axis=-1)
    places, dtype = np.arange(len(numbers)), jnp.result_type(float, *numbers)
    return regroup(numbers, places, places, [((len(numbers),), dtype)])[0]


def unstacked(vector: Array) -> Sequence[ArrayLike]:
    """Its entries, likewise."""
    if (
        isinstance(vector, np.ndarray)
        or vector.weak_type
        or np.iscomplexobj(vector)
        or not is_eager()
    ):
        return [vector[i] for i in range(len(vector))]
    places = np.arange(len(vector))
    return regroup([vector], places, places, [((), vector.dtype)] * len(vector))


def room_for(count: int, least: int) -> int:
    """One of a few sizes to pad to. Each is a program to compile."""
    return max(least, 1 << (count - 1).bit_length())


def padded(vector: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([vector, np.zeros(size - len(vector), vector.dtype)])


def count_samples(*operands: "jax.Array | jax.core.ShapedArray") -> int:
    """Operands have a row for each sample, or one row that serves them all."""
    return max({operand.shape[0] for operand in operands} - {1}, default=1)


def over_samples(fn: Callable[..., PyTree], *operands: jax.Array) -> PyTree:
    """`fn` for each sample. An operand with one row serves them all."""
    if all(len(operand) == 1 for operand in operands):
        return jax.tree.map(lambda x: x.reshape(1, *x.shape), fn(*(x[0] for x in operands)))
    axes = [None if len(operand) == 1 else 0 for operand in operands]
    return jax.vmap(fn, axes)(*(x[0] if len(x) == 1 else x for x in operands))
