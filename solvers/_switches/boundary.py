"""The boundary term of a switch.

If a crossing comes later by a time δ, the state spends that much longer in the old branch:

    y -> y + (f_before - f_after) δ,    δ = -g / (dg/dt),

where g is the margin that reaches zero. That is a function whose value is the identity, since g is
zero there. Its tangent is the saltation of a tangent, and its transpose that of the costate.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import loop, read, select
from adjoint._trees import PyTree

from .._algebra.constraints import velocity
from .field import Field
from .locked import Locking

Total = TypeVar("Total")


class Flip(NamedTuple):
    """One of the entries that change their cell at one instant.

    Each moves with the speed that it had before any changed. Entries that share one threshold then
    add up to its term, whatever the field is with only some of them changed.
    """

    first: jax.Array
    last: jax.Array
    """These two are the cells before the first flip, and after the last."""
    before: jax.Array
    after: jax.Array
    entry: jax.Array
    t_before: jax.Array
    t_after: jax.Array
    """Times a rounding error to either side."""


def next_flip(
    field: Field, t_after: jax.Array, y: jax.Array, cells: jax.Array, after: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The first entry that has yet to change, and the cells once it has. A switch whose argument
    jumps with another's flip is a part of that flip."""
    entry = jnp.argmax(cells != after).astype(jnp.int32)
    moved = jnp.where(jnp.arange(len(cells)) == entry, after, cells)
    if field.switches.are_nested:
        seen = field.read(t_after, y, Locking(cells)).arguments
        moved = field.read(t_after, y, Locking(moved, seen, after), "nested").cells
    return entry, moved


def over_flips(field: Field, y: jax.Array, whole: Flip, add: Callable, total: Total) -> Total:
    """Fold `add(total, flip, active)` over the flips from `whole.before` to `whole.after`."""

    def flip_next(carry: tuple[jax.Array, Total], active: jax.Array) -> tuple[jax.Array, Total]:
        cells, total = carry
        entry, moved = next_flip(field, whole.t_after, y, cells, whole.after)
        return moved, add(total, whole._replace(before=cells, after=moved, entry=entry), active)

    return loop(lambda carry: jnp.any(carry[0] != whole.after), flip_next, (whole.before, total))[1]


def _within(field: Field, t: jax.Array, y: jax.Array, cells: jax.Array) -> jax.Array:
    """With the algebraic entries that it has in those cells, or NaN if it has none."""
    if field.constraints is None:
        return y
    y, verdict = field.consistent(t, y, cells)
    return y * select(jnp.stack(verdict).any(), jnp.nan, jnp.ones((), y.dtype))


@functools.singledispatch
def boundary_term(
    field: object, t: jax.Array, y: jax.Array, flip: Flip, order: int, offsets: PyTree = None
) -> jax.Array:
    """Zero, with the first `order` derivatives of the change that the flip makes in the state."""
    assert isinstance(field, Field)
    if order == 0:
        return jnp.zeros_like(y)
    if order > 2:
        raise NotImplementedError(
            "The field has switches, across which only first and second derivatives are known. "
            "If the solution meets none, pass Options(switches=False)."
        )
    first, before, after = flip.first, flip.before, flip.after

    def crossed(margins: jax.Array) -> jax.Array:
        return jnp.where(flip.last > first, margins[1], margins[0])

    fixed, at, start = jax.lax.stop_gradient((field, t, y))
    gaps, speeds = jax.jvp(
        lambda t, y: crossed(fixed.read(t, y, Locking(first)).margins),
        (at, start),
        (jnp.ones_like(t), velocity(fixed, flip.t_before, start, first)),
    )
    # A switch whose own margin stands still was moved by another, and keeps that one's time.
    moving = (flip.last != first) & jnp.isfinite(speeds) & (speeds != 0)
    if field.constraints is not None:
        # So does one that an algebraic entry has jumped across.
        waits, moment = jnp.abs(gaps / speeds), 64 * jnp.abs(flip.t_after - flip.t_before)
        moving &= waits <= 1e3 * jnp.min(jnp.where(moving, waits, jnp.inf)) + moment
    entry = select(read(moving, flip.entry), flip.entry, jnp.argmax(moving).astype(jnp.int32))
    speed = read(speeds, entry)

    def margin(t: jax.Array, y: jax.Array) -> jax.Array:
        return read(crossed(field.margins(t, y, first, offsets)), entry)

    # A gradient is refused before this, if the field jumps where the margin does not move.
    slowness = select(jnp.isfinite(speed) & (speed != 0), 1 / speed, 0)
    gap = margin(t, y)
    level = jax.lax.stop_gradient(gap)
    delay = select(slowness == 0, 0, (level - gap) * slowness)
    if order == 1:
        sides = (flip.t_before, before), (flip.t_after, after)
        old, new = (fixed(at, _within(fixed, at, start, cells), cells) for at, cells in sides)
        return (old - new) * delay.astype(y.dtype)

    def flow(cells: jax.Array, t: jax.Array, y: jax.Array, h: jax.Array) -> jax.Array:
        """The change over a step of the midpoint rule, which is right to second order."""
        half, y = (h / 2).astype(y.dtype), _within(field, t, y, cells)
        return 2 * half * velocity(field, t + h / 2, y + half * velocity(field, t, y, cells), cells)

    shifted = y + flow(first, flip.t_before, y, delay)
    delay += select(slowness == 0, 0, (level - margin(t + delay, shifted)) * slowness)
    met = y + flow(first, flip.t_before, y, delay)
    return flow(after, flip.t_after + delay, met, -delay) - flow(
        before, flip.t_before + delay, met, -delay
    )
