"""What every way of taking the costate back over a smooth piece must do."""

import abc

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import batched_together, select
from adjoint._trees import PyTree

from .._crossings.conditioning import Conditioning
from .._lax.pullback import zeros_for
from .._methods.stepping import Point, Progress
from .._problem.checks import control_checks
from .._problem.status import Status
from .costate_norm import CostateNorm
from .sources import StateSource
from .state import AdjointProblem, AdjointState, Stretch


class Stepper(abc.ABC):
    is_controlled = True
    """Whether it controls the error of the gradient."""

    def __init__(self, adjoint: AdjointProblem, source: StateSource, norm: CostateNorm) -> None:
        self.adjoint, self.source, self.norm = adjoint, source, norm
        self.problem, self.rules = adjoint.problem, adjoint.problem.backward

    @abc.abstractmethod
    def first_sums(self, point: Point, costate: jax.Array) -> PyTree:
        """Its `AdjointState.sums`."""

    @abc.abstractmethod
    def step_back(self, state: AdjointState, stretch: Stretch) -> AdjointState:
        """As far as the floor of the stretch."""

    @abc.abstractmethod
    def gradients(self, sums: PyTree) -> tuple[PyTree, PyTree]:
        """The field's cotangent: this sample's own part, and the part that is a batch's total."""

    @abc.abstractmethod
    def evaluations(self, state: AdjointState) -> jax.Array:
        """Of the field, so far."""

    def take_offsets(self, sums: PyTree) -> tuple[PyTree, PyTree]:
        """The sums with the cotangent of the tables' offsets set to zero, and what it was."""
        raise NotImplementedError

    def begin(
        self, end: Point, conditioning: Conditioning | None, costate: jax.Array, wanted: PyTree
    ) -> AdjointState:
        """At the `end` of the forward pass. A sample that failed, or is not `wanted`, takes no
        step, and one whose crossings are refused fails at once."""
        adjoint, refusal = self.adjoint, 0 if conditioning is None else conditioning.refusal
        status = select((end.progress.status == 0) & wanted, refusal, -1)
        progress = Progress.fresh(self.problem, status)._replace(switches=end.progress.switches)
        bad_cotangent = jnp.isnan(adjoint.weight), Status.COTANGENT_NOT_FINITE
        controls = control_checks(self.rules, self.problem.settings.eps)
        progress, none = progress.failing(*controls, bad_cotangent), jnp.int32(0)
        zero = jnp.zeros_like(adjoint.unit)
        state = AdjointState(end.s, adjoint.ys[-1], costate, none, none, progress, zero, zero, None)
        state = batched_together(state)._replace(sums=self.first_sums(end, costate))
        if self.problem.constraints is None:
            return state
        field = self.problem.system.field
        return state._replace(of_constraints=zeros_for(field, adjoint.trained.field))
