"""Fixed steps that end at jumps, events and switches.

The forward pass's own functions decide what each round does. The round is then done again as a
plain function of the inputs, in which each time follows whatever set it: a step's start, a jump's
time, or the zero of a function. So the steps after a crossing move with it, as they really do.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import batched_together, loop, most_of_any_sample, read, select
from adjoint._trees import PyTree

from .._crossings.modes import predicted_due
from .._crossings.step import take_step
from .._crossings.surfaces import Position, Taken
from .._flow.samples import either, following, frozen, where
from .._forward.breakpoints import cross_breakpoint, due_breakpoint
from .._forward.integrate import Values, can_step, starting_point
from .._methods.stepping import Point
from .._problem.clock import Window, as_given, cells_of
from .._problem.problem import Instant, Problem, Save
from .._problem.status import Report
from .._switches.boundary import next_flip
from .grid import SAVES_IN_A_ROUND, observed, only_if, step_size
from .march import Course, Health, Place, Rows
from .schemes import RungeKutta, Span

Path = Callable[[jax.Array], jax.Array]
"""The state as a function of the time."""


class _Rest(NamedTuple):
    point: Point
    """Less its time and its state, which are the place's."""
    position: Position
    filled: jax.Array
    cells: PyTree
    """Switches that cross at one instant take a round each. These are the cells so far."""


def _point(place: Place) -> Point:
    return place.rest.point._replace(s=frozen(place.s), y=frozen(place.y))


def _place(y: jax.Array, s: jax.Array, point: Point, *rest: PyTree) -> Place:
    bare = point._replace(s=None, y=None)  # type: ignore[arg-type]
    return Place(following(point.y, y), following(point.s, s), _Rest(bare, *rest))


def _zero_of(g: Callable[[jax.Array], jax.Array], s: jax.Array) -> jax.Array:
    """`s`, moving so as to keep `g` as it is. Each of Newton's steps makes one more derivative
    exact. If `g` stands still, `s` keeps the derivative that it has."""
    level, speed = frozen(jax.jvp(g, (frozen(s),), (jnp.ones_like(s),)))
    moves = jnp.isfinite(level) & jnp.isfinite(speed) & (speed != 0)
    for _ in range(3):
        s = following(
            s, s + select(moves, (level - g(s)) / select(moves, speed, 1), 0).astype(s.dtype)
        )
    return s


def _window(problem: Problem, rest: _Rest) -> Window:
    mode = rest.point.mode
    return problem.clock.window(rest.position.piece).within(
        mode and mode._replace(cells=rest.cells)
    )


def _standing(problem: Problem, place: Place) -> Path:
    """Near the place, for times that differ from its own only in their derivatives."""
    rate, (y, start, _) = _window(problem, place.rest).rate(problem.system.field), place
    slope = rate(start, y)

    def path(s: jax.Array) -> jax.Array:
        h = (s - start).astype(y.dtype)
        return y + h * rate((start + s) / 2, y + h / 2 * slope)

    return path


def _own_time(problem: Problem, t: jax.Array) -> jax.Array:
    return problem.clock.whole.sign * t - problem.clock.whole.origin


def _jump_time(problem: Problem, position: Position) -> jax.Array:
    return read(problem.system.jump_times, read(problem.clock.order, position.piece))


def _condition(problem: Problem, position: Position, path: Path) -> Callable:
    conditions, which = problem.system.conditions, jnp.argmax(position.signs.pending)
    assert conditions is not None
    return lambda s: conditions.one(problem.clock.unbounded(s), path(s), which)


def _margin(
    problem: Problem, cells: PyTree, side: jax.Array, entry: jax.Array, path: Path
) -> Callable:
    field = problem.system.field.primal
    return lambda s: field.margins(problem.clock.unbounded(s), path(s), cells, None)[side, entry]


def _first_flip(problem: Problem, cells: PyTree, after: jax.Array, path: Path) -> Callable:
    entry = jnp.argmax(cells != after)
    return _margin(problem, cells, (after[entry] > cells[entry]).astype(int), entry, path)


def _first_of(*cases: tuple[PyTree, Callable[[], PyTree]]) -> PyTree:
    """The result of the first case whose flag is true. The last flag is not read."""
    if len(cases) == 1:
        return cases[0][1]()
    return either(*cases[0], lambda: _first_of(*cases[1:]))


def _end_of_step(problem: Problem, place: Place, end: jax.Array) -> jax.Array:
    rest, clock = place.rest, problem.clock
    leader = select(
        end >= clock.end, _own_time(problem, problem.start.ts[-1]), place.s + step_size(problem)
    )
    if problem.has_jumps:
        at_jump = end >= clock.next_jump(rest.position.piece)
        leader = select(at_jump, _own_time(problem, _jump_time(problem, rest.position)), leader)
    leader = following(end, leader)
    if rest.cells is None or not problem.switches.traits.predicted.any():
        return leader

    def predicted() -> jax.Array:
        y = frozen(place.y)
        due = predicted_due(frozen(problem), end, y, rest.cells, 1)
        side, entry = jnp.unravel_index(jnp.argmax(due.ravel()), due.shape)
        return _zero_of(_margin(problem, rest.cells, side, entry, lambda _: y), leader)

    return _first_of((end >= rest.point.mode.until, predicted), (True, lambda: leader))


def _cut(problem: Problem, rest: _Rest, taken: Taken, end: jax.Array, path: Path) -> jax.Array:
    """The time up to which the step is kept."""
    s, cases = following(taken.point.s, end), []
    if problem.has_events:
        condition = _condition(problem, taken.position, path)
        cases.append((taken.position.signs.pending.any(), lambda: _zero_of(condition, s)))
    if rest.cells is not None and not problem.switches.traits.predicted.all():
        after = taken.point.mode.cells  # type: ignore[union-attr]
        flipped, margin = rest.cells != after, _first_flip(problem, rest.cells, after, path)
        is_searched = ~jnp.asarray(problem.switches.traits.predicted)[jnp.argmax(flipped)]
        cases.append((flipped.any() & is_searched, lambda: _zero_of(margin, s)))
    return _first_of(*cases, (True, lambda: s))


def _flip(problem: Problem, place: Place) -> Place:
    rest, path = place.rest, _standing(problem, place)
    s = _zero_of(_first_flip(problem, rest.cells, rest.point.mode.cells, path), place.s)
    point, clock = _point(place), problem.clock
    t = clock.unbounded(point.s + clock.rounding(point.s) / 2)
    field = frozen(problem.system.field.primal)
    _, cells = next_flip(field, t, point.y, rest.cells, rest.point.mode.cells)
    return _place(path(s), s, point, rest.position, rest.filled, cells)


def _update(problem: Problem, place: Place, crossed: PyTree) -> Place:
    system, position, path = problem.system, place.rest.position, _standing(problem, place)
    point, after, entry = crossed
    instant = Instant(entry.which, *[None] * 5)  # type: ignore[arg-type]

    def updated(update: PyTree, s: jax.Array) -> PyTree:
        return update(problem.clock.unbounded(s), path(s), instant), s

    def event() -> PyTree:
        return updated(system.react, _zero_of(_condition(problem, position, path), place.s))

    def jump() -> PyTree:
        s = _own_time(problem, _jump_time(problem, position))
        return updated(system.jump, following(frozen(place.s), s))

    cases = [(entry.is_event, event)] * problem.has_events + [(True, jump)] * problem.has_jumps
    return _place(*_first_of(*cases), point, after, place.rest.filled, cells_of(point.mode))


class _Due(NamedTuple):
    """What the next round may do. It does the first that is true."""

    flip: jax.Array
    breakpoint: jax.Array
    step: jax.Array

    @classmethod
    def at(cls, problem: Problem, place: Place) -> "_Due":
        point, position, cells = _point(place), place.rest.position, place.rest.cells
        ok = point.progress.status == 0
        flip = jnp.bool_(False) if point.mode is None else ok & jnp.any(cells != point.mode.cells)
        breakpoint = ok & due_breakpoint(problem.clock, point, position)
        return cls(flip, breakpoint, can_step(problem, point, position))


class Crossings(Course):
    """Its tables are the saves, and the times of the events if there are any."""

    def count(self, problem: Problem, y0: jax.Array) -> jax.Array:
        def one(problem: Problem, y0: jax.Array) -> jax.Array:
            def going(carry: PyTree) -> jax.Array:
                return jnp.stack(_Due.at(problem, carry[0])).any()

            start = batched_together((self.begin(problem, y0), jnp.int32(0)))
            return loop(going, lambda c, on: (self.advance(problem, c[0])[0], c[1] + on), start)[1]

        return most_of_any_sample(jnp.max(problem.per_sample(one, y0)))

    def begin(self, problem: Problem, y0: jax.Array) -> Place:
        point, position = starting_point(frozen(problem), frozen(y0), weighs=True)
        s = _own_time(problem, problem.start.ts[0])
        return _place(y0, s, point, position, jnp.int32(0), cells_of(point.mode))

    def lengths(self, problem: Problem) -> list[int]:
        events = [problem.settings.max_events] * problem.has_events
        return [problem.start.ts.shape[-1], *events]

    def advance(self, problem: Problem, place: Place) -> tuple[Place, list[Rows]]:
        fixed, point, rest, clock = frozen(problem), _point(place), place.rest, problem.clock
        due = _Due.at(fixed, place)
        steps, window = due.step & ~due.flip, clock.window(rest.position.piece)
        limit = jnp.minimum(clock.end, clock.next_jump(rest.position.piece))
        taken = take_step(fixed, window, point, limit, steps, rest.position)
        size = min(len(clock.saves), SAVES_IN_A_ROUND if problem.system.observe is None else 1)
        index = rest.filled + jnp.arange(size + 1, dtype=jnp.int32)
        is_saved = (
            steps
            & (index < len(clock.saves))
            & (clock.saves.at[index].get(mode="clip") < taken.point.s)
        )

        def step() -> tuple[Place, jax.Array]:
            end = _end_of_step(problem, place, taken.tried.end)
            span = Span(point.progress.steps, place.s, end - place.s)
            _, within = RungeKutta().step(problem, _window(problem, rest), span, place.y)

            def path(s: jax.Array) -> jax.Array:
                return within(s - place.s)

            def save(index: jax.Array) -> jax.Array:
                s = _own_time(problem, read(problem.start.ts, index))
                return observed(problem, index, path(s))

            rows = only_if(
                is_saved[0],
                lambda: jax.vmap(save)(select(is_saved, index, rest.filled)[:-1]),
                place,
            )
            s = _cut(problem, rest, taken, end, path)
            after = _place(path(s), s, taken.point, taken.position, rest.filled, rest.cells)
            return select(is_saved[-1], place, after), rows

        row = jax.eval_shape(lambda: observed(fixed, 0, point.y))
        blank = jnp.zeros((size, *row.shape), row.dtype)
        cases = [(due.flip, lambda: (_flip(problem, place), blank))] * (rest.cells is not None)
        if problem.has_breakpoints:
            crossed = cross_breakpoint(fixed, point, rest.position)[:3]
            cases.append((due.breakpoint, lambda: (_update(problem, place, crossed), blank)))
        after, rows = _first_of(*cases, (steps, step), (True, lambda: (place, blank)))

        count, fired = jnp.sum(is_saved[:-1], dtype=jnp.int32), rest.position.fired
        time = Rows(clock.unbounded(after.s)[None, None], fired, after.rest.position.fired - fired)
        after = after._replace(rest=after.rest._replace(filled=rest.filled + count))
        return after, [Rows(rows, rest.filled, count), *[time] * problem.has_events]

    def values(
        self, problem: Problem, y0: jax.Array, end: Place, tables: list[jax.Array]
    ) -> Values:
        ts, rest, observe = problem.start.ts, end.rest, problem.system.observe
        stopped, index = rest.position.stopped, jnp.arange(len(ts), dtype=jnp.int32)
        path, is_filled = _standing(problem, end), index < rest.filled

        def state(t: jax.Array) -> jax.Array:
            return path(select(stopped, end.s, following(frozen(end.s), _own_time(problem, t))))

        def save(index: jax.Array) -> jax.Array:
            t = read(ts, index)
            y = state(t)
            return y if observe is None else observe(as_given(t), y, Save(index, None, ~stopped))

        rows = jax.vmap(save)(select(is_filled, len(ts) - 1, index))
        ys, times = where(is_filled, tables[0][: len(ts)], rows), None
        if problem.has_events:
            happened = jnp.arange(problem.settings.max_events) < rest.position.fired
            times = select(happened, tables[1][:-1, 0], jnp.nan)
        return Values(ys, times, None, None if observe is None else state(ts[-1]))

    def report(self, problem: Problem, y0: jax.Array, end: Place, health: Health) -> Report:
        progress = end.rest.point.progress
        return progress.report(problem, end.s, problem.forward.method.cost() * progress.attempts)

    def refusal(self, problem: Problem, end: Place) -> jax.Array:
        return end.rest.position.conditioning.verdict(problem)
