"""The size of each entry of the state, which the default `atol` is relative to.

An entry's size is its first value, or that of its leaf. What starts at zero gives no hint, so its
size is a guess, which the solve then checks. A tolerance that is too tight costs a few steps, and
one that is too loose spoils a state that falls from 1e9 to 1. So a size above 1 is used only after
a pass has failed without it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import select

from .._lax.reductions import greatest
from .norm import SMALL_LEAF, Norm

_TOO_LOOSE = 1e-3
"""An entry that stays below this share of its size has ten times the error that `rtol` allows."""

_MOST_SHRINKING = 1e-6
"""In one pass. An entry far below `atol` is mostly error, so its own size is not yet known."""


def _by_leaf(norm: Norm, sizes: jax.Array, of_leaf: Callable[..., jax.Array]) -> jax.Array:
    """`of_leaf(entries, largest, is_small)`, for each leaf of the state."""
    leaves = [sizes[start:stop] for start, stop in norm.leaves if stop <= norm.state_size]
    found = jnp.concatenate([of_leaf(x, greatest(x), x.size <= SMALL_LEAF) for x in leaves])
    info = jnp.finfo(sizes.dtype)
    return jnp.maximum(found, float(info.tiny / info.eps) / norm.of_state.atol)


def _rounding(norm: Norm, eps: float, largest: jax.Array) -> jax.Array:
    """The size at which an entry's `atol` is the rounding error of the largest in its leaf."""
    return jnp.minimum(largest * (4 * eps / norm.of_state.atol), 1)


def first_sizes(norm: Norm, eps: float, y0: jax.Array) -> jax.Array:
    """With no upper limit."""
    sizes = jnp.abs(norm.state(y0))
    sizes = jnp.where(jnp.isfinite(sizes), sizes, 0)
    guess = select(greatest(sizes) > 0, greatest(sizes), 1)

    def of_leaf(entries: jax.Array, largest: jax.Array, is_small: bool) -> jax.Array:
        common = select(largest > 0, largest, guess)
        own = jnp.where(entries > 0, _rounding(norm, eps, largest), common)
        return jnp.maximum(entries, own if is_small else common)

    return _by_leaf(norm, sizes, of_leaf)


def next_sizes(
    norm: Norm, eps: float, sizes: jax.Array, peak: jax.Array, solved: jax.Array, first: jax.Array
) -> jax.Array:
    """For another pass, after one in which each entry reached its `peak`. They are the same if
    that pass is good enough. If it failed, the state may have outgrown a tiny start, or need
    its `first` sizes in full."""

    def of_leaf(entries: jax.Array, largest: jax.Array, is_small: bool) -> jax.Array:
        if not is_small:
            return jnp.full_like(entries, select(largest > 0, largest, jnp.inf))
        is_noise = entries <= 4 * eps * largest
        return jnp.where(
            is_noise & solved, jnp.inf, jnp.fmax(entries, _rounding(norm, eps, largest))
        )

    reached = _by_leaf(norm, norm.state(peak), of_leaf)
    smaller = jnp.where(
        reached < _TOO_LOOSE * sizes, jnp.maximum(reached, _MOST_SHRINKING * sizes), sizes
    )
    grown = jnp.minimum(jnp.where(reached < jnp.inf, reached, 0), 1)
    larger = jnp.where(_MOST_SHRINKING * grown > sizes, grown, sizes)
    return select(solved, smaller, jnp.where(_TOO_LOOSE * first > larger, first, larger))
