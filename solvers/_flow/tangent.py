"""Tangents under error control: the solve of a larger system, of the state and its tangent.

That system is a problem like any other. Its solution is the forward-mode derivative, and its
adjoint gives second derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.loops import read
from adjoint._trees import PyTree, cotangent_leaves

from .._algebra.constraints import Constraints, Verdict, tied, velocities, velocity
from .._backward.choice import with_backward_pass
from .._forward.integrate import Values
from .._forward.summary import Summary
from .._lax.reductions import greatest
from .._problem.options import PerSample
from .._problem.problem import Instant, Problem, Save, System
from .._switches.boundary import Flip, boundary_term
from .._switches.field import Cells, Field, Slope
from .samples import following

_MOST_KINKS = 256
"""Each crossing ends a step, and a large network has thousands."""

Solve = Callable[[Problem, jax.Array], tuple[Values, Summary]]


def _jvp(fn: PyTree, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
    if not jax.tree.leaves(tangents):
        value, tangent = fn(*primals), None
    else:
        value, tangent = eqx.filter_jvp(fn, primals, tangents)
    return value, jnp.zeros_like(value) if tangent is None else tangent


def _slope_from_guess(field: Slope, t: jax.Array, y: jax.Array, cells: Cells) -> jax.Array:
    """That of the differential entries, where the algebraic ones have yet to be solved for."""
    return field(t, y if field.constraints is None else field.consistent(t, y, cells)[0], cells)


class _Tangent(eqx.Module):
    """A function of the vector `[y, y's tangent]`, made from a system and its tangent.

    With events the vector has one more entry: the tangent of the latest event's time.
    """

    system: System
    dot: System
    size: int = eqx.field(static=True)

    def split(self, z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return z[: self.size], z[self.size : 2 * self.size], z[2 * self.size :]

    def slope_before(self, t: jax.Array, y: jax.Array, instant: Instant) -> jax.Array:
        y_before = following(instant.y_before[: self.size], y)
        t = following(instant.t_before, t)
        return velocity(self.system.field, t, y_before, instant.cells_before)

    def cross(
        self, t: jax.Array, t_dot: jax.Array | None, z: jax.Array, instant: Instant, goes_on: PyTree
    ) -> jax.Array:
        """The state and tangent after its one update, whose time moves by `t_dot`."""
        y, y_dot, _ = self.split(z)
        shift = 0 if t_dot is None else t_dot.astype(y.dtype)
        if t_dot is not None:
            y_dot += shift * self.slope_before(t, y, instant)
        inner = instant._replace(y_before=instant.y_before[: self.size])
        update, dot = (system.jump or system.react for system in (self.system, self.dot))
        y, y_dot = _jvp(lambda fn, t, y: fn(t, y, inner), (update, t, y), (dot, t_dot, y_dot))
        if t_dot is not None:
            at = following(instant.t_after, t), y, instant.cells_after
            slope = _slope_from_guess(self.system.field, *at)
            y_dot -= shift * jnp.where(goes_on, slope, 0)
        return jnp.concatenate([y, y_dot])


class _Field(_Tangent):
    def __call__(
        self, t: jax.Array, z: jax.Array, cells: Cells = None, offsets: PyTree = None
    ) -> jax.Array:
        return self.with_tangent(lambda field, y: field(t, y, cells), z)

    @property
    def primal(self) -> Field:
        return self.system.field.primal

    @property
    def constraints(self) -> Constraints | None:
        inner = self.system.field.constraints
        return inner and inner.with_tangent(int(bool(self.system.stops)))

    def consistent(self, t: jax.Array, z: jax.Array, cells: Cells) -> tuple[jax.Array, Verdict]:
        """The state is solved for by itself, so that it finds the root that it does alone."""
        y, verdict = self.system.field.consistent(t, z[: self.size], cells)
        z = jnp.append(y, z[self.size :])
        pair = self.with_tangent(lambda field, y: tied(field, t, y, cells), z)
        return jnp.append(pair[: 2 * self.size], self.split(z)[2]), verdict

    @property
    def lower(self) -> tuple[Slope, int]:
        return self.system.field, self.size

    def relative_reach(self, z0: jax.Array) -> jax.Array:
        """How far the inputs can move along their tangent before one changes by its own size. It
        is zero for a higher derivative."""
        given = zip(
            jax.tree.leaves(self.system), cotangent_leaves(self.system, self.dot), strict=True
        )
        pairs = [self.split(z0)[:2], *((x, dot) for x, dot in given if dot is not None and x.size)]
        each = [jnp.where(dot == 0, jnp.inf, jnp.abs(x) / jnp.abs(dot)) for x, dot in pairs]
        least = functools.reduce(jnp.minimum, (-greatest(-x.astype(z0.dtype)) for x in each))
        return jnp.where((least < jnp.inf) & (self.system.field is self.primal), least, 0)

    def with_tangent(self, fn: Callable[[Slope, jax.Array], jax.Array], z: jax.Array) -> jax.Array:
        y, y_dot, mark = self.split(z)
        pair = _jvp(fn, (self.system.field, y), (self.dot.field, y_dot))
        return jnp.concatenate([*pair, jnp.zeros_like(mark)])


@boundary_term.register(_Field)
def _(
    field: Any, t: jax.Array, z: jax.Array, flip: Flip, order: int, offsets: None = None
) -> jax.Array:
    return field.with_tangent(lambda inner, y: boundary_term(inner, t, y, flip, order + 1), z)


class _Jump(_Tangent):
    def __call__(self, t: jax.Array, z: jax.Array, instant: Instant) -> jax.Array:
        t_dot = read(self.dot.jump_times, instant.which)
        return jnp.append(self.cross(t, t_dot, z, instant, True), self.split(z)[2])


class _Conditions(_Tangent):
    def __call__(self, t: jax.Array, z: jax.Array) -> jax.Array:
        assert self.system.conditions is not None
        return self.system.conditions(t, z[: self.size])

    def one(self, t: jax.Array, z: jax.Array, which: jax.Array) -> jax.Array:
        assert self.system.conditions is not None
        return self.system.conditions.one(t, z[: self.size], which)


class _React(_Tangent):
    def __call__(self, t: jax.Array, z: jax.Array, instant: Instant) -> jax.Array:
        (y, y_dot, _), conditions = self.split(z), self.system.conditions

        def change(*dots: PyTree) -> jax.Array:
            return _jvp(lambda c, t, y: c.one(t, y, instant.which), (conditions, t, y), dots)[1]

        fixed = jax.tree.map(lambda _: None, conditions)
        speed = change(fixed, jnp.ones_like(t), self.slope_before(t, y, instant))
        t_dot = -change(self.dot.conditions, None, y_dot) / speed
        goes_on = ~read(jnp.array(self.system.stops), instant.which)
        return jnp.append(self.cross(t, t_dot.astype(t.dtype), z, instant, goes_on), t_dot)


class _Observe(_Tangent):
    ts_dot: jax.Array | None

    def __call__(self, t: jax.Array, z: jax.Array, save: Save) -> jax.Array:
        (y, y_dot, _), t_dot = self.split(z), read(self.ts_dot, save.number)
        if t_dot is not None:
            slope = jnp.where(save.reached, velocity(self.system.field, t, y, save.cells), 0)
            y_dot += t_dot.astype(y.dtype) * slope
        given, dots = (self.system.observe, t, y), (self.dot.observe, t_dot, y_dot)
        return jnp.concatenate(_jvp(lambda observe, t, y: observe(t, y, save), given, dots))


def _tangent_problem(problem: Problem, dot: System, ts_dot: jax.Array | None, size: int) -> Problem:
    def part(kind: type[_Tangent], *names: str, **more: PyTree) -> _Tangent:
        # Each function holds only what it uses, since each leaf may get a cotangent.
        parts = {"field", "jump_times", "jump", "conditions", "react", "observe", "extend"}
        absent: dict[str, Any] = dict.fromkeys(parts - {*names})
        system, system_dot = (dataclasses.replace(x, **absent) for x in (problem.system, dot))
        return kind(system, system_dot, size, **more)

    parts: dict[str, Any] = {"field": part(_Field, "field")}
    if problem.has_jumps:
        parts["jump"] = part(_Jump, "field", "jump_times", "jump")
    if problem.has_events:
        parts["conditions"] = part(_Conditions, "conditions")
        parts["react"] = part(_React, "field", "conditions", "react")
    if problem.system.observe is not None:
        own = PerSample(ts_dot) if problem.settings.batch else ts_dot
        parts["observe"] = part(_Observe, "field", "observe", ts_dot=own)
    leaves = problem.settings.leaves
    leaves = (*leaves, *((start + size, stop + size) for start, stop in leaves))
    problem = dataclasses.replace(
        problem.with_methods(lambda method: method.for_tangent(int(problem.has_events))),
        system=dataclasses.replace(problem.system, **parts),
        settings=dataclasses.replace(problem.settings, leaves=leaves, dense=0),
    )
    return with_backward_pass(problem, discrete=not problem.settings.backward_pass.is_controlled)


def _first_state(
    problem: Problem, y0: jax.Array, y0_dot: jax.Array | None, ts_dot: jax.Array | None
) -> jax.Array:
    y0_dot = jnp.zeros_like(y0) if y0_dot is None else y0_dot
    if ts_dot is not None:
        clock = problem.clock
        window = clock.window(problem.start.first_piece())
        t = following(window.time(clock.start), problem.start.ts[0])
        y0_dot -= ts_dot[0].astype(y0.dtype) * _slope_from_guess(problem.system.field, t, y0, None)
    return jnp.concatenate([y0, y0_dot, jnp.zeros(int(problem.has_events), y0.dtype)])


def _separate(
    problem: Problem, values: Values, summary: Summary, ts_dot: jax.Array | None
) -> tuple[Values, Values]:
    size = values.states.shape[-1] // 2
    ys, ys_dot = values.states[:, :size], values.states[:, size : 2 * size]
    if ts_dot is not None:
        clock, rows = problem.clock, slice(-len(ys), None)
        times = jax.vmap(clock.time_after_jumps)(clock.saves[rows])
        cells = None if summary.cells is None else summary.cells[rows]
        times = following(times, problem.start.ts[rows])
        slopes = jax.vmap(velocities(problem.system.field))(times, ys, cells)
        reached = (jnp.arange(len(ts_dot)) < summary.filled)[rows, None]
        ys_dot += ts_dot[rows, None].astype(ys.dtype) * jnp.where(reached, slopes, 0)
    final = final_dot = None
    if values.final is not None:
        final, final_dot = ys[0], ys_dot[0]
        ys, ys_dot = jnp.split(values.ys, 2, axis=1)
    if values.event_states is None or values.event_times is None:
        return Values(ys, None, None, final), Values(ys_dot, None, None, final_dot)

    times, states = values.event_times, values.event_states
    times_dot = jnp.where(jnp.isnan(times), jnp.nan, states[:, -1].astype(times.dtype))
    pair = (states[:, :size], states[:, size:-1]) if problem.norm.has_tangents else (None, None)
    return Values(ys, times, pair[0], final), Values(ys_dot, times_dot, pair[1], final_dot)


def _locking_kinks(problem: Problem, dot: Problem, is_needed: bool) -> tuple[Problem, Problem]:
    """Where the field has a kink in the state, its tangent jumps. That has a boundary term. At a
    kink of a constraint, the tangent of an algebraic entry itself jumps."""
    kinks = problem.system.field.primal.with_kinks().switches.size - problem.switches.size
    if kinks > _MOST_KINKS and is_needed:
        raise ValueError(
            f"The field has {kinks} kinks, as a network of ReLUs does, and a second derivative can "
            f"follow only {_MOST_KINKS}. Use a smooth activation, or pass Options(switches=False) "
            "to leave out how the kinks move."
        )
    if not 0 < kinks <= _MOST_KINKS:
        return problem, dot

    def is_field(node: PyTree) -> bool:
        return isinstance(node, Field)

    problem, dot = jax.tree.map(
        lambda x: x.with_kinks() if is_field(x) else x, (problem, dot), is_leaf=is_field
    )
    return problem.taping_switches(), dot


def solve_with_tangent(
    solve: Solve, problem: Problem, y0: jax.Array, dots: PyTree, second_order: bool = False
) -> tuple[Values, Values]:
    """The solution and its tangent, from tangents of the problem and `y0` of a size near 1."""
    dot, y0_dot = dots
    second_order |= isinstance(problem.system.field, _Field)
    if second_order or problem.constraints is not None:
        problem, dot = _locking_kinks(problem, dot, second_order)
    ts_dot = dot.start.ts
    if ts_dot is not None:
        ts_dot = jnp.broadcast_to(ts_dot, (*y0.shape[:-1], ts_dot.shape[-1]))
    z0 = problem.per_sample(_first_state, y0, y0_dot, ts_dot)
    values, summary = solve(_tangent_problem(problem, dot.system, ts_dot, y0.shape[-1]), z0)
    return problem.per_sample(_separate, values, summary, ts_dot)
