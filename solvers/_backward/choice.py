"""Which backward pass a problem gets."""

import dataclasses
from typing import NamedTuple

import jax

from .._compiled import obstacle_to_threads
from .._methods.explicit import Explicit
from .._problem.problem import Problem
from .continuous import Augmented
from .costate_norm import CostateNorm, ShardedCostateNorm
from .costate_only import CostateOnly, ImplicitCostate
from .discrete import Discrete, ExplicitDiscrete
from .multipliers import ConstrainedCostate
from .reuse import StepReuse
from .sources import CorrectedByTape, SolvedBackward, StateSource, Taped
from .state import AdjointProblem
from .stepper import Stepper

_MANY_SAVES = 64
"""On a GPU a reused step launches twice as much as a continuous one, and must replace several."""


class BackwardPass(NamedTuple):
    source: type[StateSource]
    stepper: type[Stepper]
    norm: type[CostateNorm] = CostateNorm

    @property
    def is_controlled(self) -> bool:
        return self.stepper.is_controlled

    def __call__(self, adjoint: AdjointProblem) -> Stepper:
        return self.stepper(adjoint, self.source(adjoint), self.norm(adjoint))


def with_backward_pass(problem: Problem, discrete: bool = False, reuses: bool = False) -> Problem:
    """`reuses` allows the forward steps to be tried first."""
    if discrete:
        is_explicit = isinstance(problem.forward.method, Explicit)
        chosen = BackwardPass(Taped, ExplicitDiscrete if is_explicit else Discrete)
    else:
        chosen = _continuous(problem, reuses and _can_reuse_steps(problem))
    settings = dataclasses.replace(problem.settings, backward_pass=chosen)
    return dataclasses.replace(problem, settings=settings)


def _continuous(problem: Problem, reuses: bool) -> BackwardPass:
    norm = ShardedCostateNorm if problem.settings.split_over else CostateNorm
    methods = problem.forward.method, problem.backward.method
    if not problem.settings.anchors:
        return BackwardPass(SolvedBackward, Augmented, norm)
    # Only explicit methods in both passes suggest that the state can be solved backward.
    if all(isinstance(method, Explicit) for method in methods):
        return BackwardPass(CorrectedByTape, StepReuse if reuses else Augmented, norm)
    if problem.constraints is not None:
        return BackwardPass(Taped, ConstrainedCostate, norm)
    return BackwardPass(Taped, ImplicitCostate if methods[1].implicit else CostateOnly, norm)


def _can_reuse_steps(problem: Problem) -> bool:
    """Whether the error of the costate on the forward steps can be estimated, at a fair cost."""
    method, field = problem.forward.method, problem.system.field.primal
    has_cheap_steps = jax.default_backend() == "cpu" or obstacle_to_threads(problem) is None
    return (
        # Two estimates combine in a way that is not linear.
        isinstance(method, Explicit)
        and len(method.tableau.estimates) == 1
        and field.structure.nonlinearities is not None
        # A stage's cotangent is scaled by the step, and with its error would underflow unseen.
        and not field.uses_float16
        and (has_cheap_steps or problem.start.ts.shape[-1] >= _MANY_SAVES)
    )
