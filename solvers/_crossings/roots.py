"""Sampling functions along a step, and narrowing down where one changes sign."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import loop, select

Along = Callable[[jax.Array], jax.Array]
"""A vector of functions on the solution, as a function of `s`."""

_Bracket = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
_BISECTIONS = 96


class Cubics(NamedTuple):
    """Hermite cubics on [0, 1]: a row for each part of a step, and a column for each function."""

    left: jax.Array
    right: jax.Array
    rise: jax.Array
    fall: jax.Array
    """These two are the slopes at the ends."""

    def at(self, theta: jax.Array) -> jax.Array:
        chord = self.right - self.left
        bend = (1 - theta) * (self.rise - chord) - theta * (self.fall - chord)
        return self.left + theta * (chord + (1 - theta) * bend)

    def turning_points(self, turns: jax.Array) -> jax.Array:
        """Where each is level, if its end slopes have opposite signs and it `turns`. Else 0.5."""
        rise, fall, scale = self.rise, self.fall, jnp.abs(self.rise) + jnp.abs(self.fall)
        a = 3 * (rise + fall - 2 * (self.right - self.left)) / scale
        b = (fall - rise) / scale - a
        root = jnp.sqrt(jnp.maximum(b * b - 4 * a * rise / scale, 0))
        theta = 2 * rise / scale / (jnp.sign(rise) * root - b)
        theta = jnp.where((theta >= 0) & (theta <= 1), theta, rise / (rise - fall))
        return jnp.where(turns, theta, 0.5)


class Samples(NamedTuple):
    """Rows are points along a step, in order. `s` has one column, or one for each function."""

    s: jax.Array
    values: jax.Array
    roughness: jax.Array
    """An error ratio: above 1, the functions vary too fast for these points to follow."""


def sample(
    along: Along, s0: jax.Array, s1: jax.Array, parts: int, probe: Callable[..., jax.Array]
) -> Samples:
    """On an even grid, and once between each two nodes, where `probe(cubics, size)` says."""
    width = (s1 - s0) / parts
    nodes = jnp.append(s0 + width * jnp.arange(parts, dtype=s0.dtype), s1)
    values, slopes = jax.vmap(lambda s: jax.jvp(along, (s,), (width,)))(nodes)
    plain, slopes = (jnp.where(jnp.isfinite(x), x, 0) for x in (values, slopes))
    cubics = Cubics(plain[:-1], plain[1:], slopes[:-1], slopes[1:])
    size = jnp.maximum(jnp.max(jnp.abs(plain), axis=0), jnp.finfo(values.dtype).tiny)[None]
    theta = probe(cubics, size)
    inner = jnp.minimum(nodes[:-1, None] + width * theta.astype(s0.dtype), nodes[1:, None])
    between = jax.vmap(jax.vmap(along))(inner)
    between = between[:, 0] if inner.shape[1] == 1 else jnp.diagonal(between, axis1=1, axis2=2)
    misfit = jnp.abs(between - cubics.at(theta)) / size

    def interleave(outer: jax.Array, inner: jax.Array) -> jax.Array:
        pairs = jnp.stack([outer[:-1], inner], axis=1).reshape(2 * parts, -1)
        return jnp.concatenate([pairs, outer[-1:]])

    s = interleave(jnp.broadcast_to(nodes[:, None], (parts + 1, inner.shape[1])), inner)
    roughness = 1e3 * jnp.max(jnp.where(jnp.isfinite(misfit), misfit, 0))
    return Samples(s, interleave(values, between), roughness)


def bisect(
    crossed: Callable[[jax.Array], jax.Array], low: jax.Array, high: jax.Array, at_high: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The times either side of the first crossing, and the functions crossed at the later."""

    def middle(carry: _Bracket) -> jax.Array:
        return carry[0] + (carry[1] - carry[0]) / 2

    def wide(carry: _Bracket) -> jax.Array:
        return (middle(carry) > carry[0]) & (middle(carry) < carry[1]) & (carry[3] < _BISECTIONS)

    def halve(carry: _Bracket, active: jax.Array) -> _Bracket:
        s = middle(carry)
        flags = crossed(s)
        beyond = jnp.any(flags)
        high, at_high = select(active & beyond, (s, flags), carry[1:3])
        return jnp.where(active & ~beyond, s, carry[0]), high, at_high, carry[3] + 1

    return loop(wide, halve, (low, high, at_high, jnp.int32(0)))[:3]
