"""What the forward pass keeps for the backward pass, in storage of a fixed size.

It keeps its most recent steps whole, and anchors spread over all of the solve. When the backward
pass has used up the steps, it gets the ones before by solving forward again from an anchor.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import (
    any_sample,
    batched_together,
    blank_rows,
    loop,
    read,
    repeat,
    select,
    write,
)
from adjoint._trees import PyTree

from .._crossings.step import take_step
from .._crossings.surfaces import Taken
from .._methods.stepping import Point, Progress, first_point, may_step
from .._problem.clock import Mode, Window, never
from .._problem.problem import Problem
from .._problem.status import Status


class Step(NamedTuple):
    start: jax.Array
    end: jax.Array
    curve: PyTree
    mode: Mode | None = None


class StepBuffer(NamedTuple):
    """A ring of the most recent steps. Each trial is written over its one spare row, and kept
    by counting it."""

    rows: Step
    total: jax.Array

    @classmethod
    def blank(cls, capacity: int, point: Point, curve_like: PyTree) -> "StepBuffer":
        step = Step(point.s, point.s, curve_like, _locked(point.mode))
        return cls(blank_rows(capacity + 1, step), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return len(self.rows.start) - 1

    @property
    def oldest(self) -> jax.Array:
        return barrier(jnp.maximum(self.total - self.capacity, 0))

    def _row(self, index: jax.Array) -> jax.Array:
        return barrier(jax.lax.rem(barrier(index), np.int32(self.capacity + 1)))

    def held(self, index: jax.Array) -> jax.Array:
        """This count of a step, or that of the oldest one that is still held."""
        return jnp.maximum(index, self.oldest)

    def at(self, index: jax.Array) -> Step:
        return read(self.rows, self._row(index))

    def start_of(self, index: jax.Array) -> jax.Array:
        return barrier(read(self.rows.start, self._row(index)))

    def add(self, taken: Taken) -> "StepBuffer":
        start, tried, accepted, *_ = taken
        step = Step(start.s, tried.end, tried.trial.curve, _locked(start.mode))
        return StepBuffer(write(self.rows, self._row(self.total), step), self.total + accepted)


def _locked(mode: Mode | None) -> Mode | None:
    """The backward pass locks every switch, whatever the forward pass did."""
    return mode and mode._replace(unlock=None)


class Anchor(NamedTuple):
    """Enough to take the same steps again."""

    s: jax.Array
    y: jax.Array
    h: jax.Array
    mode: Mode | None

    @classmethod
    def at(cls, point: Point) -> "Anchor":
        return cls(point.s, point.y, point.h, point.mode)


class Anchors(NamedTuple):
    """The start of steps a stride apart. The stride doubles whenever the rows are full.

    Step `n` goes to row `n` modulo an odd count. Multiples of a power of two then never collide,
    so thinning moves nothing. The last row takes the other steps' starts.
    """

    rows: Anchor

    @classmethod
    def blank(cls, capacity: int, point: Point) -> "Anchors":
        rows = blank_rows(capacity + 1, Anchor.at(point))
        return cls(rows._replace(s=jnp.full_like(rows.s, never(rows.s))))

    def add(self, point: Point) -> "Anchors":
        last, n = len(self.rows.s) - 1, point.progress.steps
        count = np.int32(last - 1 | 1)
        # The stride is the least power of two above n // count.
        below_stride = jax.lax.shift_right_logical(np.int32(-1), jax.lax.clz(jax.lax.div(n, count)))
        index = barrier(select(n & below_stride == 0, jax.lax.rem(n, count), np.int32(last)))
        return Anchors(write(self.rows, index, Anchor.at(point)))

    def search(self, floor: Anchor, target: jax.Array) -> tuple[Anchor, jax.Array]:
        """The latest anchor before `target`, or `floor` if that is later; and a row to reuse."""
        last: Any = np.int32(len(self.rows.s) - 1)

        def look(j: jax.Array, found: PyTree) -> PyTree:
            (latest, nearest), free = found
            s = barrier(read(self.rows.s, j))
            early = barrier(s < target)
            better = barrier(early & (s > latest))
            return select(better, (s, j), (latest, nearest)), select(early, free, j)

        # A loop, not an argmax, so that it costs nothing when there is nothing to replay.
        count = barrier(
            select(any_sample(barrier(floor.s < target)), *barrier((last + 1, np.int32(0))))
        )
        (s, nearest), free = repeat(0, count, look, ((floor.s, last), last), target)
        return barrier(select(barrier(floor.s < s), barrier(read(self.rows, nearest)), floor)), free


class Tape(NamedTuple):
    steps: StepBuffer
    anchors: Anchors | None


def replay(
    problem: Problem, window: Window, tape: Tape, floor: Anchor, target: jax.Array, status: PyTree
) -> tuple[Tape, Progress]:
    """Refill the steps up to `target`, within the smooth piece that begins at `floor`. Nothing is
    done if `target` is the floor itself, or if `status` is a failure.

    The rows of anchors past `target` are free. One gets the middle of this stretch, so that a
    stretch of many rings is solved about log2(rings) times over, not once for each ring.
    """
    assert tape.anchors is not None
    anchor, free = tape.anchors.search(floor, target)

    def unfinished(carry: tuple[Point, StepBuffer, Anchor]) -> jax.Array:
        return may_step(problem.forward, carry[0].progress) & (carry[0].s < target)

    def advance(carry: tuple[Point, StepBuffer, Anchor], active: jax.Array) -> PyTree:
        point, steps, middle = carry
        taken = take_step(problem, window, point, target, active)
        first_half = barrier(point.s - anchor.s <= target - point.s)
        middle = select(first_half, Anchor.at(point), middle)
        return taken.point, steps.add(taken), middle

    rate = window.within(anchor.mode).rate(problem.system.field)
    point = first_point(
        problem, rate, anchor.s, anchor.y, anchor.h, Progress.fresh(problem, status), anchor.mode
    )
    steps = tape.steps._replace(
        total=select(barrier(floor.s < target), barrier(np.int32(0)), tape.steps.total)
    )
    point, steps, middle = loop(unfinished, advance, batched_together((point, steps, anchor)))
    rows = write(tape.anchors.rows, free, middle)
    progress = point.progress.failing((point.s < target, Status.MAX_STEPS))
    return Tape(steps, Anchors(rows)), progress
