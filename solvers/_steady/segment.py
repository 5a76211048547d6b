"""An equilibrium, as a segment of the engine. Each derivative is a linear solve."""

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint import Segment, Wanted
from adjoint._tracing.loops import select
from adjoint._trees import PyTree, cotangent_leaves

from .._flow.samples import UNREPORTED, Wanting, frozen, nan_unless, where
from .._flow.segment import as_called, checked
from .._problem.problem import Problem
from .._problem.status import Report, Status, first_failure
from .equilibrium import factored, rounded
from .search import Found
from .sensitivity import Sensitivity


def _root(problem: Problem, y0: jax.Array, found: Found) -> jax.Array:
    """The root that was found, as a function of the problem and of `y0`."""
    root, laws, sensitivity = found
    conserved = select(sensitivity.is_constant, laws.conserved, laws.conserved_by(problem))

    def residual(y: jax.Array) -> jax.Array:
        return laws.residual(problem, conserved, y0, y)

    _, factors = factored(residual, frozen(root))

    def solve(multiply: PyTree, b: jax.Array) -> jax.Array:
        return factors.solve_implicitly(lambda x: -multiply(x), -b)

    return jax.lax.custom_root(residual, root, lambda _, y: y, solve)


class Equilibrium(Segment):
    """Takes the first state to the root that was `found`, or to NaN if the search failed."""

    problem: Problem
    found: Found
    report: Report

    @as_called
    def forward(self, y: jax.Array) -> tuple[jax.Array, None, jax.Array]:
        return _forward(self, y), None, y

    @as_called
    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        if y_out_bar is None:
            return saved, None, None
        found = _backward(self, saved, y_out_bar, wanted.parameters.problem)
        y0_bar, problem_bar, _ = checked(self.problem, found[2], "backward", found)
        return saved, y0_bar, Equilibrium(problem_bar, None, None)  # type: ignore[arg-type]


@eqx.filter_jit
def _forward(segment: Equilibrium, y0: jax.Array) -> jax.Array:
    def one(problem: Problem, y0: jax.Array, found: Found) -> jax.Array:
        y = rounded(_root(problem, y0, found), frozen(found.laws.peak))
        return _keeping_laws(y, problem.system.field, found.sensitivity)

    return nan_unless(
        segment.report.status == 0, segment.problem.per_sample(one, y0, segment.found)
    )


@eqx.filter_custom_jvp
def _keeping_laws(y: jax.Array, field: PyTree, sensitivity: Sensitivity) -> jax.Array:
    return y


@_keeping_laws.def_jvp
def _keeping_laws_jvp(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    y, field, sensitivity = primals
    breaks = sensitivity.lacks_tangent(frozen(cotangent_leaves(field, tangents[1])))
    dot = jnp.zeros_like(y) if tangents[0] is None else tangents[0]
    return _keeping_laws(*primals), nan_unless(~breaks, dot)


@eqx.filter_jit
def _backward(
    segment: Equilibrium, y0: jax.Array, bar: jax.Array, trained: PyTree
) -> tuple[jax.Array, Problem, Report]:
    problem, report, moving = segment.problem, segment.report, jax.tree.leaves(trained.system.field)
    breaks = problem.per_sample(lambda _, x: x.lacks_gradient(moving), segment.found.sensitivity)
    status = first_failure(
        select(report.status != 0, UNREPORTED, report.status), (breaks, Status.BROKEN_LAW)
    )
    wanting = Wanting.of(problem, status, bar)
    chosen, fixed = eqx.partition(wanting.lent_problem(), trained)
    y0, found = wanting.lent((y0, segment.found))
    _, pull = jax.vjp(lambda x, y0: eqx.combine(x, fixed).per_sample(_root, y0, found), chosen, y0)
    problem_bar, y0_bar = pull(where(wanting.live, bar, 0))
    y0_bar, problem_bar, status = wanting.finished(y0_bar, problem_bar)
    return y0_bar, problem_bar, report._replace(status=jnp.maximum(status, 0))
