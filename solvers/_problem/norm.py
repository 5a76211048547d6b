"""Error norms. A ratio is an error over its tolerance, so a step passes if that is at most 1."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adjoint._tracing.loops import select
from adjoint._trees import PyTree

from .._lax.reductions import greatest, largest, rms
from .method import Control, Trial

Leaves = Sequence[tuple[int, int]]
"""The bounds of each leaf in a vector. Each has an error norm of its own."""
Ends = Sequence[jax.Array]
"""A vector before a step, and after it."""

SMALL_LEAF = 16
"""A leaf of up to this many entries may hold unrelated quantities, each with a scale of its own."""

CHAOTIC_ERROR = 3e-4
"""In the Lorenz system, the gradient loses its last digit once one step's tolerance has grown to
this share of the state. The errors of hundreds of steps add up, and a gradient feels them more."""


class Norm(NamedTuple):
    """Measures errors in the vector that is solved for: a state, and then any tangents of it.

    The state has the user's tolerances. A tangent obeys a linear equation, as a costate does, and
    has the costate's tolerances, which are relative to its own size.
    """

    of_state: Control
    of_tangents: Control
    leaves: Leaves
    state_size: int

    @property
    def has_tangents(self) -> bool:
        return self.leaves[-1][1] > self.state_size

    def state(self, y: jax.Array) -> jax.Array:
        return y[: self.state_size]

    def allowed(self, size: jax.Array) -> jax.Array:
        """The tolerance of each entry of a vector of this size."""
        allowed = self.of_state.atol + self.of_state.rtol * self.state(size)
        if not self.has_tangents:
            return allowed
        return jnp.append(allowed, linear_tolerance(self.of_tangents, size[self.state_size :], 1))

    def ratio(self, error: jax.Array, size: jax.Array) -> jax.Array:
        return ratio(error, self.allowed(size), self.leaves)

    def of_step(
        self, y: jax.Array, trial: Trial, peak: jax.Array | None, h: jax.Array, span: jax.Array
    ) -> jax.Array:
        """The ratio of a step of size `h` from `y`, in a solve of length `span`. `peak` is the
        largest size that each entry has had."""
        size, n, rules = magnitude(y, trial.y), self.state_size, self.of_tangents
        # 0 * y is NaN where the state overflowed, which would otherwise make any error tolerable.
        error = self.ratio(trial.error + 0 * trial.y, size)
        if peak is None or not self.has_tangents:
            return error
        leaves = [(start - n, stop - n) for start, stop in self.leaves if start >= n]
        peak = jnp.maximum(peak[n:], size[n:])
        desired = scale_free_ratio(rules, trial.error[n:], size[n:], peak, leaves)
        least, ends = least_size(self.of_state, jnp.ones((), size.dtype)), (y[n:], trial.y[n:])
        desired = jnp.maximum(
            desired, faded_entries_ratio(rules, trial.error[n:], ends, peak, leaves)
        )
        faded = faded_ratio(rules, trial.error[n:], ends, peak, least, leaves)
        return jnp.maximum(capped_ratio(self.of_state, error, desired, h, span), faded)


def scaled(error: jax.Array, allowed: jax.Array) -> jax.Array:
    return error / jnp.maximum(allowed, jnp.finfo(allowed.dtype).tiny)


def ratio(error: jax.Array, allowed: jax.Array, leaves: Leaves | None = None) -> jax.Array:
    """The root mean square of error over tolerance, in the worst leaf."""
    each = scaled(error, allowed)
    if leaves is None:
        return rms(each)
    return largest(rms(jax.lax.slice_in_dim(each, start, stop)) for start, stop in leaves)


def magnitude(before: jax.Array, after: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.abs(before), jnp.abs(after))


def linear_tolerance(control: Control, size: jax.Array, least: ArrayLike) -> jax.Array:
    """The error allowed in a costate or tangent. `atol` is relative to its largest entry, or to
    `least` if that is larger."""
    return control.rtol * size + control.atol * jnp.maximum(least, greatest(size))


def least_size(control: Control, unit: jax.Array) -> jax.Array:
    """How far a costate or tangent of the size `unit` is followed as it shrinks. An implicit
    method stops sooner, since its point is to step over fast decays."""
    info = jnp.finfo(unit.dtype)
    least = jnp.minimum(unit, float(info.tiny) / float(info.eps) ** 2)
    return jnp.maximum(least, 1e-30 * unit) if control.method.implicit else least


def _exponential_ratio(
    control: Control, change: jax.Array, size: jax.Array, rtol: jax.Array
) -> jax.Array:
    """That of a step over which an exponential of this size changes by so much."""
    return 1e-3 * scaled(change, size) ** control.method.order() / rtol


def faded_ratio(
    control: Control, error: jax.Array, ends: Ends, peak: jax.Array, least: PyTree, leaves: Leaves
) -> jax.Array:
    """The purely relative ratio of the parts of a costate or tangent that have shrunk far below
    their peak. They may grow again, and their relative error with them.

    It asks no more of a step than an exponential would that changes as much, so it can be met.
    """
    ratios, (before, after) = [], ends
    for start, stop in leaves:
        parts = [x[start:stop] for x in (error, after - before, magnitude(before, after), peak)]
        parts = [jnp.abs(x) if stop - start <= SMALL_LEAF else greatest(jnp.abs(x)) for x in parts]
        own_error, change, size, top = parts
        rtol = control.rtol + control.atol
        exponential = _exponential_ratio(control, change, size, rtol)
        relative = jnp.minimum(scaled(own_error, rtol * size + control.atol * least), exponential)
        ratios.append(greatest(jnp.where(size < 1e-2 * top, relative, 0)))
    return largest(ratios)


def faded_entries_ratio(
    control: Control, error: jax.Array, ends: Ends, peak: jax.Array, leaves: Leaves
) -> jax.Array:
    """`faded_ratio` for single entries of the large leaves. Some of so many are always near zero,
    so it asks less, and only of those that are far down and keep their sign."""
    (before, after), size = ends, magnitude(*ends)
    rtol = jnp.maximum(control.rtol, 1e-5)
    exponential = _exponential_ratio(control, jnp.abs(after - before), size, rtol)
    relative = jnp.minimum(scaled(jnp.abs(error), rtol * size), exponential)
    faded = jnp.where((size < 1e-4 * peak) & ((before > 0) == (after > 0)), relative, 0)
    large = [greatest(faded[start:stop]) for start, stop in leaves if stop - start > SMALL_LEAF]
    return largest([jnp.zeros((), size.dtype), *large])


def scale_free_ratio(
    control: Control, error: jax.Array, size: jax.Array, peak: jax.Array, leaves: Leaves
) -> jax.Array:
    """The ratio of a costate or tangent, with no absolute tolerance: it obeys a linear equation,
    so its small and its decayed parts mean as much as the rest."""
    eps = jnp.finfo(size.dtype).eps
    scale = jnp.maximum(greatest(size), eps * greatest(peak))
    ratios = []
    for start, stop in leaves:
        own = peak[start:stop] if stop - start <= SMALL_LEAF else greatest(peak[start:stop])
        allowed = control.rtol * size[start:stop] + control.atol * jnp.minimum(own, scale)
        ratios.append(ratio(error[start:stop], allowed))
    return largest(ratios)


def capped_ratio(
    control: Control, required: jax.Array, desired: jax.Array, h: jax.Array, span: jax.Array
) -> jax.Array:
    """The `required` ratio, raised toward a `desired` one that may be impossible to meet.

    A purely relative error cannot be met on rounding noise, or as a quantity leaves zero. So the
    desired ratio may shorten the step to a quarter, or to a 1024th of the solve, and no further.
    """
    share = (1024 * h / select(span == 0, 1, span)).astype(required.dtype)
    order = control.method.order()
    cap = jnp.maximum(share**order, 4**order * required)
    return jnp.maximum(required, jnp.minimum(desired, cap))
