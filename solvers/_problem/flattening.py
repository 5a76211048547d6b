"""A state of any leaves as one real vector, which is all that the steppers know."""

import dataclasses
import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from adjoint._trees import PyTree


def _is_number(leaf: Any) -> bool:
    return eqx.is_array_like(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def _dtype(leaf: Any) -> PyTree:
    return jnp.result_type(getattr(leaf, "dtype", leaf))


@dataclasses.dataclass(frozen=True)
class Flattening:
    """Where each leaf lies in the vector. A complex leaf is its real parts, then its imaginary
    parts. Integers become floats, and leaves that are not numbers are left out."""

    structure: Any
    constants: tuple[Any, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]

    @classmethod
    def of(cls, state: PyTree, batch: bool = False, name: str = "y0") -> "Flattening":
        leaves, structure = jax.tree.flatten(state)
        numbers = [leaf for leaf in leaves if _is_number(leaf)]
        shapes = tuple(tuple(getattr(leaf, "shape", ()))[batch:] for leaf in numbers)
        if not sum(map(math.prod, shapes)):
            raise ValueError(f"{name} is {state!r}, which holds no numbers.")
        found = [_dtype(leaf) for leaf in numbers]
        floats = [jnp.finfo(dtype).dtype for dtype in found if jnp.issubdtype(dtype, jnp.inexact)]
        if any(jnp.finfo(dtype).bits < 32 for dtype in floats):
            raise TypeError(
                f"{name} has the dtypes {[str(dtype) for dtype in found]}. Error control needs "
                "float32 or float64: cast it, and cast back inside f if you wish."
            )
        fallback = jnp.result_type(float, *floats)
        dtypes = tuple(d if jnp.issubdtype(d, jnp.inexact) else fallback for d in found)
        constants = tuple(None if _is_number(leaf) else leaf for leaf in leaves)
        return cls(structure, constants, shapes, dtypes)

    @property
    def dtype(self) -> PyTree:
        return jnp.finfo(jnp.result_type(*self.dtypes)).dtype

    @property
    def eps(self) -> float:
        """The precision of the coarsest leaf."""
        return max(float(jnp.finfo(dtype).eps) for dtype in self.dtypes)

    @property
    def sizes(self) -> list[int]:
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return [math.prod(shape) * (1 + _is_complex(dtype)) for shape, dtype in pairs]

    @property
    def bounds(self) -> tuple[tuple[int, int], ...]:
        return tuple(itertools.pairwise([0, *itertools.accumulate(self.sizes)]))

    @property
    def entries(self) -> np.ndarray:
        """For each place in the vector, the number of the state's entry that it is a part of."""
        counts = list(map(math.prod, self.shapes))
        leaves = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
        return np.concatenate([np.resize(x, n) for x, n in zip(leaves, self.sizes, strict=True)])

    def flatten(self, state: PyTree, batch: bool = False) -> jax.Array:
        numbers = [jnp.asarray(leaf) for leaf in jax.tree.leaves(state) if _is_number(leaf)]
        parts = []
        for leaf, shape, dtype in zip(numbers, self.shapes, self.dtypes, strict=True):
            row = leaf.reshape(*leaf.shape[:batch], math.prod(shape)).astype(dtype)
            parts += [row.real, row.imag] if _is_complex(dtype) else [row]
        parts = [part.astype(self.dtype) for part in parts]
        return parts[0] if len(parts) == 1 else jnp.concatenate(parts, axis=-1)

    def unflatten(self, vector: jax.Array) -> PyTree:
        """The state in the last axis of `vector`. Other axes lead each leaf."""
        leaves = []
        for (start, stop), shape, dtype in zip(self.bounds, self.shapes, self.dtypes, strict=True):
            part = jax.lax.slice_in_dim(vector, start, stop, axis=-1).astype(jnp.finfo(dtype).dtype)
            if _is_complex(dtype):
                part = jax.lax.complex(*jnp.split(part, 2, axis=-1))
            leaves.append(part.reshape(*vector.shape[:-1], *shape) if shape else part[..., 0])
        remaining = iter(leaves)
        return self.structure.unflatten(
            [next(remaining) if constant is None else constant for constant in self.constants]
        )

    def flatten_result(self, result: PyTree, name: str, hint: str = "") -> jax.Array:
        """`flatten`, for what the user's function `name` returned in the form of the state."""
        found, structure = jax.tree.flatten_with_path(result)
        numbers = [(path, leaf) for path, leaf in found if _is_number(leaf)]
        if structure != self.structure or len(numbers) != len(self.shapes):
            raise ValueError(
                f"{name} returned the structure {structure}, but y0 has {self.structure}. "
                "Return the same containers as y0."
            )
        for (path, leaf), shape, dtype in zip(numbers, self.shapes, self.dtypes, strict=True):
            at = f" at {jax.tree_util.keystr(path)}" if path else ""
            if np.shape(leaf) != shape:
                raise ValueError(
                    f"{name} returned the shape {np.shape(leaf)}{at}, but the state has the "
                    f"shape {shape} there. Return the state's shape.{hint}"
                )
            if _is_complex(_dtype(leaf)) and not _is_complex(dtype):
                raise TypeError(
                    f"{name} returned {_dtype(leaf)}{at}, but the state is {dtype} there. "
                    "Make y0 complex."
                )
        return self.flatten(result)

    def spread(self, tolerance: PyTree, name: str) -> PyTree:
        """A scalar tolerance as it is, or one given leaf by leaf as a vector."""
        if _is_number(tolerance) and np.ndim(tolerance) == 0:
            return jnp.asarray(tolerance, self.dtype)
        leaves = self.for_each_leaf(tolerance, name)
        pairs = zip(leaves, self.dtypes, strict=True)
        parts = [jnp.tile(x.ravel(), 1 + _is_complex(dtype)) for x, dtype in pairs]
        return jnp.concatenate([part.astype(self.dtype) for part in parts])

    def for_each_leaf(self, given: PyTree, name: str, xp: Any = jnp) -> list[PyTree]:
        """Numbers or arrays for the state's subtrees, broadcast to the shapes of its leaves."""
        template = self.structure.unflatten([0] * len(self.constants))
        try:
            leaves = jax.tree.leaves(jax.tree.broadcast(given, template))
            own = [x for x, c in zip(leaves, self.constants, strict=True) if c is None]
            return [xp.broadcast_to(x, shape) for x, shape in zip(own, self.shapes, strict=True)]
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{name} is {given!r}, which does not fit a state with the structure "
                f"{self.structure} and the shapes {list(self.shapes)}. Give a scalar, or a "
                "scalar or array for each leaf."
            ) from error
