"""A solve as a segment of the engine, and the forward-mode rules of its two passes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.interpreters import ad

from adjoint import Segment, Wanted, sweep
from adjoint._trees import PyTree, fill_zeros, is_zero, pull_back

from .._backward.backpropagate import BACKWARD_PASS, backpropagate
from .._compiled import compiled
from .._forward.integrate import Record, Values
from .._forward.passes import solve_forward
from .._forward.summary import Summary, summarise
from .._problem.options import BackwardProbe, count_failures
from .._problem.problem import Problem
from .._problem.status import Report, raise_on_failure
from .tangent import solve_with_tangent


def as_called(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """For a function whose first argument holds the problem, and which JAX may trace later."""

    @functools.wraps(fn)
    def under_settings(*args: PyTree, **named: PyTree) -> PyTree:
        first = args[0][0] if isinstance(args[0], tuple) else args[0]
        problem = first.problem if isinstance(first, Segment) else first  # type: ignore[attr-defined]
        with problem.settings.jax.unchecked():
            return fn(*args, **named)

    return under_settings


class _Shapes(eqx.Module):
    of: Values = eqx.field(static=True)


class Flow(Segment):
    """Carries a state vector through a problem's times. It observes `Values` and a `Summary`.

    A state that dissipates cannot be rebuilt from its end, so this segment saves its input.
    """

    problem: Problem
    probe: BackwardProbe | None = None

    @as_called
    def run(self, y: jax.Array) -> tuple[jax.Array, tuple[Values, Summary]]:
        values, summary, _ = _solve(self.problem, y, keep=False)
        return values.states[..., -1, :], (values, summary)

    @as_called
    def forward(self, y: jax.Array) -> tuple[jax.Array, tuple[Values, Summary], PyTree]:
        values, summary, record = _solve(self.problem, y, keep=True)
        shapes = _Shapes(jax.tree.map(jax.typeof, values))
        saved = y, shapes, values.states, summary.report.status, record
        return values.states[..., -1, :], (values, summary), saved

    @as_called
    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        y0, shapes, states, status, record = saved
        bars = None if observed_bar is None else observed_bar[0]
        if is_zero((bars, y_out_bar)):
            return y0, None, None
        bars = fill_zeros(jax.tree.map(ad.zeros_like_aval, shapes.of), bars)
        y0_bar, problem_bar, report = _pull_back(
            self.problem,
            y0,
            bars.with_final(y_out_bar),
            (states, record),
            wanted.parameters.problem,
        )
        report = report._replace(status=jnp.where(status != 0, status, report.status))
        return y0, y0_bar, Flow(problem_bar, self.probe and filled_probe(self.probe, report))


def filled_probe(probe: BackwardProbe, report: Report) -> BackwardProbe:
    leaves, structure = jax.tree.flatten(probe)
    names = [field.name for field in dataclasses.fields(probe)]
    values = [count_failures(report.status), *(getattr(report, name) for name in names[1:])]
    return jax.tree.unflatten(
        structure, [x.astype(leaf.dtype) for x, leaf in zip(values, leaves, strict=True)]
    )


def checked(problem: Problem, report: Report, which: str, result: PyTree) -> PyTree:
    """`result`, made to wait for the check that `throw` asks for."""
    if not problem.settings.throw:
        return result
    return _after(raise_on_failure(report, which, problem.settings.max_events), result)


@jax.jit
def _after(zero: jax.Array, result: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(zero != 0, jnp.zeros_like(x), x), result)


@eqx.filter_jit
def _forward_pass(problem: Problem, y0: jax.Array, keep: bool) -> PyTree:
    def one(problem: Problem, y0: jax.Array) -> PyTree:
        name = "tangent pass" if problem.norm.has_tangents else "forward pass"
        values, record = compiled(name, solve_forward, problem, y0, keep)
        # The final state is kept already, as the last of the saved ones.
        kept = record._replace(point=record.point._replace(y=None), dense=None)
        return values, summarise(problem, y0, record), kept if keep else None

    return problem.per_sample(one, y0)


@eqx.filter_jit
def _backward_pass(
    problem: Problem, trained: PyTree, bars: Values, ys: jax.Array, record: Record
) -> tuple[jax.Array, Problem, Report]:
    if problem.settings.batch:
        return backpropagate(problem, ys, record, bars, trained)
    return compiled(BACKWARD_PASS, backpropagate, problem, ys, record, bars, trained)


@eqx.filter_custom_jvp
def _solve(problem: Problem, y0: jax.Array, *, keep: bool) -> tuple[Values, Summary, Record | None]:
    values, summary, record = _forward_pass(problem, y0, keep)
    which = "tangent" if problem.norm.has_tangents else "forward"
    values, guarded = checked(
        problem, summary.report, which, (values, summary._replace(dense=None))
    )
    return values, guarded._replace(dense=summary.dense), record


@_solve.def_jvp
@as_called
def _solve_jvp(primals: PyTree, tangents: PyTree, *, keep: bool) -> PyTree:
    # The solution is solved for by itself, so that it does not depend on the tangent.
    result = _solve(*primals, keep=keep)
    blank = jax.tree.map(lambda _: None, result)
    dots, scale = _normalised(primals[0], *tangents)
    if scale is None:
        return result, blank
    if keep:
        _check_second_order(primals[0])
    _, dot = solve_with_tangent(lambda p, z: Flow(p).run(z)[1], primals[0], primals[1], dots)
    dot = jax.tree.map(lambda x: x * scale.astype(x.dtype), dot)
    return result, (dot, *blank[1:])


@eqx.filter_custom_jvp
def _pull_back(
    problem: Problem, y0: jax.Array, bars: Values, kept: PyTree, trained: PyTree
) -> tuple[jax.Array, Problem, Report]:
    y0_bar, problem_bar, report = _backward_pass(problem, trained, bars, *kept)
    return checked(problem, report, "backward", (y0_bar, problem_bar, report))


@_pull_back.def_jvp
@as_called
def _pull_back_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    """A gradient is that of `bars` times the solution. So its tangent is the gradient of `bars`
    times the solution's tangent, plus the tangent of `bars` times the solution."""
    problem, y0, bars, kept, trained = primals
    result = _pull_back(*primals)
    bars_dot, (dots, scale) = fill_zeros(bars, tangents[2]), _normalised(problem, *tangents[:2])
    if scale is None:
        y0_dot, problem_dot, _ = _pull_back(problem, y0, bars_dot, kept, trained)
    else:
        _check_second_order(problem)

        def both(y0: jax.Array, problem: Problem) -> tuple[Values, Values]:
            return solve_with_tangent(lambda p, z: sweep(Flow(p), z)[1], problem, y0, dots, True)

        bars = jax.tree.map(lambda x: x * scale.astype(x.dtype), bars)
        untrained, inputs = jax.tree.map(lambda _: False, trained), lambda p: (p.system, p.start.ts)
        mask = True, eqx.tree_at(inputs, untrained, inputs(trained))
        y0_dot, problem_dot = pull_back(both, (y0, problem), mask, (bars_dot, bars))
    return result, (y0_dot, problem_dot, jax.tree.map(lambda _: None, result[2]))


def _normalised(
    problem: Problem, problem_dot: Problem, y0_dot: jax.Array | None
) -> tuple[Any, jax.Array | None]:
    """The tangents over the size of the largest, and that size; `None` if there are none.
    Tolerances and step controls move the solution only within its error, so theirs are dropped."""
    problem_dot, y0_dot = jax.tree.map(jnp.asarray, (problem_dot, y0_dot))
    leaves = jax.tree.leaves((problem_dot.system, problem_dot.start.ts, y0_dot))
    sizes = [jnp.max(jnp.abs(leaf)) for leaf in leaves if leaf.size]
    if not sizes:
        return None, None
    dtype = jnp.result_type(*sizes)
    scale = jax.lax.stop_gradient(jnp.max(jnp.stack([size.astype(dtype) for size in sizes])))
    scale = problem.agreed(scale)
    scale = jnp.where(scale == 0, 1, scale)
    return jax.tree.map(lambda x: x / scale.astype(x.dtype), (problem_dot, y0_dot)), scale


def _check_second_order(problem: Problem) -> None:
    if not problem.settings.backward_pass.is_controlled and problem.forward.fixed_step is None:
        raise NotImplementedError(
            "gradient='discrete' has no second derivative. Use gradient='continuous' with "
            "jax.hessian or jax.jvp(jax.grad(...), ...)."
        )
