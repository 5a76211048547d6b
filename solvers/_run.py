"""Which segment of the engine solves a problem."""

import equinox as eqx
import jax

from adjoint import sweep
from adjoint._engine.sweep import Gradient
from adjoint._trees import PyTree

from ._compiled import without_threads
from ._fixed import grid
from ._fixed.crossings import Crossings
from ._fixed.march import March
from ._fixed.schemes import RungeKutta, Scheme
from ._flow.samples import following, frozen
from ._flow.segment import Flow
from ._forward.integrate import Values
from ._forward.summary import Summary
from ._problem.options import BackwardProbe
from ._problem.problem import Problem


def run(
    problem: Problem,
    y0: jax.Array,
    gradient: Gradient,
    probe: BackwardProbe | None = None,
    given: tuple[PyTree, PyTree] | None = None,
    scheme: Scheme | None = None,
) -> tuple[Values, Summary]:
    """`given` are the times and the limits on the step, as the user gave them."""
    if not problem.settings.marches:
        return sweep(Flow(problem, probe), y0, gradient=gradient)[1]

    if not (problem.has_breakpoints or problem.switches.size or problem.settings.dense):
        problem = without_threads(problem, "its samples all take the same steps")
        given = given or (problem.start.ts, [grid.step_size(problem)])
        course = grid.Grid.of(problem, scheme or RungeKutta(), *given)
        values, report = sweep(March(problem, course, probe), y0, gradient=gradient)[1]
        return values, grid.summarise(frozen(problem), frozen(report))

    values, summary = Flow(frozen(problem)).run(frozen(y0))[1]
    inputs = jax.tree.leaves(eqx.filter((problem, y0, probe), eqx.is_inexact_array))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in inputs):
        march = March(problem, Crossings(0 if problem.settings.batch else None), probe)
        values = following(values, sweep(march, y0, gradient=gradient)[1][0])
    return values, summary
