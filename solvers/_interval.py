"""A flow that preserves the norm, as a pulse does. Like a gate, it rebuilds its input from its
output, so a circuit keeps no state for it."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adjoint import Segment, Wanted
from adjoint._tracing.loops import read, select
from adjoint._tracing.settings import JaxSettings
from adjoint._trees import PyTree, add_cotangents, fill_zeros

from ._arguments import Request, build_problem
from ._backward.backpropagate import loss_scaling, problem_cotangent
from ._backward.choice import BackwardPass
from ._backward.continuous import Augmented
from ._backward.costate_norm import UnitaryCostateNorm
from ._backward.sources import Rebuilt
from ._backward.state import AdjointProblem, Stretch, time_cotangent
from ._backward.switching import Switched, field_gradients, step_back_across
from ._compiled import xla_form
from ._crossings.conditioning import Conditioning
from ._flow.segment import Flow, as_called
from ._lax.reductions import all_finite
from ._methods.explicit import Explicit
from ._methods.stepping import Point
from ._methods.tableaux import DOP853
from ._problem.clock import cells_of, make_clock
from ._problem.flattening import Flattening
from ._problem.options import Options, Times, marked_leaves
from ._problem.problem import Problem
from ._problem.status import Report
from ._problem.system import Functions

_HIGH_ORDER_BYTES = 128 << 10
"""The eighth-order method takes far fewer steps, but holds twice the stages. Up to this size of
state, all of those fit in a few megabytes."""

_BACKWARD = BackwardPass(Rebuilt, Augmented, UnitaryCostateNorm)


class _Ends(NamedTuple):
    """All that the forward pass keeps. It holds no state."""

    first_cells: jax.Array | None
    last: Point
    conditioning: Conditioning | None


class UnitaryFlow(Flow):
    """Between two times, with no tape. A failure gives NaN."""

    def forward(self, y: jax.Array) -> tuple[jax.Array, PyTree, _Ends]:
        y, observed, (*_, record) = super().forward(y)
        first = read(record.breakpoints.rows.mode, 0)
        return y, observed, _Ends(cells_of(first), record.point, record.conditioning)

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        y, y_bar, bar = _unwind(self.problem, y_out, y_out_bar, saved, wanted=wanted)
        return y, y_bar, UnitaryFlow(bar)


@eqx.filter_custom_jvp
@eqx.filter_jit
@as_called
def _unwind(
    problem: Problem, y: jax.Array, bar: jax.Array, ends: _Ends, *, wanted: Wanted
) -> PyTree:
    return xla_form(problem)(_solve_backward, problem, wanted.parameters.problem, y, bar, ends)


@_unwind.def_jvp
def _unwind_jvp(primals: PyTree, tangents: PyTree, *, wanted: Wanted) -> PyTree:
    """A flow's tangents start from its input, so that is solved for first."""

    def from_input(problem: Problem, y: jax.Array, bar: jax.Array) -> PyTree:
        ts, flow = problem.start.ts[::-1], Flow(problem)
        start = problem.start._replace(ts=ts, clock=make_clock(jax.lax.stop_gradient(ts), None))
        y, _ = Flow(dataclasses.replace(problem, start=start)).run(y)
        y, y_bar, flow_bar = flow.backward(None, bar, None, flow.forward(y)[2], wanted)
        return y, y_bar, flow_bar.problem

    return eqx.filter_jvp(from_input, primals[:3], tangents[:3])


def _solve_backward(
    problem: Problem, trained: PyTree, y: jax.Array, bar: jax.Array, ends: _Ends
) -> tuple[jax.Array, jax.Array, Problem]:
    (bar, rescaled), system = loss_scaling(problem, bar), problem.system
    adjoint = AdjointProblem.of(
        problem, trained.system, marked_leaves(system), y[None], [bar[None]]
    )
    stepper, clock = _BACKWARD(adjoint), adjoint.clock
    state = stepper.begin(ends.last, ends.conditioning, bar, wanted=True)
    stretch = Stretch(clock.whole, clock.start, None, ends.first_cells)
    state, switched = step_back_across(
        stepper, state, Switched.begin(adjoint, ends.last.mode), stretch
    )

    parts = field_gradients(stepper, state, switched, trained.system.field)
    ts_bar, time = None, clock.whole.time
    if trained.start.ts:
        first = time_cotangent(problem, time(clock.start), state.y, state.costate, ends.first_cells)
        last = time_cotangent(problem, time(clock.end), y, bar, cells_of(ends.last.mode))
        ts_bar = jnp.stack([-first, last])
    bars = rescaled((state.costate, add_cotangents(system.field, *parts), ts_bar))
    failed = (state.progress.status != 0) | ~all_finite(bars)
    y, (y_bar, field, ts_bar) = jax.tree.map(lambda x: select(failed, jnp.nan, x), (state.y, bars))
    system_bar = dataclasses.replace(jax.tree.map(lambda _: None, system), field=field)
    return y, y_bar, problem_cotangent(problem, system_bar, ts_bar)


class Interval(Segment):
    """A flow on the caller's own form of the state. It observes its `Report`."""

    flow: Flow
    flattening: Flattening = eqx.field(static=True)

    def run(self, y: PyTree) -> tuple[PyTree, Report]:
        vector, (_, summary) = self.flow.run(self.flattening.flatten(y))
        return self.flattening.unflatten(vector), summary.report

    def forward(self, y: PyTree) -> tuple[PyTree, Report, PyTree]:
        vector, (_, summary), saved = self.flow.forward(self.flattening.flatten(y))
        return self.flattening.unflatten(vector), summary.report, saved

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        flatten, unflatten = self.flattening.flatten, self.flattening.unflatten
        vector, inner = flatten(y_out), Wanted(wanted.parameters.flow, wanted.state)
        (bar,) = jax.linear_transpose(unflatten, vector)(fill_zeros(y_out, y_out_bar))
        vector, vector_bar, flow_bar = self.flow.backward(vector, bar, None, saved, inner)
        y = unflatten(vector)
        (y_bar,) = jax.linear_transpose(flatten, y)(vector_bar)
        return y, y_bar, Interval(flow_bar, self.flattening)


def _linear_problem(
    request: Request, y_like: PyTree, split_over: tuple[Hashable, ...] = ()
) -> tuple[Problem, Flattening]:
    caller = JaxSettings.current()
    with caller.unchecked():
        problem, flattening, _ = build_problem(request, y_like, caller, split_over, is_linear=True)
    return problem, flattening


def dissipative_segment(
    f: Callable[[jax.Array, PyTree, PyTree], PyTree],
    y_like: PyTree,
    ts: Times,
    args: PyTree,
    **controls: PyTree,
) -> Segment:
    """As `interval_segment`, for a linear `f` that does not preserve the norm. It keeps a tape."""
    problem, flattening = _linear_problem(Request(Functions(f, args), ts, **controls), y_like)
    return Interval(Flow(problem), flattening)


def interval_segment(
    f: Callable[[jax.Array, PyTree, PyTree], PyTree],
    y_like: PyTree,
    t0: ArrayLike,
    t1: ArrayLike,
    args: PyTree = None,
    *,
    options: Options | None = None,
    split_over: tuple[Hashable, ...] = (),
    **controls: PyTree,
) -> Segment:
    """The segment that takes `y(t0)` to `y(t1)` under `y' = f(t, y, args)`. A failure gives NaN.

    `f` must be linear and preserve the norm, so that the state can be solved backward. `split_over`
    names the axes of a `shard_map` whose devices each hold a shard of it. `controls` are as for
    `solve`.
    """
    for name, t in ("t0", t0), ("t1", t1):
        if jnp.ndim(t) != 0:
            raise ValueError(f"{name} has the shape {jnp.shape(t)}. Give one time.")
    options = dataclasses.replace(options or Options(), anchors=0)
    request = Request(Functions(f, args), [t0, t1], options, **controls)
    problem, flattening = _linear_problem(request, y_like, split_over)
    size = sum(flattening.sizes) * flattening.dtype.itemsize
    if size <= _HIGH_ORDER_BYTES and flattening.eps < 1e-10:
        method = Explicit(DOP853 if problem.settings.anchors else DOP853.for_stepping)
        problem = problem.with_methods(lambda _: method)
    # A switch that must be searched for can be found again only going forward, from anchors.
    return Interval((Flow if problem.settings.anchors else UnitaryFlow)(problem), flattening)
