"""Fixed steps as a segment of the engine. Each round is taken again from a checkpoint, and JAX
pulls it back, so the gradient is exactly that of the values returned."""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint import Segment, Wanted
from adjoint._engine.schedules import Binomial, Schedule, Step, schedule_for
from adjoint._tracing.loops import repeat
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree, fill_zeros, is_zero

from .._compiled import Pass, xla_form
from .._flow.samples import UNREPORTED, Wanting, frozen, nan_unless, where
from .._flow.segment import as_called, checked, filled_probe
from .._forward.integrate import Values
from .._lax.progress import show_progress
from .._lax.pullback import accumulate, zeros_for
from .._lax.reductions import total
from .._problem.options import BackwardProbe
from .._problem.problem import Problem
from .._problem.status import Report


class Place(NamedTuple):
    """A solve between two rounds."""

    y: jax.Array
    s: PyTree
    """The time, if the solution decides it. Only this and `y` have a derivative."""
    rest: PyTree


class Rows(NamedTuple):
    """What a round writes in a table, from the row `start` on. Those past the first `used` mean
    nothing, and a later round writes over them."""

    values: jax.Array
    start: jax.Array
    used: jax.Array


class Health(NamedTuple):
    """How many rounds gave a finite state, and the size of the last such state."""

    rounds: jax.Array
    size: jax.Array

    def after(self, y: jax.Array) -> "Health":
        size = total(jnp.abs(jax.lax.stop_gradient(y)))
        is_finite = jnp.isfinite(size)
        return Health(self.rounds + is_finite, jnp.where(is_finite, size, self.size))


class Course(eqx.Module):
    """The rounds of one sample's solve. Its arrays, and `Place.rest`, are batched on `axis`."""

    axis: int | None = eqx.field(static=True)

    @abc.abstractmethod
    def count(self, problem: Problem, y0: jax.Array) -> int | jax.Array:
        """Enough rounds for the whole batch. A sample that has finished stays where it is."""

    @abc.abstractmethod
    def begin(self, problem: Problem, y0: jax.Array) -> Place: ...

    @abc.abstractmethod
    def lengths(self, problem: Problem) -> list[int]:
        """Of the tables, less the room for a round's spare rows."""

    @abc.abstractmethod
    def advance(self, problem: Problem, place: Place) -> tuple[Place, list[Rows]]: ...

    @abc.abstractmethod
    def values(
        self, problem: Problem, y0: jax.Array, end: Place, tables: list[jax.Array]
    ) -> Values: ...

    @abc.abstractmethod
    def report(self, problem: Problem, y0: jax.Array, end: Place, health: Health) -> Report: ...

    def refusal(self, problem: Problem, end: Place) -> jax.Array:
        """The status with which a derivative fails."""
        return jnp.int32(0)

    def call(self, name: str, problem: Problem, *args: PyTree, out_axes: PyTree = 0) -> PyTree:
        """That method, for each sample."""
        axes = [self.place_axes if isinstance(x, Place) else 0 for x in args]

        def one(problem: Problem, arrays: PyTree, *args: PyTree) -> PyTree:
            return getattr(eqx.combine(arrays, self), name)(problem, *args)

        arrays = eqx.filter(self, eqx.is_array)
        return problem.per_sample(one, arrays, *args, in_axes=(self.axis, *axes), out_axes=out_axes)

    @property
    def place_axes(self) -> PyTree:
        return Place(0, 0, self.axis)  # type: ignore[arg-type]

    def round(self, problem: Problem, place: Place) -> tuple[Place, list[Rows]]:
        rows = [Rows(0, self.axis, self.axis)] * len(self.lengths(problem))  # type: ignore[arg-type]
        return self.call("advance", problem, place, out_axes=(self.place_axes, rows))


class _Kept(NamedTuple):
    rounds: jax.Array | None
    end: Place
    checkpoints: PyTree
    report: Report
    refusal: jax.Array
    event_times: jax.Array | None


class March(Segment):
    """Carries a state vector along a course. It observes `Values` and a `Report`."""

    problem: Problem
    course: Course
    probe: BackwardProbe | None = None

    @as_called
    def run(self, y: jax.Array) -> tuple[jax.Array, tuple[Values, Report]]:
        return self._solve(y, keep=False)[:2]

    @as_called
    def forward(self, y: jax.Array) -> tuple[jax.Array, tuple[Values, Report], PyTree]:
        return self._solve(y, keep=True)

    def _solve(self, y: jax.Array, keep: bool) -> PyTree:
        values, kept = _compiled(self.problem, self.course, y, keep, one_pass=_forward_pass)
        values, report = checked(self.problem, kept.report, "forward", (values, kept.report))
        return values.states[..., -1, :], (values, report), (y, values, kept)

    @as_called
    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        y0, values, kept = saved
        bars = None if observed_bar is None else observed_bar[0]
        if is_zero((bars, y_out_bar)):
            return y0, None, None
        bars, trained = fill_zeros(values, bars).with_final(y_out_bar), wanted.parameters.problem
        found = _compiled(
            self.problem, self.course, y0, kept, bars, trained, one_pass=_backward_pass
        )
        y0_bar, problem_bar, report = checked(self.problem, found[2], "backward", found)
        status = jnp.where(kept.report.status != 0, kept.report.status, report.status)
        probe_bar = self.probe and filled_probe(self.probe, report._replace(status=status))
        return y0, y0_bar, March(problem_bar, None, probe_bar)  # type: ignore[arg-type]


@eqx.filter_custom_jvp
@eqx.filter_jit
def _compiled(problem: Problem, *args: PyTree, one_pass: Pass) -> PyTree:
    return xla_form(problem)(one_pass, problem, *args)


@_compiled.def_jvp
def _compiled_jvp(primals: PyTree, tangents: PyTree, *, one_pass: Pass) -> PyTree:
    """The hint that makes a small pass one kernel has no derivative."""
    return eqx.filter_jvp(one_pass, primals, tangents)


def _schedule(problem: Problem, count: int | jax.Array) -> Schedule:
    slots = problem.settings.anchors
    return schedule_for(count, slots) if isinstance(count, int) else Binomial(count, slots)


def _at_rows(fn: Callable[..., jax.Array], rows: Rows, *arrays: jax.Array) -> jax.Array:
    """`fn(*arrays, start, axis)`. A `vmap` would scatter even at a start that all samples share."""
    if rows.start.ndim:
        return jax.vmap(functools.partial(fn, axis=0))(*arrays, rows.start)
    return fn(*arrays, rows.start, axis=rows.values.ndim - 2)


def _written(table: jax.Array, rows: Rows) -> jax.Array:
    return _at_rows(jax.lax.dynamic_update_slice_in_dim, rows, table, rows.values)


def _cotangent_of(rows: Rows, table_bar: jax.Array) -> jax.Array:
    size = rows.values.shape[-2]
    bar = _at_rows(
        functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=size), rows, table_bar
    )
    counts = jnp.broadcast_to(rows.used[..., None], bar.shape[:-1])
    return where(
        jax.lax.broadcasted_iota(jnp.int32, counts.shape, counts.ndim - 1) < counts, bar, 0
    )


def _blank_tables(problem: Problem, course: Course, place: Place) -> list[jax.Array]:
    written = eqx.filter_eval_shape(course.round, problem, place)[1]
    return [
        jnp.zeros((*x.shape[:-2], length + x.shape[-2], x.shape[-1]), x.dtype)
        for (x, _, _), length in zip(written, course.lengths(problem), strict=True)
    ]


def _note_progress(problem: Problem, label: str, done: jax.Array, count: PyTree) -> None:
    if problem.settings.progress:
        show_progress(label, done / count, (done + 1) / count)


_round = eqx.filter_jit(Course.round)
"""So that a pass's several uses of it share one trace."""


@eqx.filter_jit
def _forward_pass(
    problem: Problem, course: Course, y0: jax.Array, keep: bool
) -> tuple[Values, _Kept]:
    count, axes = course.count(frozen(problem), frozen(y0)), varying_axes((problem, y0))

    def step(number: jax.Array, place: Place, carry: PyTree) -> tuple[Place, PyTree]:
        place, rows = _round(course, problem, place)
        _note_progress(problem, "Forward", number, count)
        health = problem.per_sample(lambda _, *x: Health.after(*x), carry[1], place.y)
        return place, (list(map(_written, carry[0], rows)), health)

    def plain_loop(step: Step, *start: PyTree) -> PyTree:
        return *repeat(0, count, lambda i, held: step(i, *held), start, start), None

    start = course.call("begin", problem, y0, out_axes=course.place_axes)
    health = Health(jnp.zeros(y0.shape[:-1], jnp.int32), jnp.zeros(y0.shape[:-1], y0.dtype))
    loop = _schedule(problem, count).forward if keep else plain_loop
    end, (tables, health), checkpoints = loop(
        step, *vary((start, (_blank_tables(problem, course, start), health)), axes)
    )
    report = course.call("report", *frozen((problem, y0, end)), health)
    refusal = course.call("refusal", *frozen((problem, end)))
    values = nan_unless(report.status == 0, course.call("values", problem, y0, end, tables))
    traced = None if isinstance(count, int) else count
    kept = _Kept(traced, end, checkpoints, report, refusal, values.event_times)
    return _refusing_tangents(values, refusal), kept


@jax.custom_jvp
def _refusing_tangents(values: Values, refusal: jax.Array) -> Values:
    return values


@_refusing_tangents.defjvp
def _refusing_tangents_jvp(primals: PyTree, tangents: PyTree) -> tuple[Values, Values]:
    """A value that is NaN, as the time of an event that never fired is, has no tangent either."""
    values, refusal = primals
    dots = jax.tree.map(lambda x, dot: nan_unless(~jnp.isnan(x), dot), values, tangents[0])
    return _refusing_tangents(values, refusal), nan_unless(refusal == 0, dots)


@eqx.filter_jit
def _backward_pass(
    problem: Problem, course: Course, y0: jax.Array, kept: _Kept, bars: Values, trained: PyTree
) -> tuple[jax.Array, Problem, Report]:
    count = course.count(problem, y0) if kept.rounds is None else kept.rounds
    failed, event_times = kept.report.status != 0, kept.event_times
    status = jnp.where(failed, UNREPORTED, kept.refusal)
    if event_times is not None:
        missing = jnp.any(jnp.isnan(event_times) & (bars.event_times != 0), axis=-1)
        status = jnp.where(missing, UNREPORTED, status)
    wanting = Wanting.of(problem, status, bars)
    chosen, fixed = eqx.partition(wanting.lent_problem(), trained)
    borrowed, y0 = wanting.lent(course) if course.axis == 0 else course, wanting.lent(y0)

    def lent(place: Place) -> Place:
        if course.axis == 0:
            return wanting.lent(place)
        return Place(wanting.lent(place.y), wanting.lent(place.s), place.rest)

    def values(chosen: PyTree, y0: jax.Array, moving: PyTree, tables: PyTree) -> Values:
        given = eqx.combine(chosen, fixed), y0, end._replace(y=moving[0], s=moving[1]), tables
        return borrowed.call("values", *given)

    def visit(number: jax.Array, place: Place, carry: PyTree) -> PyTree:
        def one_round(chosen: PyTree, moving: PyTree) -> PyTree:
            after, rows = _round(
                borrowed, eqx.combine(chosen, fixed), Place(moving[0], moving[1], place.rest)
            )
            return (after[:2], [x.values for x in rows]), frozen(rows)

        place = lent(place)
        _, pull, rows = jax.vjp(one_round, chosen, place[:2], has_aux=True)
        part, moving_bar = pull((carry[0], list(map(_cotangent_of, rows, tables_bar))))
        _note_progress(problem, "Backward", count - 1 - number, count)
        return moving_bar, accumulate(carry[1], part)

    def start(chosen: PyTree, y0: jax.Array) -> PyTree:
        given = eqx.combine(chosen, fixed), y0
        return borrowed.call("begin", *given, out_axes=course.place_axes)[:2]

    end, axes = lent(kept.end), varying_axes((problem, y0))
    pull = jax.vjp(values, chosen, y0, end[:2], vary(_blank_tables(problem, course, end), axes))[1]
    part, y0_bar, moving_bar, tables_bar = pull(where(wanting.live, bars, 0))
    carry = vary((moving_bar, accumulate(zeros_for(chosen, True), part)), axes)
    moving_bar, sums = _schedule(problem, count).backward(
        lambda _, place: _round(course, problem, place)[0], visit, kept.checkpoints, carry
    )
    part, more = jax.vjp(start, chosen, y0)[1](moving_bar)
    sums = jax.tree.map(lambda x, like: x.astype(like.dtype), accumulate(sums, part), chosen)
    y0_bar, problem_bar, status = wanting.finished(y0_bar + more, sums)
    nothing = jnp.zeros_like(status)
    report = kept.report._replace(status=jnp.maximum(status, 0), t=kept.report.t0)
    return (
        y0_bar,
        problem_bar,
        report._replace(replayed=nothing, drift=nothing, amplification=nothing),
    )
