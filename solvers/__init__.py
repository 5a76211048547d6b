"""Ordinary differential equations, with gradients that are right or say why not."""

from adjoint._old_pickles import restore_solution_names as _restore_solution_names
from adjoint._pickling import publish as _publish

from . import _pickling  # noqa: F401
from ._info import backend_info
from ._odeint import odeint
from ._problem.options import BackwardProbe, Event, Jumps, Options, PerSample, SolverState
from ._problem.status import SolveError, Status
from ._sde import solve_sde
from ._solution import Solution
from ._solve import solve
from ._steady_state import SteadyState, steady_state

__all__ = [
    "BackwardProbe",
    "Event",
    "Jumps",
    "Options",
    "PerSample",
    "Solution",
    "SolveError",
    "SolverState",
    "Status",
    "SteadyState",
    "backend_info",
    "odeint",
    "solve",
    "solve_sde",
    "steady_state",
]

_publish(globals())
_restore_solution_names()
