"""The solver's own time, `s`, which always increases and is measured from a nearby origin.

The origin is the point of the interval nearest to zero, so `s` is never coarser than `t`, and
a short solve that starts late keeps its full resolution.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adjoint._tracing.loops import read, select, when
from adjoint._trees import PyTree

from .method import Rate


class Unlock(enum.IntEnum):
    """Why the field is being evaluated as it was written, and not with its switches locked."""

    NONE = 0
    UNTIL_CROSSING = 1
    SLIDING = 2
    EXHAUSTED = 3


class Mode(NamedTuple):
    """The cells of the field's switches, from the last crossing until the next predicted one."""

    cells: jax.Array
    since: jax.Array
    until: jax.Array
    unlock: PyTree = None
    """An `Unlock`. With `None`, the switches are always locked."""


def cells_of(mode: Mode | None) -> jax.Array | None:
    return None if mode is None else mode.cells


@jax.custom_jvp
def _kept_within(t: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """The bounds only undo rounding, so time still passes at them."""
    return jnp.minimum(jnp.maximum(t, low), high)


_kept_within.defjvps(lambda dot, *_: dot, None, None)


class Window(NamedTuple):
    """Turns `s` into the `t` that a function sees, which stays within two bounds."""

    origin: jax.Array
    sign: jax.Array
    low: jax.Array
    high: jax.Array
    mode: Mode | None = None

    def time(self, s: jax.Array) -> jax.Array:
        return self.sign * _kept_within(self.origin + s, self.low, self.high)

    @property
    def cells(self) -> jax.Array | None:
        return cells_of(self.mode)

    def within(self, mode: Mode | None) -> "Window":
        if mode is None:
            return self
        since, until = self.origin + mode.since, self.origin + mode.until
        low = jnp.clip(since + _nudge(since), self.low, self.high)
        return self._replace(
            low=low, high=jnp.clip(until - _nudge(until), self.low, self.high), mode=mode
        )

    def rate(self, field: Callable[..., jax.Array]) -> Rate:
        """`field` as a derivative with respect to `s`."""
        unlock = None if self.mode is None else self.mode.unlock

        def rate(s: jax.Array, y: jax.Array) -> jax.Array:
            t = self.time(s)
            slope = field(t, y, self.cells)
            if unlock is not None:
                slope = when(unlock != Unlock.NONE, lambda _: field(t, y), slope)
            return self.sign.astype(y.dtype) * slope

        return rate


def never(like: PyTree) -> float:
    """A time after all others. `jax.debug_infs` would take infinity for a fault."""
    return float(jnp.finfo(like.dtype).max)


def endless(like: PyTree) -> float:
    """Stands for a last time of infinity. Its square is still a number."""
    return 2.0 ** (jnp.finfo(like.dtype).maxexp // 2 - 1)


def as_given(t: jax.Array) -> jax.Array:
    """With infinity back in the place of the number that stands for it."""
    return select(jnp.abs(t) == endless(t), jnp.copysign(jnp.inf, t), t)


def _nudge(times: PyTree) -> PyTree:
    """A few units in the last place, since a field may do arithmetic on t before it compares."""
    info = jnp.finfo(times.dtype)
    return (2 * info.eps * abs(times)).clip(info.tiny / info.eps, info.max)


class Clock(NamedTuple):
    whole: Window
    start: jax.Array
    end: jax.Array
    saves: jax.Array
    jumps: jax.Array | None
    """Sorted, between two that never come. Piece `j` runs from entry `j` to entry `j + 1`."""
    order: jax.Array | None
    """The index in the caller's list of the jump that ends each piece."""
    pieces: tuple[jax.Array, jax.Array] | None
    span: jax.Array
    """The length of the solve. With no last time, that to the last save, or else 1."""

    def unbounded(self, s: jax.Array) -> jax.Array:
        return self.whole.sign * (self.whole.origin + s)

    def rounding(self, s: jax.Array) -> jax.Array:
        """Times that differ by less than this are one instant."""
        return 2 * _nudge(self.whole.origin + s)

    def window(self, piece: jax.Array) -> Window:
        """Times strictly between two jumps, so that `t < jump` is decided the right way."""
        if self.pieces is None:
            return self.whole
        return Window(self.whole.origin, self.whole.sign, *read(self.pieces, piece))

    def next_jump(self, piece: jax.Array) -> jax.Array | float:
        return jnp.inf if self.jumps is None else read(self.jumps, piece + 1)

    def piece_at(self, s: jax.Array, after_jumps: ArrayLike = True) -> jax.Array:
        if self.jumps is None:
            return jnp.int32(0)
        before, upto = (jnp.searchsorted(self.jumps[1:], s, side) for side in ("left", "right"))
        return jnp.where(after_jumps, upto, before).astype(jnp.int32)

    def time_after_jumps(self, s: jax.Array) -> jax.Array:
        return self.window(self.piece_at(s)).time(s)


def make_clock(ts: jax.Array | np.ndarray, jump_times: jax.Array | np.ndarray | None) -> Clock:
    """Each may lead with a batch axis. Times that are known, as NumPy arrays, give constants,
    which leave nothing to compile."""
    xp = np if isinstance(ts, np.ndarray) and not isinstance(jump_times, jax.Array) else jnp
    sign = xp.where(ts[..., -1] < ts[..., 0], -1, 1).astype(ts.dtype)
    first, last = sign * ts[..., 0], sign * ts[..., -1]
    origin = xp.minimum(xp.maximum(first, 0), last)
    saves = sign[..., None] * ts - origin[..., None]
    fixed = Window(origin, sign, first, last), saves[..., 0], saves[..., -1], saves
    known = saves[..., max(saves.shape[-1] - 2, 0)] - saves[..., 0]
    span = xp.where(last == endless(ts), known + (known == 0), saves[..., -1] - saves[..., 0])
    if jump_times is None:
        return jax.tree.map(jnp.asarray, Clock(*fixed, None, None, None, span))

    first, last, origin = first[..., None], last[..., None], origin[..., None]
    times = sign[..., None] * jump_times[(None,) * (ts.ndim - jump_times.ndim)]
    order = xp.argsort(times, stable=True).astype(np.int32)
    times = xp.take_along_axis(times, order, -1)
    nudge, far = _nudge(times), xp.full_like(first, never(first))
    low = xp.clip(xp.concatenate([first, times + nudge], -1), first, last)
    high = xp.clip(xp.concatenate([times - nudge, last], -1), first, last)
    jumps = xp.concatenate([-far, xp.clip(times - origin, -far, far), far], -1)
    return jax.tree.map(jnp.asarray, Clock(*fixed, jumps, order, (low, high), span))
