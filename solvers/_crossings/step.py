"""One forward step, which ends at the first event or switch that it meets."""

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import select

from .._methods.control import bounded_step, step_after_cut
from .._methods.resolution import short_of_pulses
from .._methods.stepping import Point, attempt, settle
from .._problem.clock import Window
from .._problem.problem import Problem
from .events import EventSurfaces
from .surfaces import Crossing, Position, Surfaces, Taken
from .switches import SwitchSurfaces


def take_step(
    problem: Problem,
    window: Window,
    start: Point,
    limit: jax.Array,
    active: jax.Array,
    position: Position | None = None,
) -> Taken:
    """It goes no further than `limit`. A replay has no `position`, and looks for no event."""
    surfaces: list[Surfaces] = []
    if start.mode is not None:
        surfaces.append(SwitchSurfaces(problem, window))
        limit = jnp.minimum(limit, start.mode.until)
    if position is not None and problem.has_events:
        surfaces.append(EventSurfaces(problem, window, position.signs))

    if problem.system.field.primal.structure.may_have_pulse:
        h = jnp.minimum(bounded_step(problem.forward, start.h, start.s), limit - start.s)
        shorter = short_of_pulses(problem, window.within(start.mode), start.s, h)
        start = start._replace(h=select(active & (shorter < h), shorter, start.h))
    tried = attempt(problem, window.within(start.mode), start, limit)
    reach, crossings = tried.end, []
    for each in surfaces:
        tried, crossing = each.locate(start, tried, reach, active)
        reach = reach if crossing is None else crossing.reach
        crossings.append(crossing)
    point, accepted = settle(problem, start, tried, active)

    step, free = Taken(start, tried, accepted, point, position), accepted
    conditioning = position and position.conditioning
    # An event comes before a switch at the same instant, since its update may undo that crossing.
    for each, crossing in zip(surfaces[::-1], crossings[::-1], strict=True):
        if crossing is not None:
            crossing = crossing._replace(found=free & crossing.found)
            step, free = _cut(problem, step, crossing), free & ~crossing.found
        step = each.cross(step, crossing)
        conditioning = conditioning and each.weigh(step, crossing, conditioning)
    if conditioning is None:
        return step
    error = problem.norm.state(tried.trial.error)
    conditioning = conditioning.after_step(error, accepted, was_cut=step.point.s < tried.end)
    return step._replace(position=step.position._replace(conditioning=conditioning))


def _cut(problem: Problem, step: Taken, crossing: Crossing) -> Taken:
    start, tried, _, point, _ = step
    h = step_after_cut(point.h, tried.end - start.s, crossing.after - start.s)
    y = tried.state_at(problem, start.s, crossing.after)
    cut = point._replace(s=crossing.after, y=y, h=h)
    return step._replace(point=select(crossing.found, cut, point))
