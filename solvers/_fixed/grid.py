"""Steps on an even grid of times. If the times are known, so is the length of every loop."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.loops import most_of_any_sample, read, select
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from .._flow.samples import either
from .._forward.integrate import Values
from .._forward.summary import Summary
from .._lax.reductions import all_finite
from .._problem.checks import input_status, known
from .._problem.problem import Problem, Save
from .._problem.status import Report, Status, first_failure
from .march import Course, Health, Place, Rows
from .schemes import Scheme, Span, Within

SAVES_IN_A_ROUND = 4
"""Where their number is not known. A step that holds more is taken again."""

_MOST_STEPS = 2**30


class Plan(NamedTuple):
    steps: PyTree
    """Zero if they would be more than the limit."""
    owners: PyTree
    """The step that each time after the first lies in, or ends."""
    on_grid: PyTree
    """Whether each of those times ends a step of full length, but for rounding."""

    @classmethod
    def of(cls, ts: PyTree, h: PyTree, limit: PyTree, eps: float) -> "Plan":
        xp = jnp if any(isinstance(x, jax.Array) for x in (ts, h, limit)) else np
        places = xp.abs(ts[..., 1:] - ts[..., :1]) / h
        places = xp.where(places < _MOST_STEPS, places, _MOST_STEPS)
        rounding = eps * (xp.maximum(xp.abs(ts[..., 1:]), xp.abs(ts[..., :1])) / h + places)
        slack = xp.minimum(1e-6 + rounding, 0.25)
        on_grid = (xp.abs(places - xp.round(places)) <= slack) & (places > 0.5)
        ends = xp.where(on_grid, xp.round(places), xp.maximum(xp.ceil(places), 1)).astype(np.int32)
        steps = xp.max(ends, axis=-1, initial=1)
        return cls(xp.where(steps > limit, 0, steps).astype(np.int32), ends - 1, on_grid)

    def ranks(self) -> PyTree:
        """How many earlier saves share the step of each one that a round writes."""
        xp, owners = jnp if isinstance(self.owners, jax.Array) else np, self.owners[..., :-1]
        index = xp.broadcast_to(xp.arange(owners.shape[-1]), owners.shape)
        firsts = xp.where(owners != xp.roll(owners, 1, -1), index, 0)
        running = np.maximum.accumulate if xp is np else jax.lax.cummax
        return index - running(firsts, owners.ndim - 1) if owners.size else index

    def repeats(self, block: int) -> PyTree:
        """For each such save that needs its step taken again, the number of that round; else -1."""
        ranks = self.ranks()
        again = (ranks > 0) & (ranks % max(block, 1) == 0)
        return (self.owners[..., :-1] + again.cumsum(-1, dtype=np.int32) + 1) * again - 1

    def rounds(self, repeats: PyTree) -> PyTree:
        return ((self.steps + (repeats >= 0).sum(-1, dtype=np.int32)) * (self.steps > 0)).max()


class _Counts(NamedTuple):
    steps: jax.Array
    saves: jax.Array


def step_size(problem: Problem) -> PyTree:
    rules = problem.forward
    if rules.max_step is None:
        return rules.fixed_step
    xp = np if isinstance(rules.fixed_step, float) and isinstance(rules.max_step, float) else jnp
    return xp.minimum(rules.fixed_step, rules.max_step)  # type: ignore[arg-type]


def observed(problem: Problem, index: PyTree, y: jax.Array) -> jax.Array:
    """What is saved of the state `y` at that one of the times."""
    observe = problem.system.observe
    return (
        y if observe is None else observe(read(problem.start.ts, index), y, Save(index, None, True))
    )


def only_if(flag: jax.Array, fn: Callable[[], jax.Array], like: PyTree) -> jax.Array:
    """`fn()`, or else zeros, through which no NaN reaches a derivative."""
    shape, axes = jax.eval_shape(fn), varying_axes(like)
    return either(
        flag, lambda: vary(fn(), axes), lambda: vary(jnp.zeros(shape.shape, shape.dtype), axes)
    )


class Grid(Course):
    """The first save and the last need no round. Each round writes a `block` of the others."""

    plan: Plan
    repeats: PyTree
    scheme: Scheme = eqx.field(static=True)
    block: int = eqx.field(static=True)
    rounds: int | None = eqx.field(static=True)
    """If they are known."""
    saves_on_grid: bool = eqx.field(static=True)
    ends_on_grid: bool = eqx.field(static=True)
    """These two are true if that is known of every sample."""

    @classmethod
    def of(cls, problem: Problem, scheme: Scheme, times: PyTree, h: PyTree) -> "Grid":
        """The `times` and the limits `h` on the step are as the user gave them, since under `jit`
        the problem's own are traced."""
        ts, limit = problem.start.ts, problem.forward.max_steps
        axis, eps = 0 if ts.ndim == 2 else None, float(jnp.finfo(ts.dtype).eps)
        is_cheap = scheme.interpolates and problem.system.observe is None
        given = [known(x) for x in (times, h, limit)]
        if any(x is None for x in given):
            block = min(max(ts.shape[-1] - 2, 0), SAVES_IN_A_ROUND if is_cheap else 1)
            plan = Plan.of(*jax.lax.stop_gradient((ts, step_size(problem))), limit, eps)
            return cls(axis, plan, plan.repeats(block), scheme, block, None, False, False)

        numbers: list[PyTree] = [np.asarray(x, float) for x in given]
        plan = Plan.of(np.broadcast_to(numbers[0], ts.shape), numbers[1].min(), numbers[2], eps)
        block = int(plan.ranks().max(initial=-1)) + 1
        # Spare rows cost something in every round.
        block = min(block, 8 + 8 * ts.shape[-1] // max(plan.steps.max(), 1) if is_cheap else 1)
        on_grid = (bool(x.all()) for x in (plan.on_grid[..., :-1], plan.on_grid[..., -1:]))
        rounds = max(int(plan.rounds(repeats := plan.repeats(block))), 1)
        return cls(
            axis,
            plan,
            repeats,
            scheme,
            block,
            rounds,
            next(on_grid),
            next(on_grid) and ts.shape[-1] > 1,
        )

    def count(self, problem: Problem, y0: jax.Array) -> int | jax.Array:
        return self.rounds or most_of_any_sample(self.plan.rounds(self.repeats))

    def begin(self, problem: Problem, y0: jax.Array) -> Place:
        return Place(y0, None, _Counts(jnp.int32(0), jnp.int32(0)))

    def lengths(self, problem: Problem) -> list[int]:
        return [problem.start.ts.shape[-1] - 2] * (self.block > 0)

    def advance(self, problem: Problem, place: Place) -> tuple[Place, list[Rows]]:
        (y, _, (number, filled)), ts, plan = place, problem.start.ts, self.plan
        whole, h = problem.clock.whole, jnp.asarray(step_size(problem), ts.dtype)
        # A sample that has finished stands at its last step, since the field may end where it does.
        s, going = jnp.minimum(number, plan.steps - 1).astype(ts.dtype) * h, number < plan.steps
        is_last = number >= plan.steps - 1
        length = select(is_last, select(going, whole.sign * (ts[-1] - ts[0]) - s, 0), h)
        is_whole = self.ends_on_grid or ~is_last | ~going | plan.on_grid[-1:].any()
        window = whole._replace(origin=whole.sign * ts[0])
        after, within = self.scheme.step(problem, window, Span(number, s, length, is_whole), y)
        after = select(going, after, y)
        if not self.block:
            return Place(after, None, _Counts(number + going, filled)), []

        index = filled + jnp.arange(self.block + 1, dtype=jnp.int32)
        owners = jnp.asarray(plan.owners)[jnp.minimum(index, len(ts) - 2)]
        due = (index < len(ts) - 2) & (owners == number)
        count, again = jnp.sum(due[:-1], dtype=jnp.int32), due[-1]
        if self.rounds is not None and self.axis is None and self.block >= len(ts) - 2:
            again = np.False_
        index = jnp.minimum(select(due, index, filled)[:-1], len(ts) - 3)
        rows = self._saves(problem, index, due[0], s, after, within)
        counts = _Counts(number + (going & ~again), filled + count)
        return Place(select(again, y, after), None, counts), [Rows(rows, filled, count)]

    def _saves(
        self, problem: Problem, index: jax.Array, due: jax.Array, s: jax.Array, *step: PyTree
    ) -> jax.Array:
        """`step` is the state at its end, and a `Within`."""
        after, ts, scheme = step[0], problem.start.ts, self.scheme
        within: Within = step[1]

        def state(index: jax.Array) -> jax.Array:
            if self.saves_on_grid:
                return after
            elapsed = problem.clock.whole.sign * (read(ts, index + 1) - ts[0]) - s
            if scheme.interpolates:
                return within(select(due, elapsed, 0))
            on_grid = read(jnp.asarray(self.plan.on_grid), index)
            return select(on_grid, after, only_if(due & ~on_grid, lambda: within(elapsed), after))

        def save(index: jax.Array) -> jax.Array:
            return observed(problem, index + 1, state(index))

        def saves() -> jax.Array:
            return jax.vmap(save)(index) if self.block > 1 else save(index[0])[None]

        if problem.system.observe is None and self.rounds is not None:
            return saves()
        return only_if(due, saves, after)

    def values(
        self, problem: Problem, y0: jax.Array, end: Place, tables: list[jax.Array]
    ) -> Values:
        last = len(problem.start.ts) - 1
        first, final = observed(problem, 0, y0), observed(problem, last, end.y)
        rows = [first[None], *(x[: last - 1] for x in tables), final[None]][: 3 if last else 1]
        ys = jnp.concatenate(rows)
        return Values(ys, None, None, None if problem.system.observe is None else end.y)

    def report(self, problem: Problem, y0: jax.Array, end: Place, health: Health) -> Report:
        ts, plan, window = problem.start.ts, self.plan, problem.clock.whole
        slope = window.rate(problem.system.field)(problem.clock.start, y0)
        failed = ~all_finite(end.y)
        has_grown = jnp.isinf(end.y).any() | (health.size > jnp.finfo(y0.dtype).max ** 0.25)
        status = first_failure(
            input_status(problem, y0, slope),
            (plan.steps == 0, Status.MAX_STEPS),
            (failed & ~all_finite(problem.system), Status.PARAMETER_NOT_FINITE),
            *((failed & flag, cause) for flag, cause in self.scheme.cause(has_grown)),
        )
        # Rounds that only wrote saves took no step.
        idle = jnp.sum((self.repeats >= 0) & (self.repeats <= health.rounds), dtype=jnp.int32)
        steps = jnp.minimum(health.rounds - idle, plan.steps)
        reached = ts[0] + window.sign * steps.astype(ts.dtype) * step_size(problem)
        t = select(status == 0, ts[-1], reached.astype(ts.dtype))
        attempts = select(plan.steps == 0, jnp.asarray(problem.forward.max_steps, jnp.int32), steps)
        evaluations = steps * self.scheme.cost(problem)
        return Report(status, attempts, t, ts[0], ts[-1], steps, evaluations, jnp.bool_(False))


@eqx.filter_jit
def summarise(problem: Problem, report: Report) -> Summary:
    def one(problem: Problem, report: Report) -> Summary:
        ts, sign = problem.start.ts, problem.clock.whole.sign
        reached, h = sign * ts <= sign * report.t, jnp.asarray(step_size(problem), ts.dtype)
        unfinished = jnp.bool_(True), None
        return Summary(report, jnp.int32(len(ts)), reached, None, h, None, unfinished, None)

    return problem.per_sample(one, report)
