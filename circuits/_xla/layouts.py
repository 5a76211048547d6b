"""Where a batch's samples lie in memory, and a stage's arithmetic for each choice.

A `Shape` is a stage's view of one state: tiles, matrices, rows and columns.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .._base.indexing import HIGHEST, gather, permute

LONGEST_WRITTEN_OUT = 4
Shape = tuple[int, int, int, int]


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Of stacks of matrices. Short sums are written out: a library is slow on many tiny ones."""
    if (length := a.shape[-1]) > LONGEST_WRITTEN_OUT:
        return jnp.matmul(a, b, precision=HIGHEST)
    terms = (a[..., k : k + 1] * b[..., k : k + 1, :] for k in range(length))
    return functools.reduce(jnp.add, terms)


class Layout:
    """Samples come first, in states and in a stage's matrices. Wide products go to a library."""

    amplitudes = 1
    """The axis of the states that they lie along."""

    def arrange(self, states: jax.Array) -> jax.Array:
        """From a row for each sample, or back to that."""
        return states

    def arrange_matrices(self, matrices: jax.Array) -> jax.Array:
        """From stacks of a stage's matrices, with the samples last."""
        return jnp.moveaxis(matrices, -1, -4)

    def permute(self, states: jax.Array, sources: Sequence[jax.Array]) -> jax.Array:
        """`sources` are as `spread_bits` gives them."""
        return permute(states, *sources)

    def transpose(self, matrices: jax.Array) -> jax.Array:
        return matrices.mT

    def inverse(self, matrices: jax.Array) -> jax.Array:
        return jnp.linalg.inv(matrices)

    def product(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return product(a, b)

    def apply(self, matrices: jax.Array, states: jax.Array, shape: Shape) -> jax.Array:
        # Left to broadcast by itself, the product would transpose the state.
        tiles = states.reshape(len(states), *shape)
        for_each = jnp.broadcast_to(matrices[:, None], tiles.shape[:2] + matrices.shape[1:])
        return product(for_each, tiles).reshape(states.shape)

    def outer(self, left: jax.Array, right: jax.Array, shape: Shape) -> jax.Array:
        """The matrices `left @ right.mT`, summed over the tiles."""
        a, b = (states.reshape(len(states), *shape) for states in (left, right))
        if a.shape[-2] > LONGEST_WRITTEN_OUT:
            return jnp.einsum("...ic,...jc->...ij", a, b, precision=HIGHEST).sum(axis=1)
        return jnp.sum(a[..., None, :] * b[..., None, :, :], axis=-1).sum(axis=1)


class SamplesLast(Layout):
    """For narrow stages on a CPU. Samples fill the vector registers, and gathers copy rows."""

    amplitudes = 0

    def arrange(self, states: jax.Array) -> jax.Array:
        return states.T

    def arrange_matrices(self, matrices: jax.Array) -> jax.Array:
        return matrices

    def permute(self, states: jax.Array, sources: Sequence[jax.Array]) -> jax.Array:
        high, low = sources
        return gather(states, (high[:, None] | low[None]).ravel(), unique=True)

    def transpose(self, matrices: jax.Array) -> jax.Array:
        return matrices.swapaxes(-2, -3)

    def inverse(self, matrices: jax.Array) -> jax.Array:
        return jnp.moveaxis(jnp.linalg.inv(jnp.moveaxis(matrices, -1, 0)), 0, -1)

    def product(self, a: jax.Array, b: jax.Array) -> jax.Array:
        terms = (a[..., k : k + 1, :] * b[..., k : k + 1, :, :] for k in range(a.shape[-2]))
        return functools.reduce(jnp.add, terms)

    def apply(self, matrices: jax.Array, states: jax.Array, shape: Shape) -> jax.Array:
        return self.product(matrices[None], states.reshape(*shape, -1)).reshape(states.shape)

    def outer(self, left: jax.Array, right: jax.Array, shape: Shape) -> jax.Array:
        def term(a: jax.Array, b: jax.Array) -> jax.Array:
            return a[:, :, None] * b[:, None]

        # XLA:CPU's own sum would take one sample at a time, and six times as long.
        a, b = (states.reshape(*shape, -1) for states in (left, right))
        total = jax.lax.fori_loop(
            1, len(a), lambda tile, total: total + term(a[tile], b[tile]), term(a[0], b[0])
        )
        return total.sum(axis=-2)


SAMPLES_FIRST, SAMPLES_LAST = Layout(), SamplesLast()
