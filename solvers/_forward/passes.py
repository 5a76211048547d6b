"""A forward solve: one pass, and more if that one shows that its tolerances were too loose."""

import dataclasses
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.loops import batched_together, loop, select
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from .._lax.reductions import every, greatest
from .._problem.norm import CHAOTIC_ERROR
from .._problem.problem import Adjustment, Problem
from .._problem.scales import first_sizes, next_sizes
from .._problem.status import Status, first_failure
from .integrate import Record, Values, integrate

_MOST_PASSES, _MOST_TIGHTENINGS = 9, 2


class _Search(NamedTuple):
    adjustment: Adjustment
    """For the next pass, or of the last if `passes` is zero."""
    passes: jax.Array
    tightenings: jax.Array
    sound_sizes: jax.Array | None
    budget: jax.Array
    """The steps that a pass with smaller sizes than the `sound_sizes` may take. Zero if none."""
    result: tuple[Values, Record]


def solve_forward(problem: Problem, y0: jax.Array, keep: bool) -> tuple[Values, Record]:
    """For one sample. `keep` asks for the tape that a gradient needs."""
    has_tangents, switches = problem.norm.has_tangents, problem.switches
    weighs = (keep or has_tangents) and (problem.has_events or switches.size > 0 or switches.hidden)
    tightens = weighs and (problem.has_events or not switches.traits.predicted.all())
    if problem.forward.fixed_step is None and (tightens or problem.settings.scales_atol):
        values, record = _until_settled(problem, y0, keep, weighs, tightens)
    else:
        values, record = integrate(problem, y0, keep, weighs)
    point, refusal, s = record.point, jnp.int32(0), record.point.s
    if record.conditioning is not None:
        refusal, s = problem.agreed(record.conditioning.verdict(problem)), record.conditioning.s
        conditioning = record.conditioning._replace(refusal=refusal, error=jnp.zeros(0))
        record = record._replace(conditioning=conditioning)
    if not has_tangents:
        return values, record._replace(point=point._replace(peak=None))
    if problem.forward.fixed_step is None and problem.settings.anchors:
        chaotic = _is_ill_conditioned(problem, y0, values, point)
        refusal = first_failure(refusal, (chaotic, Status.ILL_CONDITIONED))
    refused = (point.progress.status == 0) & (refusal != 0)
    progress = point.progress._replace(status=select(refused, refusal, point.progress.status))
    point = point._replace(s=select(refused, s, point.s), progress=progress, peak=None)
    return jax.tree.map(lambda x: select(refused, jnp.nan, x), values), record._replace(point=point)


def _is_ill_conditioned(problem: Problem, z0: jax.Array, values: Values, end: PyTree) -> jax.Array:
    """Whether changing the inputs along their tangent, each by at most `rtol` of itself, would
    change the state by too much. Growth in proportion to the number of steps is not chaos."""
    peak, rtol = end.peak, problem.backward.rtol
    bound = jnp.clip(3 * end.progress.steps.astype(rtol.dtype) * rtol, CHAOTIC_ERROR, 1)
    size, field = problem.norm.state_size, cast(Any, problem.system.field)
    reach = greatest(jnp.abs(values.states[:, size : 2 * size]))
    change = rtol * field.relative_reach(z0).astype(reach.dtype) * reach
    moves = greatest(peak[:size] - jnp.abs(z0[:size])) > 0
    # A short solve is sensitive for other reasons, as to the edge of a narrow window.
    return moves & (end.progress.steps > 100) & (change > bound * greatest(peak[:size]))


def _until_settled(
    problem: Problem, y0: jax.Array, keep: bool, weighs: bool, tightens: bool
) -> tuple[Values, Record]:
    """A solve is repeated if its crossings are too uncertain for a derivative, or if some of its
    state stayed far below the size that the default `atol` assumed."""
    traced_once, norm = eqx.filter_jit(integrate), problem.norm

    def solve(adjustment: Adjustment, budget: jax.Array) -> tuple[Values, Record]:
        adjusted, most = problem.adjusted(adjustment), jnp.asarray(problem.forward.max_steps)
        most = select(budget > 0, jnp.minimum(most, budget.astype(most.dtype)), most)
        forward = dataclasses.replace(adjusted.forward, max_steps=most)
        values, record = traced_once(
            dataclasses.replace(adjusted, forward=forward), y0, keep, weighs
        )
        return values, record._replace(adjustment=adjustment)

    def again(search: _Search, active: jax.Array) -> _Search:
        (factor, sizes), tightenings = search.adjustment, search.tightenings
        values, record = solve(search.adjustment, search.budget)
        progress, sound, budget = record.point.progress, search.sound_sizes, search.budget
        solved, more, passes = progress.status == 0, jnp.bool_(False), search.passes - 1
        if sizes is not None and record.point.peak is not None:
            # An entry that is only rounding noise can meet no tolerance of its own size.
            too_tight = ~solved & (budget > 0) & (progress.status != Status.HIDDEN_JUMP)
            wanted = next_sizes(norm, problem.settings.eps, sizes, record.point.peak, solved, whole)
            wanted = select(too_tight, sound, select(passes > _MOST_TIGHTENINGS + 1, wanted, sizes))
            more, sound = ~every(wanted == sizes), sizes
            budget = select(more & solved, 20 * jnp.minimum(progress.attempts, 2**26) + 2000, 0)
            sizes, passes = wanted, select(too_tight, _MOST_TIGHTENINGS + 1, passes)
        if record.conditioning is not None and factor is not None:
            further = problem.agreed(record.conditioning.tightening(problem), jax.lax.pmin)
            tighter = ~more & solved & (further < 1) & (tightenings < _MOST_TIGHTENINGS)
            factor, more = select(tighter, factor * further, factor), more | tighter
            tightenings += tighter
        # Under `vmap`, a sample that is done takes the same pass again.
        changed = Adjustment(factor, sizes), passes, tightenings, sound, budget
        kept = search._replace(passes=jnp.int32(0))[:-1]
        return _Search._make([*select(active & more, changed, kept), (values, record)])

    one, zero = vary(jnp.ones((), y0.dtype), varying_axes(y0)), jnp.int32(0)
    whole = first_sizes(norm, problem.settings.eps, y0)
    sizes = jnp.minimum(whole, 1) if problem.settings.scales_atol else None
    first = Adjustment(one if tightens else None, sizes)
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(solve, first, zero))
    start = _Search(first, jnp.int32(_MOST_PASSES + _MOST_TIGHTENINGS), zero, sizes, zero, blank)
    return loop(lambda search: search.passes > 0, again, batched_together((start, y0))[0]).result
