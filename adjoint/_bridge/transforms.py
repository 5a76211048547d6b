"""JAX's transforms as objects that compare by value, so that equal ones compile only once."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from .._trees import PyTree
from .call import Function, chosen, second_vjp, vjp


@dataclasses.dataclass(frozen=True)
class Vmap:
    """`fn`, mapped over one axis of each array that has one."""

    fn: Function
    axes: tuple[int | None, ...]

    def __call__(self, arrays: Sequence[ArrayLike]) -> PyTree:
        return jax.vmap(lambda inputs: self.fn(inputs), [list(self.axes)])(list(arrays))


@dataclasses.dataclass(frozen=True)
class Jvp:
    """From `fn`'s arrays and the tangents of the `wanted` ones, to those of its inexact outputs."""

    fn: Function
    wanted: tuple[bool, ...]

    def __call__(self, arrays: Sequence[ArrayLike]) -> list[jax.Array]:
        inputs, tangents = arrays[: len(self.wanted)], list(arrays[len(self.wanted) :])

        # A `custom_vjp` has no tangent, but the forward pass that `vjp` runs in its place has.
        def outputs(primals: list[ArrayLike]) -> list[jax.Array]:
            return vjp(self.fn, self.wanted, inputs, primals)[0]

        return jax.jvp(outputs, [chosen(self.wanted, inputs)], [tangents])[1]


@dataclasses.dataclass(frozen=True)
class Vjp:
    """From `fn`'s arrays and its inexact outputs' cotangents, to those of the `wanted` arrays."""

    fn: Function
    wanted: tuple[bool, ...]

    def __call__(self, arrays: Sequence[ArrayLike]) -> list[jax.Array]:
        @jax.custom_vjp
        def gradient(inputs: list[ArrayLike], cotangents: list[ArrayLike]) -> list[jax.Array]:
            return self._gradient(inputs, cotangents)

        gradient.defvjp(self._forward, self._backward, symbolic_zeros=True)
        return gradient(list(arrays[: len(self.wanted)]), list(arrays[len(self.wanted) :]))

    def _gradient(self, inputs: list[ArrayLike], cotangents: list[ArrayLike]) -> list[jax.Array]:
        pullback = vjp(self.fn, self.wanted, inputs, chosen(self.wanted, inputs))[1]
        return pullback(cotangents)[0]

    def _forward(self, inputs: PyTree, cotangents: PyTree) -> tuple[list[jax.Array], PyTree]:
        values = custom_vjp_primal_tree_values((inputs, cotangents))
        # The second pass may want other inputs than the first. `None` marks what neither wants.
        pairs = zip(inputs, self.wanted, strict=True)
        marks = [() if one.perturbed or flag else None for one, flag in pairs]
        return self._gradient(*values), (*values, marks)

    def _backward(self, saved: PyTree, bars: list[jax.Array]) -> PyTree:
        inputs, cotangents, marks = saved
        either, given = tuple(mark is not None for mark in marks), iter(bars)
        directions = []
        for x, flag in zip(inputs, self.wanted, strict=True):
            bar = next(given) if flag else None
            directions.append(jnp.zeros_like(x) if isinstance(bar, SymbolicZero | None) else bar)
        found = iter(second_vjp(self.fn, either, inputs, cotangents, chosen(either, directions)))
        return [next(found) if flag else None for flag in either], list(found)
