"""The choice of step size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import select

from .._problem.method import Control
from .._problem.norm import ratio


def shortest_step(s: jax.Array) -> jax.Array:
    info = jnp.finfo(s.dtype)
    return jnp.maximum(info.eps * jnp.abs(s), info.tiny / info.eps)


def is_cornered(h: jax.Array, s: jax.Array, jumps: jax.Array | bool) -> jax.Array:
    """Whether no shorter step would help. In the very shortest, rounding could hide a jump."""
    return h <= select(jnp.asarray(jumps), 32, 1) * shortest_step(s)


def bounded_step(control: Control, h: jax.Array, s: jax.Array) -> jax.Array:
    if control.fixed_step is not None:
        h = jnp.asarray(control.fixed_step, s.dtype)
    if control.max_step is not None:
        h = jnp.minimum(h, control.max_step)
    return jnp.maximum(h, shortest_step(s))


def next_step(control: Control, wanted: jax.Array, taken: jax.Array, error: jax.Array) -> jax.Array:
    """The step to try after one of size `taken`, which a boundary may have cut from `wanted`."""
    if control.fixed_step is not None:
        return wanted
    factor = control.safety * jnp.exp(jnp.log(error) * (-1 / control.method.order()))
    # A rejected step must shrink by more than rounding, whatever the safety factor.
    ceiling = select(error <= 1, control.growth, 0.95)
    factor = select(factor > control.shrink, jnp.minimum(factor, ceiling), control.shrink)
    h = taken * factor.astype(taken.dtype)
    return select(factor >= 1, jnp.maximum(h, wanted), h)


class Decay(NamedTuple):
    """Each save excites the fast decays of a stiff costate. They need as short a first step as
    last time, and then allow steps that grow faster than one step's error shows."""

    first: jax.Array
    """The first step to try after the next save. Zero until one is taken after the last."""
    pace: jax.Array
    """The step that would have just met the tolerance, last time."""

    @classmethod
    def begin(cls, h: jax.Array) -> "Decay":
        return cls(jnp.zeros_like(h), jnp.zeros_like(h))

    def followed(
        self, control: Control, h: jax.Array, error: jax.Array, wanted: jax.Array, saves: jax.Array
    ) -> tuple[jax.Array, "Decay"]:
        """The next step, after `h` was accepted and `wanted` proposed. The trend is that of
        K. Gustafsson's predictive control."""
        room = (jnp.maximum(error, 1e-3) ** (-1 / control.method.order())).astype(h.dtype)
        first = select(self.first == 0, h * jnp.clip(control.safety * room, 1, 1.5), self.first)
        trend = select(self.first == 0, 1, jnp.clip(h * room / self.pace, 1, 3))
        faster = jnp.maximum(wanted, jnp.minimum(trend * wanted, control.growth * h))
        return select(saves, jnp.minimum(wanted, first), faster), Decay(
            select(saves, 0, first), h * room
        )


def step_after_cut(wanted: jax.Array, taken: jax.Array, used: jax.Array) -> jax.Array:
    """The step to try once only `used` of the last was kept. Where crossings come thick and fast,
    each would otherwise add a long step's error of interpolation."""
    return jnp.minimum(wanted, jnp.maximum(4 * used, taken / 4))


def first_step(
    y: jax.Array, slope: jax.Array, allowed: jax.Array, span: jax.Array, order: float
) -> jax.Array:
    """A fraction of the time in which the state changes by its own size. It has no unit of time
    built in, and is short where the state gives no hint."""
    size, speed = ratio(y, allowed), ratio(slope, allowed)
    guess = (0.5 * size ** (1 - 1 / order) / speed).astype(span.dtype)
    usable = (size > 1) & (guess > 0) & (guess < span)
    return select(usable, jnp.minimum(guess, span / 100), span * 1e-4)
