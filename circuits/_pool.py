"""A flat list of numbers, held in as few arrays as still tell constants from traced values.

JAX reports which *leaves* are being differentiated. So each traced value stays a leaf of its own,
and all the known ones share a leaf: constant gates then cost no gradient work and no tracing.
"""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def known_now() -> contextlib.AbstractContextManager[Any]:
    """Keeps work on known values out of a trace, except in `shard_map`, where JAX cannot."""
    in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
    return contextlib.nullcontext() if in_shard_map else jax.ensure_compile_time_eval()


def _size(piece: Any) -> int:
    return math.prod(getattr(piece, "shape", ()))


@jax.jit
def _weakly_typed(values: Any) -> jax.Array:
    """An array that, like the Python numbers it came from, takes its precision from others."""
    return jnp.full(values.shape, 0j if jnp.iscomplexobj(values) else 0.0).at[...].set(values)


def as_array(value: Any) -> Any:
    """An array of inexact numbers. Python's, alone or in lists, do not fix the precision."""
    if hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact):
        return value if isinstance(value, jax.Array | Unfixed) else np.asarray(value)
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
    return np.asarray(known * 1.0).view(Unfixed)


def as_own_array(value: Any) -> Any:
    """`as_array`, for a value that is kept: a later write to the user's array must not reach it."""
    array = as_array(value)
    return array.copy() if isinstance(array, np.ndarray) else array


class Unfixed(np.ndarray):
    """Numbers that the user typed, whose precision is left to the rest of the circuit."""


def to_leaf(value: Any) -> Any:
    """The result of `as_array`, as it is stored in a pytree."""
    if not isinstance(value, Unfixed):
        return value
    with known_now():
        return _weakly_typed(np.asarray(value))


def _precision_of(piece: Any) -> Any:
    """The dtype of a known value, or `None` if it is weakly typed."""
    if type(piece) is float or isinstance(piece, Unfixed) or getattr(piece, "weak_type", False):
        return None
    return piece.dtype


@jax.tree_util.register_pytree_node_class
class Pool:
    """`pieces`, flattened and joined, then read in `order` if there is one."""

    __slots__ = ("_order", "pieces")

    def __init__(self, pieces: Sequence[Any] = (), order: np.ndarray | None = None) -> None:
        self.pieces = tuple(pieces)
        in_order = order is None or np.array_equal(order, np.arange(len(order)))
        self._order = None if order is None or in_order else order.astype(np.int32).tobytes()

    def tree_flatten(self) -> tuple[tuple[Any, ...], bytes | None]:
        return self.pieces, self._order

    @classmethod
    def tree_unflatten(cls, order: bytes | None, pieces: Sequence[Any]) -> "Pool":
        pool = cls(pieces)
        pool._order = order
        return pool

    @property
    def size(self) -> int:
        return sum(map(_size, self.pieces))

    @property
    def order(self) -> np.ndarray:
        if self._order is None:
            return np.arange(self.size)
        return np.frombuffer(self._order, np.int32)

    def flat(self, dtype: Any = None) -> jax.Array:
        dtype = dtype or jnp.result_type(float, *self.pieces)
        if not self.pieces:
            return jnp.zeros(0, dtype)
        joined = jnp.concatenate([jnp.asarray(piece, dtype).reshape(-1) for piece in self.pieces])
        return joined if self._order is None else take(joined, self.order)

    def spread(self, flags: "Pool") -> np.ndarray:
        """For each number, the flag of the piece that holds it."""
        sizes = [_size(piece) for piece in self.pieces]
        return np.repeat(np.array(flags.pieces, bool), sizes)[self.order]

    def reordered(self, positions: np.ndarray) -> "Pool":
        return Pool(self.pieces, self.order[positions])

    def unstacked(self, rounds: int) -> "Pool":
        """Read pieces that have gained a leading axis of `rounds` as one round after another."""
        if not self.pieces:
            return self
        bounds = np.cumsum([_size(piece) for piece in self.pieces])[:-1]
        places = [place.reshape(rounds, -1) for place in np.split(np.arange(self.size), bounds)]
        by_round = np.concatenate(places, axis=1)
        return Pool(
            self.pieces, (by_round if self._order is None else by_round[:, self.order]).ravel()
        )

    @classmethod
    def join(cls, pools: Iterable["Pool"]) -> "Pool":
        """The pools one after another, with their known values gathered by precision."""
        known: dict[Any, tuple[list[Any], list[int]]] = {}
        traced: list[Any] = []
        traced_at: list[int] = []
        order: list[int] = []
        for pool in pools:
            start = at = len(order)
            for piece in pool.pieces:
                values, places = (
                    (traced, traced_at)
                    if is_traced(piece)
                    else known.setdefault(_precision_of(piece), ([], []))
                )
                values.append(piece)
                places.extend(range(at, at := at + _size(piece)))
            order.extend(range(start, at) if pool._order is None else (pool.order + start).tolist())

        pieces, all_places = [], []
        for precision, (values, places) in known.items():
            merged = np.concatenate([np.asarray(value).ravel() for value in values])
            pieces.append(merged if precision is not None else to_leaf(merged.view(Unfixed)))
            all_places += places
        return cls([*pieces, *traced], np.argsort(all_places + traced_at)[order])


def take(values: jax.Array, positions: np.ndarray) -> jax.Array:
    """`values[positions]`, for positions known to be in range, as a slice where one serves."""
    if positions.size and np.array_equal(
        positions.ravel(), positions.flat[0] + np.arange(positions.size)
    ):
        return values[positions.flat[0] : positions.flat[-1] + 1].reshape(positions.shape)
    return values.at[positions.astype(np.int32)].get(mode="promise_in_bounds")
