"""Running sums over a tree of parameters, kept as a few arrays.

Each array costs several kernels to compile, and to launch at every stage, however small it is.
So small leaves are joined end to end.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from adjoint._trees import PyTree

from .reductions import rms, total
from .tuning import tuning

_ROW = 32


@dataclasses.dataclass(frozen=True)
class Group:
    """Leaves of one dtype that share an array. A leaf that is alone keeps its shape."""

    places: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtype: DTypeLike
    entrywise: bool
    """Whether each entry has a scale of its own, and not each leaf."""

    @property
    def sum_dtype(self) -> PyTree:
        return jnp.promote_types(self.dtype, jnp.float32)

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def _width(self) -> int:
        return 1 if self.entrywise else _ROW

    @property
    def _lengths(self) -> list[int]:
        """Each leaf is padded to whole rows, so that one sum along rows serves all."""
        return [size + -size % self._width for size in self._sizes]

    def zeros(self) -> jax.Array:
        shape = self.shapes[0] if len(self.shapes) == 1 else sum(self._lengths)
        return jnp.zeros(shape, self.sum_dtype)

    def join(self, leaves: list[jax.Array]) -> jax.Array:
        own = [leaves[i].astype(self.sum_dtype) for i in self.places]
        if len(own) == 1:
            return own[0]
        rows = zip((x.reshape(-1) for x in own), self._lengths, strict=True)
        return jax.lax.concatenate(
            [x if x.size == n else jnp.pad(x, (0, n - x.size)) for x, n in rows], 0
        )

    def split(self, array: jax.Array) -> list[jax.Array]:
        if len(self.shapes) == 1:
            return [array]
        starts = itertools.accumulate([0, *self._lengths[:-1]])
        return [
            jax.lax.slice_in_dim(array, start, start + math.prod(shape)).reshape(shape)
            for start, shape in zip(starts, self.shapes, strict=True)
        ]

    def mean(self, array: jax.Array) -> jax.Array:
        """That of each leaf."""
        if len(self.shapes) == 1:
            return total(array) * (1 / array.size)
        rows = jnp.sum(array.reshape(-1, self._width), axis=1)
        leaves = np.arange(len(self.shapes))
        owners = np.repeat(leaves, np.array(self._lengths) // self._width)
        sums = jnp.sum(jnp.where(owners == leaves[:, None], rows[None], 0), axis=1)
        return sums * (1 / np.array(self._sizes, array.dtype))

    def rms(self, array: jax.Array) -> jax.Array:
        """The root mean square of each leaf."""
        return rms(array) if len(self.shapes) == 1 else jnp.sqrt(self.mean(array * array))


class Packing:
    """The arrays that hold a sum of trees like `like`, in single precision at least. Leaves of up
    to `entrywise` entries are kept apart from the others."""

    def __init__(self, like: PyTree, entrywise: int) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        alike: dict[Hashable, list[int]] = {}
        for i, leaf in enumerate(leaves):
            joins = 0 < leaf.size <= tuning().small_array
            alike.setdefault((leaf.dtype, leaf.size <= entrywise) if joins else i, []).append(i)
        self.groups, most = [], tuning().most_joined
        for places in alike.values():
            for start in range(0, len(places), most):
                own, first = tuple(places[start : start + most]), leaves[places[0]]
                shapes = tuple(leaves[i].shape for i in own)
                self.groups.append(Group(own, shapes, first.dtype, first.size <= entrywise))

    def zeros(self) -> list[jax.Array]:
        return [group.zeros() for group in self.groups]

    def join(self, tree: PyTree) -> list[jax.Array]:
        leaves = jax.tree.leaves(tree)
        return [group.join(leaves) for group in self.groups]

    def split(self, arrays: list[jax.Array]) -> PyTree:
        found: dict[int, jax.Array] = {}
        for group, array in zip(self.groups, arrays, strict=True):
            found.update(zip(group.places, group.split(array), strict=True))
        return jax.tree.unflatten(self._structure, [found[i] for i in sorted(found)])
