"""Moves numbers from some arrays to others, in NumPy, with JAX's derivatives and `vmap`.

Outside `jit`, any operation of JAX's compiles for each new shape. This one compiles nothing, so it
can pad a caller's arrays to shapes that have been compiled for already. Results go back to
the device that the inputs came from.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from .._trees import PyTree
from .placement import committed_devices

ArrayType = tuple[tuple[int, ...], np.dtype]


def is_eager() -> bool:
    """Whether operations run as they are called, as they do under `jax.grad` and `jax.vmap`."""
    return not isinstance(jax.device_put(np.float32(0)), jax.core.Tracer)


def regroup(
    arrays: Sequence[ArrayLike], sources: np.ndarray, places: np.ndarray, types: Sequence[ArrayType]
) -> list[jax.Array]:
    """Real arrays of these shapes and dtypes. With both lists flattened and joined, the number at
    each of `sources` is added at the matching one of `places`."""
    inputs = [(own.shape, own.dtype) for own in map(jax.typeof, arrays)]
    return _regroup_p.bind(*arrays, moves=_Moves(inputs, list(types), sources, places))


def _bounds(types: Sequence[ArrayType]) -> list[int]:
    return [0, *itertools.accumulate(math.prod(shape) for shape, _ in types)]


@dataclasses.dataclass(frozen=True, eq=False)
class _Moves:
    inputs: Sequence[ArrayType]
    outputs: Sequence[ArrayType]
    sources: np.ndarray
    places: np.ndarray
    batch: tuple[int, ...] = ()
    """Axes that every array leads with."""

    def of_some(self, arrays: Sequence[ArrayLike], chosen: Sequence[bool]) -> list[jax.Array]:
        """With zeros in place of the inputs that are not `chosen`."""
        moves = self
        if not all(chosen):
            kept = np.repeat(chosen, np.diff(_bounds(self.inputs)))
            used, renumbered = kept[self.sources], np.cumsum(kept) - 1
            moves = dataclasses.replace(
                self,
                inputs=list(itertools.compress(self.inputs, chosen)),
                sources=renumbered[self.sources[used]],
                places=self.places[used],
            )
        return _regroup_p.bind(*itertools.compress(arrays, chosen), moves=moves)

    def joined(self, xp: Any, arrays: Sequence[ArrayLike]) -> Any:
        sizes, batch = np.diff(_bounds(self.inputs)), math.prod(self.batch)
        rows = (xp.asarray(x, float).reshape(batch, n) for x, n in zip(arrays, sizes, strict=True))
        return xp.concatenate([xp.zeros((batch, 0)), *rows], axis=1)

    def split(self, rows: Any) -> list[Any]:
        pairs = zip(itertools.pairwise(_bounds(self.outputs)), self.outputs, strict=True)
        return [
            rows[:, start:stop].reshape((*self.batch, *shape)).astype(dtype)
            for (start, stop), (shape, dtype) in pairs
        ]


def _in_numpy(*arrays: ArrayLike, moves: _Moves) -> list[jax.Array]:
    if len(devices := committed_devices(arrays)) > 1:
        return _in_xla(*arrays, moves=moves)
    moved = moves.joined(np, jax.device_get(arrays))[:, moves.sources]
    size = _bounds(moves.outputs)[-1]
    places = moves.places + size * np.arange(len(moved))[:, None]
    sums = np.bincount(places.ravel(), moved.ravel(), len(moved) * size)
    return jax.device_put(moves.split(sums.reshape(len(moved), size)), *devices)


def _in_xla(*arrays: ArrayLike, moves: _Moves) -> list[jax.Array]:
    """For arrays that are spread over devices, and for a pullback that is used inside `jit`."""
    moved = moves.joined(jnp, arrays)[:, moves.sources]
    sums = jnp.zeros((len(moved), _bounds(moves.outputs)[-1]), moved.dtype)
    return moves.split(sums.at[:, moves.places].add(moved))


def _types(*_: ShapedArray, moves: _Moves) -> list[ShapedArray]:
    return [ShapedArray((*moves.batch, *shape), dtype) for shape, dtype in moves.outputs]


def _jvp(primals: Sequence[jax.Array], dots: PyTree, *, moves: _Moves) -> PyTree:
    moving = [not isinstance(dot, ad.Zero) for dot in dots]
    return _regroup_p.bind(*primals, moves=moves), moves.of_some(dots, moving)


def _transpose(bars: PyTree, *arrays: PyTree, moves: _Moves) -> list[jax.Array | None]:
    back = _Moves(moves.outputs, moves.inputs, moves.places, moves.sources, moves.batch)
    found = back.of_some(bars, [not isinstance(bar, ad.Zero) for bar in bars])
    return [
        bar if ad.is_undefined_primal(x) else None for bar, x in zip(found, arrays, strict=True)
    ]


def _batch(data: Any, arrays: Sequence[jax.Array], axes: PyTree, *, moves: _Moves) -> PyTree:
    if not any(mapped := [axis is not None for axis in axes]):
        return _regroup_p.bind(*arrays, moves=moves), [None] * len(moves.outputs)
    leading = [
        jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(arrays, axes, strict=True)
    ]
    found = dataclasses.replace(moves, batch=(data.size, *moves.batch)).of_some(leading, mapped)
    if not all(mapped):
        shared = moves.of_some(arrays, [not flag for flag in mapped])
        found = [each + one[None] for each, one in zip(found, shared, strict=True)]
    return found, [0] * len(found)


_regroup_p = Primitive("adjoint_regroup")
_regroup_p.multiple_results = True
_regroup_p.def_impl(_in_numpy)
_regroup_p.def_abstract_eval(_types)
mlir.register_lowering(_regroup_p, mlir.lower_fun(_in_xla, multiple_results=True))
batching.fancy_primitive_batchers[_regroup_p] = _batch
ad.primitive_jvps[_regroup_p] = _jvp
ad.primitive_transposes[_regroup_p] = _transpose
