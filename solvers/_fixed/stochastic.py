"""The schemes for an SDE. P. E. Kloeden and E. Platen, Numerical Solution of Stochastic
Differential Equations (1992), chapters 10 and 11."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import repeat, select
from adjoint._trees import PyTree

from .._flow.samples import either
from .._problem.clock import Window
from .._problem.noise import Noise
from .._problem.problem import Problem
from .._problem.status import Status
from .grid import step_size
from .schemes import Scheme, Span, Within

_HALVINGS = 10
"""Two times in one step have their true joint law, unless they share one of this many halvings."""


def _within_step(noise: Noise, number: jax.Array, share: jax.Array, whole: jax.Array) -> jax.Array:
    """The Brownian motion at a `share` of a step of length 1, given its `whole` increment. Each
    midpoint is drawn from the bridge between its neighbours, as in Lévy's construction."""

    def halve(_: jax.Array, carry: PyTree) -> PyTree:
        node, share, width, low, high = carry
        middle = (low + high) / 2 + jnp.sqrt(width) / 2 * noise.draw(number, node)
        is_late = share >= 0.5
        ends = select(is_late, (middle, high), (low, middle))
        return 2 * node + is_late, 2 * share - is_late, width / 2, *ends

    start = jnp.int32(1), jnp.clip(share, 0, 1), jnp.ones_like(share), 0 * whole, whole
    node, share, width, low, high = repeat(0, _HALVINGS, halve, start, start)
    spread = jnp.sqrt(width * share * (1 - share))
    return low + share * (high - low) + spread * noise.draw(number, node)


@dataclasses.dataclass(frozen=True)
class Stochastic(Scheme):
    """A time within a step is reached by a shorter step from the same start, on the same path."""

    method: str
    is_ito: bool
    interpolates = False

    def cost(self, problem: Problem) -> int:
        return 1 + (self.method == "heun")

    def cause(self, has_grown: jax.Array) -> list[tuple[jax.Array | bool, Status]]:
        return [(has_grown, Status.BLOW_UP), (True, Status.PATH_NOT_FINITE)]

    def step(
        self, problem: Problem, window: Window, span: Span, y: jax.Array
    ) -> tuple[jax.Array, Within]:
        noise, full = problem.system.noise, jnp.asarray(step_size(problem), y.dtype)
        assert noise is not None
        whole = noise.draw(span.number, jnp.int32(0))

        def part(h: jax.Array) -> jax.Array:
            return _within_step(noise, span.number, h.astype(y.dtype) / full, whole)

        def over(h: jax.Array, increment: jax.Array) -> jax.Array:
            return self._advance(problem, window, span.s, h, y, jnp.sqrt(full) * increment)

        # A sample that has finished takes steps of no length.
        increment, h = whole * (span.h > 0), select(span.h > 0, full.astype(span.h.dtype), 0)
        if span.is_whole is not True:
            increment = either(jnp.asarray(span.is_whole), lambda: increment, lambda: part(span.h))
            h = select(span.is_whole, h, span.h)
        return over(h, increment), lambda elapsed: over(elapsed, part(elapsed))

    def _advance(
        self, problem: Problem, window: Window, s: jax.Array, h: jax.Array, *rest: jax.Array
    ) -> jax.Array:
        (y, dw), noise = rest, problem.system.noise
        assert noise is not None
        dt, rate = h.astype(y.dtype), window.rate(problem.system.field)

        def spread(s: jax.Array, y: jax.Array, outer: jax.Array, inner: jax.Array) -> jax.Array:
            """How the noise `outer` changes as the noise `inner` moves the state. A derivative
            would jump at a kink, and the gradient of a mean would miss that jump."""
            kick = functools.partial(noise.kick, window.time(s))
            moved = kick(y, inner)
            return (kick(y + moved, outer) - kick(y - moved, outer)) / 2

        def change(s: jax.Array, y: jax.Array) -> jax.Array:
            found = dt * rate(s, y) + noise.kick(window.time(s), y, dw)
            # Euler's steps converge to Itô's solution, and Heun's to Stratonovich's.
            if self.method == ("heun" if self.is_ito else "euler"):
                each = jax.vmap(lambda unit: spread(s, y, unit, unit))
                typical = jnp.sqrt(dt) * jnp.eye(len(dw), dtype=y.dtype)
                found += (0.5 - self.is_ito) * each(typical).sum(0)
            return found

        first = change(s, y)
        if self.method == "heun":
            return y + (first + change(s + h, y + first)) / 2
        if self.method == "euler":
            return y + first
        # Both forms converge to the right solution even if one entry's noise reads the others.
        if not self.is_ito:
            return y + first + spread(s, y, dw, dw) / 2
        # This term has the mean zero, so a derivative will do.
        kick = functools.partial(noise.kick, window.time(s))
        bend = jax.jvp(lambda y: kick(y, 0 * dw + 1), (y,), (kick(y, dw**2 - dt),))[1]
        return y + first + bend / 2
