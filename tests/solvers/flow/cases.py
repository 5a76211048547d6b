"""A contract case for each segment of the solvers, against closed forms."""

import jax.numpy as jnp

from adjoint._engine.combinators import Chain
from adjoint._tracing.settings import JaxSettings
from adjoint.solvers import Options
from adjoint.solvers._arguments import Request, build_problem
from adjoint.solvers._flow.segment import Flow
from adjoint.solvers._interval import interval_segment
from adjoint.solvers._problem.system import Functions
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


CASES = [flow, interval_in_a_chain]
