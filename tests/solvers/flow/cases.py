"""A contract case for each segment of the solvers, against closed forms."""

import jax.numpy as jnp
import numpy as np

from adjoint._engine.combinators import Chain
from adjoint._tracing.settings import JaxSettings
from adjoint.solvers import Options
from adjoint.solvers._arguments import Request, build_problem
from adjoint.solvers._fixed.grid import Grid
from adjoint.solvers._fixed.march import March
from adjoint.solvers._fixed.schemes import RungeKutta
from adjoint.solvers._flow.samples import frozen
from adjoint.solvers._flow.segment import Flow
from adjoint.solvers._interval import interval_segment
from adjoint.solvers._problem.system import Functions
from adjoint.solvers._steady.search import SAVES, search
from adjoint.solvers._steady.segment import Equilibrium
from tests.engine.contract import Case
from tests.engine.segments import Reversible

TIGHT = {"rtol": 1e-10, "atol": 1e-12}


class _SavedStates(Flow):
    """A flow that shows only the floats which have a closed form."""

    def run(self, y):
        y, (values, _) = Flow.run(self, y)
        return y, (values, None)

    def forward(self, y):
        y, (values, _), saved = Flow.forward(self, y)
        return y, (values, None), saved

    def backward(self, *args):
        y, y_bar, bar = Flow.backward(self, *args)
        return y, y_bar, bar and _SavedStates(bar.problem, bar.probe)


def flow():
    y0 = jnp.array([0.3, -0.2])

    def build(p):
        rate, ts = p
        functions = Functions(lambda t, y, rate: -rate * t * y, rate)
        request = Request(functions, ts, Options(), max_steps=1000, throw=True, **TIGHT)
        problem, *_ = build_problem(request, y0, JaxSettings.current())
        return _SavedStates(problem)

    def reference(p, y):
        rate, ts = p
        ys = y[None] * jnp.exp(-rate * (ts**2 - ts[0] ** 2) / 2)[:, None]
        return ys[-1], ys

    return Case(
        build, reference, (jnp.array(0.7), jnp.array([0.2, 0.5, 1.3])), y0, 1e-8, rebuilds=False
    )


def interval_in_a_chain():
    y0, levels = jnp.array([0.6 + 0.1j, -0.2j]), jnp.array([1.0, -2.0])

    def turn(y, angle):
        return y * jnp.exp(1j * angle)

    def build(p):
        drive, captured, t0, t1 = p
        pulse = interval_segment(
            lambda t, y, a: -1j * (a * t + captured) * levels * y, y0, t0, t1, drive, **TIGHT
        )
        return Chain((Reversible(turn, drive, inverse=lambda y, a: turn(y, -a)), pulse))

    def reference(p, y):
        drive, captured, t0, t1 = p
        return turn(y, drive - levels * (drive * (t1**2 - t0**2) / 2 + captured * (t1 - t0)))

    return Case(build, reference, tuple(jnp.array([0.7, 0.4, 1.5, 0.25])), y0, 1e-8)


class _FixedSteps(March):
    """Likewise."""

    def _solve(self, y, keep):
        y, (values, _), saved = March._solve(self, y, keep)
        return y, (values, None), saved

    def backward(self, *args):
        y, y_bar, bar = March.backward(self, *args)
        return y, y_bar, bar and _FixedSteps(bar.problem, bar.course, bar.probe)


def march():
    y0, ts = jnp.array([0.3, -0.2]), np.array([0, 0.5, 2.5])

    def build(rate):
        options = Options(fixed_step=0.25, anchors=4)
        request = Request(Functions(lambda t, y, k: -k * y, rate), ts, options, method="euler")
        problem, *_ = build_problem(request, y0, JaxSettings.current())
        return _FixedSteps(problem, Grid.of(problem, RungeKutta(), ts, [0.25]))

    def reference(rate, y):
        ys = y[None] * (1 - rate / 4) ** (4 * ts)[:, None]
        return ys[-1], ys

    return Case(build, reference, jnp.array(0.7), y0, rebuilds=False)


def equilibrium():
    """Its root is given, and depends on the state that it was found from."""
    y0 = jnp.array([0.3, 0.9])

    def build(p):
        rate, start = p
        functions = Functions(lambda t, y, k: (y[1] - k * y[0]) * np.array([1, -1]), rate)
        request = Request(functions, SAVES, Options(max_step=1.0), method="stiff")
        problem, *_ = build_problem(request, y0, JaxSettings.current())
        return Equilibrium(problem, *search(*frozen((problem, start))))

    def reference(p, y):
        return y.sum() * jnp.stack([1, p[0]]) / (1 + p[0])

    return Case(build, reference, (jnp.array(0.7), y0), y0, rebuilds=False)


CASES = [flow, interval_in_a_chain, march]
SLOW_CASES = [equilibrium]
