"""The noise of an SDE, as functions of the state vector."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.closures import Hoisted, hoist
from adjoint._trees import PyTree

from .flattening import Flattening
from .normals import Words, normals


class Noise(eqx.Module):
    kick: Hoisted
    """`(t, y, dw) -> ` the change that increments of the Brownian motions make in the state."""
    draw: Hoisted
    """`(step, node) -> ` a standard normal number for each motion. Node 0 is the whole step."""


class Diffusion(NamedTuple):
    """As the user gave it."""

    fn: Callable[..., PyTree]
    is_general: bool
    key_data: PyTree
    key_kind: PyTree

    def traced(self, call: Callable, trace: Callable, like: Callable, layout: Flattening) -> Noise:
        """`call(fn, t, y)` calls a user's function on a vector, `trace(fn, *more)` traces one of
        `(t, y, *more)`, and `like(shape, dtype)` makes an input for that."""

        def flat(t: jax.Array, y: jax.Array) -> jax.Array:
            found = call(self.fn, t, y)
            if self.is_general:
                return _matrix(found, layout)
            return layout.flatten_result(found, "diffusion", _GENERAL_HINT)

        matrix, entries = trace(flat), layout.entries
        count = sum(map(math.prod, layout.shapes))
        if self.is_general:
            count = matrix.traced.jaxpr.outvars[0].aval.shape[1]

        def kick(t: jax.Array, y: jax.Array, dw: jax.Array) -> jax.Array:
            if self.is_general:
                return matrix(t, y) @ dw
            return matrix(t, y) * (dw if count == len(entries) else dw[entries])

        key = jax.random.wrap_key_data(self.key_data, impl=self.key_kind)
        keys = cast(Words, jnp.unstack(jax.random.bits(key, (2, count), np.uint32)))

        def draw(step: jax.Array, node: jax.Array) -> jax.Array:
            return normals(keys, step, node, layout.dtype)

        counter = jnp.int32(0)
        return Noise(trace(kick, like((count,), layout.dtype)), hoist(draw, counter, counter))


_GENERAL_HINT = ' For a matrix that mixes several Brownian motions, pass noise="general".'


def _matrix(found: PyTree, layout: Flattening) -> jax.Array:
    """With a column for each Brownian motion."""
    arrays, rest = eqx.partition(found, eqx.is_array_like)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(arrays)]
    lasts = {shape[-1:] for shape in shapes}
    if [shape[:-1] for shape in shapes] != list(layout.shapes) or len(lasts) != 1 or () in lasts:
        raise ValueError(
            f"diffusion returned the shapes {shapes}, but the state has {list(layout.shapes)}. "
            'With noise="general", add to each a last axis, of one entry for each Brownian motion.'
        )

    def column(arrays: PyTree) -> jax.Array:
        return layout.flatten_result(eqx.combine(arrays, rest), "diffusion")

    return jax.vmap(column, -1, -1)(arrays)
