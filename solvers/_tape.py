"""What the forward pass keeps for the backward pass, in storage of a fixed size.

It keeps its most recent steps whole, and anchors spread over all of the solve. When the backward
pass has used up the steps, it gets the ones before by solving forward again from an anchor.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adjoint._lanes import blank_rows, loop, read, select, write, write_if

from ._clock import Rate
from ._problem import Problem
from ._status import Status
from ._stepping import Attempt, Point, Tally, attempt, first_point, may_step, settle


class Step(NamedTuple):
    start: jax.Array
    end: jax.Array
    curve: Any


class Steps(NamedTuple):
    """A ring of the most recent steps. Each trial is written over its one spare row, and kept
    by counting it."""

    rows: Step
    total: jax.Array

    @classmethod
    def blank(cls, capacity: int, s: jax.Array, curve_like: Any) -> "Steps":
        return cls(blank_rows(capacity + 1, Step(s, s, curve_like)), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return len(self.rows.start) - 1

    @property
    def oldest(self) -> jax.Array:
        return jnp.maximum(self.total - self.capacity, 0)

    def _row(self, index: jax.Array) -> jax.Array:
        return jax.lax.rem(index, jnp.int32(self.capacity + 1))

    def at(self, index: jax.Array) -> Step:
        """The step with this count, or the oldest one that is still held."""
        return read(self.rows, self._row(jnp.maximum(index, self.oldest)))

    def start_of(self, index: jax.Array) -> jax.Array:
        return read(self.rows.start, self._row(jnp.maximum(index, self.oldest)))

    def add(self, start: jax.Array, tried: Attempt, accepted: jax.Array) -> "Steps":
        step = Step(start, tried.end, tried.trial.curve)
        return Steps(write(self.rows, self._row(self.total), step), self.total + accepted)


class Anchor(NamedTuple):
    """Enough to take the same steps again."""

    s: jax.Array
    y: jax.Array
    h: jax.Array


class Anchors(NamedTuple):
    """The start of every `stride`th step. The stride doubles whenever the rows are full.

    Step `n` goes to row `n` modulo an odd count. Multiples of a power of two then never collide,
    so thinning moves nothing. One more row takes the writes that are not wanted.
    """

    rows: Anchor
    stride: jax.Array

    @classmethod
    def blank(cls, capacity: int, s: jax.Array, y: jax.Array) -> "Anchors":
        rows = blank_rows((capacity - 1 | 1) + 1, Anchor(s, y, s))
        return cls(rows._replace(s=jnp.full_like(rows.s, jnp.inf)), jnp.int32(1))

    def add(self, point: Point, accepted: jax.Array) -> "Anchors":
        count, n = jnp.int32(len(self.rows.s) - 1), point.tally.steps
        stride = jnp.where(n >= count * self.stride, 2 * self.stride, self.stride)
        index = jnp.where(accepted & (n & (stride - 1) == 0), jax.lax.rem(n, count), count)
        return Anchors(write(self.rows, index, Anchor(point.s, point.y, point.h)), stride)


class Tape(NamedTuple):
    steps: Steps
    anchors: Anchors


def replay(
    problem: Problem,
    rate: Rate,
    tape: Tape,
    floor: Anchor,
    target: jax.Array,
    span: jax.Array,
    needed: jax.Array,
) -> tuple[Tape, Tally]:
    """Refill the steps up to `target`, within the smooth piece that begins at `floor`.

    The rows of anchors past `target` are free. One gets the middle of this stretch, so that a
    stretch of many rings is solved about log2(rings) times over, not once for each ring.
    """
    rows = tape.anchors.rows
    times = rows.s[:-1]
    nearest = read(rows, jnp.argmax(jnp.where(times < target, times, -jnp.inf)))
    anchor = select((nearest.s > floor.s) & (nearest.s < target), nearest, floor)
    halfway = anchor.s + (target - anchor.s) / 2

    def unfinished(carry: tuple[Point, Steps, Anchor]) -> jax.Array:
        return needed & (carry[0].s < target) & may_step(problem.forward, carry[0].tally)

    def advance(carry: tuple[Point, Steps, Anchor], active: jax.Array) -> Any:
        point, steps, middle = carry
        tried = attempt(problem, rate, point, target, span)
        after, accepted = settle(problem, point, tried, active)
        here = Anchor(point.s, point.y, point.h)
        middle = select(accepted & (point.s <= halfway), here, middle)
        return after, steps.add(point.s, tried, accepted), middle

    point = first_point(problem, rate, anchor.s, anchor.y, anchor.h, Tally.fresh())
    steps = tape.steps._replace(total=jnp.where(needed, 0, tape.steps.total))
    point, steps, middle = loop(unfinished, advance, (point, steps, anchor))
    free = jnp.argmax(times)
    rows = write_if(needed & (read(times, free) >= target), rows, free, middle)
    tally = point.tally.failing((needed & (point.s < target), Status.MAX_STEPS))
    return Tape(steps, tape.anchors._replace(rows=rows)), tally
