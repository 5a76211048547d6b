"""`Parameters`: a circuit's angles or matrix entries, as one flat list spread over a few arrays.

JAX reports which *leaves* are being differentiated. So each traced value stays a leaf of its own,
and all the known values share one leaf. Constant gates then cost no gradient work and no tracing.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._base.arrays import Array, WeaklyTyped, is_traced, mixed_dtypes, take, to_leaf


def _size(piece: ArrayLike) -> int:
    return math.prod(getattr(piece, "shape", ()))


def _precision_of(piece: ArrayLike) -> np.dtype | None:
    """The dtype of a value, or `None` if it is weakly typed."""
    if type(piece) is float or isinstance(piece, WeaklyTyped) or getattr(piece, "weak_type", False):
        return None
    return piece.dtype if isinstance(piece, jax.Array) else np.asarray(piece).dtype


def _as_row(piece: ArrayLike) -> np.ndarray:
    row = np.array(piece).ravel()
    return row.view(WeaklyTyped) if _precision_of(piece) is None else row


@jax.tree_util.register_pytree_node_class
class Parameters:
    """`pieces`, flattened and joined, then read in `order` if there is one."""

    __slots__ = ("_order", "pieces")

    def __init__(self, pieces: Sequence[ArrayLike] = (), order: np.ndarray | None = None) -> None:
        self.pieces = tuple(pieces)
        in_order = order is None or np.array_equal(order, np.arange(len(order)))
        self._order = None if order is None or in_order else order.astype(np.int32).tobytes()

    def tree_flatten(self) -> tuple[tuple[ArrayLike, ...], bytes | None]:
        return self.pieces, self._order

    @classmethod
    def tree_unflatten(cls, order: bytes | None, pieces: Sequence[ArrayLike]) -> "Parameters":
        vector = cls(pieces)
        vector._order = order
        return vector

    @property
    def size(self) -> int:
        return sum(map(_size, self.pieces))

    @property
    def order(self) -> np.ndarray:
        if self._order is None:
            return np.arange(self.size)
        return np.frombuffer(self._order, np.int32)

    @property
    def fixed(self) -> list[np.dtype]:
        """The dtypes of the pieces that have a precision of their own."""
        dtypes = (dtype for dtype in map(_precision_of, self.pieces) if dtype is not None)
        return [np.dtype(jax.dtypes.canonicalize_dtype(dtype)) for dtype in dtypes]

    @property
    @mixed_dtypes()
    def dtype(self) -> np.dtype:
        kind = complex if any(map(np.iscomplexobj, self.pieces)) else float
        return jnp.result_type(kind, *self.fixed)

    def as_leaves(self) -> "Parameters":
        """With Python's numbers as weakly typed arrays. That compiles for each new length, so it
        waits until JAX asks for them, and is then kept."""
        if not any(isinstance(piece, WeaklyTyped) for piece in self.pieces):
            return self
        leaves = jax.tree.map(to_leaf, self)
        if leaves.is_known:
            self.pieces = leaves.pieces
        return leaves

    @property
    def is_known(self) -> bool:
        return not any(map(is_traced, self.pieces))

    def known(self, dtype: DTypeLike) -> np.ndarray:
        """`flat`, in NumPy, where a new length compiles nothing."""
        rows = [np.asarray(piece, dtype).ravel() for piece in self.pieces]
        return np.concatenate([np.zeros(0, dtype), *rows])[self.order]

    def values(self) -> Array:
        """`flat`, but in NumPy if it is known."""
        if not self.is_known:
            return self.flat()
        return self.known(np.result_type(*(np.asarray(piece) for piece in self.pieces), "f4"))

    def split(self, lengths: Sequence[int]) -> Iterator["Parameters"]:
        """Consecutive runs of these lengths. Each number keeps its precision, if it has one."""
        rows = [jnp.ravel(piece) if is_traced(piece) else _as_row(piece) for piece in self.pieces]
        starts = np.cumsum([0, *map(len, rows)])
        for places in np.split(self.order, np.cumsum(lengths, dtype=int))[:-1]:
            owners = np.searchsorted(starts, places, "right") - 1
            runs = np.flatnonzero((np.diff(owners) != 0) | (np.diff(places) != 1)) + 1
            bounds = itertools.pairwise([0, *runs, len(places)] if len(places) else [])
            yield Parameters(
                [
                    rows[owners[a]][(first := places[a] - starts[owners[a]]) : first + b - a]
                    for a, b in bounds
                ]
            )

    @mixed_dtypes()
    def flat(self, dtype: DTypeLike | None = None) -> jax.Array:
        dtype = dtype or self.dtype
        if not self.pieces:
            return jnp.zeros(0, dtype)
        if self.is_known:
            return jax.device_put(self.known(dtype))
        joined = jnp.concatenate([jnp.asarray(piece, dtype).reshape(-1) for piece in self.pieces])
        return joined if self._order is None else take(joined, self.order)

    def spread(self, flags: "Parameters") -> np.ndarray:
        """For each number, the flag of the piece that holds it."""
        sizes = [_size(piece) for piece in self.pieces]
        return np.repeat(np.array(flags.pieces, bool), sizes)[self.order]

    def reordered(self, positions: np.ndarray) -> "Parameters":
        return Parameters(self.pieces, self.order[positions])

    def without_repeats(self) -> "Parameters":
        """With one piece for all the uses of a traced value, since each piece is compiled."""
        uses: dict[int, list[int]] = {}
        for number, piece in enumerate(self.pieces):
            uses.setdefault(id(piece) if is_traced(piece) else ~number, []).append(number)
        starts = np.cumsum([0, *map(_size, self.pieces)])
        pieces, places = [], [np.zeros(0, int)]
        for own in uses.values():
            piece = self.pieces[own[0]]
            pieces.append(jax.lax.broadcast(piece, (len(own),)) if len(own) > 1 else piece)
            places.append(np.add.outer(starts[own], np.arange(_size(piece))).ravel())
        return Parameters(pieces, np.argsort(np.concatenate(places))[self.order])

    def unstacked(self, rounds: int) -> "Parameters":
        """Read pieces that have gained a leading axis of `rounds` as one round after another."""
        if not self.pieces:
            return self
        bounds = np.cumsum([_size(piece) for piece in self.pieces])[:-1]
        places = [place.reshape(rounds, -1) for place in np.split(np.arange(self.size), bounds)]
        by_round = np.concatenate(places, axis=1)
        return Parameters(
            self.pieces, (by_round if self._order is None else by_round[:, self.order]).ravel()
        )

    @classmethod
    def join(cls, vectors: Iterable["Parameters"]) -> "Parameters":
        """The vectors one after another, with their known values gathered by precision."""
        known: dict[np.dtype | None, tuple[list[ArrayLike], list[int]]] = {}
        traced: list[ArrayLike] = []
        traced_at: list[int] = []
        order: list[int] = []
        for vector in vectors:
            start = at = len(order)
            for piece in vector.pieces:
                values, places = (
                    (traced, traced_at)
                    if is_traced(piece)
                    else known.setdefault(_precision_of(piece), ([], []))
                )
                values.append(piece)
                places.extend(range(at, at := at + _size(piece)))
            order.extend(
                range(start, at) if vector._order is None else (vector.order + start).tolist()
            )

        pieces, all_places = [], []
        for precision, (values, places) in known.items():
            merged = np.concatenate([np.asarray(value).ravel() for value in values])
            pieces.append(merged if precision is not None else merged.view(WeaklyTyped))
            all_places += places
        return cls([*pieces, *traced], np.argsort(all_places + traced_at)[order])
