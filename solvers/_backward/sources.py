"""Where the backward pass gets the state from."""

import abc
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import read, select

from .._crossings.modes import mode_before
from .._forward.tape import StepBuffer
from .._lax.reductions import rms
from .._methods.resolution import short_of_pulses
from .._problem.clock import Mode
from .._problem.norm import magnitude, ratio
from .._problem.status import Status, code
from .state import AdjointProblem, AdjointState, Stretch, absorb_saves, latest_save, note_influence

_REACH = 4
"""A step spans at most this many forward steps, so it cannot miss what the forward solve found."""

_STEP_DRIFT = 30
"""A step whose state ends more than this many tolerances from the forward solution is rejected."""

_FREE_DRIFT = 100
"""With no anchors, a drift of this many tolerances, and one more for each step, is a failure."""


JudgeReset = Callable[[jax.Array, jax.Array], tuple[jax.Array | bool, jax.Array | bool]]
"""`Invariant.judge_reset`, given the forward solution and the drift from it."""


class Arrival(NamedTuple):
    state: AdjointState
    """With the `y` that the next step starts from."""
    errors: tuple[jax.Array, ...] = ()
    is_lost: jax.Array | bool = False


class StateSource(abc.ABC):
    def __init__(self, adjoint: AdjointProblem) -> None:
        self.adjoint, self.problem = adjoint, adjoint.problem

    @abc.abstractmethod
    def mode_before(
        self, state: AdjointState, stretch: Stretch, cells: jax.Array
    ) -> tuple[Mode, jax.Array]:
        """The mode that led into `cells`, and the state as it was before any crossing here."""

    def unfinished(self, state: AdjointState, stretch: Stretch, cells: jax.Array) -> jax.Array:
        """Whether any of a stretch with switches remains."""
        return state.s > stretch.floor

    @abc.abstractmethod
    def within_reach(self, state: AdjointState, stretch: Stretch, s: jax.Array) -> jax.Array:
        """`s`, or a later time if one step may not go back so far."""

    def local_error(self, before: jax.Array, after: jax.Array, error: jax.Array) -> list[jax.Array]:
        """The ratio of a step's error in the state, if that is kept."""
        return []

    def arrive(
        self, state: AdjointState, moved: AdjointState, stretch: Stretch, judge: JudgeReset
    ) -> Arrival:
        return Arrival(moved)

    def after_step(self, before: AdjointState, state: AdjointState) -> AdjointState:
        return absorb_saves(self.adjoint, note_influence(self.adjoint, before, state))

    def restore(self, state: AdjointState, y: jax.Array, due: jax.Array) -> AdjointState:
        """Where the forward pass kept the state `y`."""
        return state

    def cause_of_failure(self, state: AdjointState) -> jax.Array:
        return state.progress.status


class Taped(StateSource):
    """The state is interpolated from the forward steps."""

    def mode_before(
        self, state: AdjointState, stretch: Stretch, cells: jax.Array
    ) -> tuple[Mode, jax.Array]:
        step = stretch.steps.at(stretch.steps.held(state.behind))
        method = self.problem.forward.method
        return step.mode, method.interpolate(step.curve, step.start, step.end, state.s)

    def within_reach(self, state: AdjointState, stretch: Stretch, s: jax.Array) -> jax.Array:
        return jnp.maximum(s, _starts(stretch.steps, state.behind)[-1])

    def state_at(self, steps: StepBuffer, index: jax.Array, s: jax.Array) -> jax.Array:
        """Within reach of the step that has this `index`."""
        step = steps.at(steps.held(index - _count(start > s for start in _starts(steps, index))))
        return self.problem.forward.method.interpolate(step.curve, step.start, step.end, s)

    def arrive(
        self, state: AdjointState, moved: AdjointState, stretch: Stretch, judge: JudgeReset
    ) -> Arrival:
        passed = _count(start >= moved.s for start in _starts(stretch.steps, state.behind))
        y = barrier(self.state_at(stretch.steps, state.behind, moved.s))
        return Arrival(moved._replace(y=y, behind=state.behind - passed))


class CorrectedByTape(Taped):
    """The state is solved backward within each step, and then the forward solution is put back.

    A step that drifted is rejected, so the parameter integral never has to be undone.
    """

    def arrive(
        self, state: AdjointState, moved: AdjointState, stretch: Stretch, judge: JudgeReset
    ) -> Arrival:
        taped = super().arrive(state, moved, stretch, judge).state
        drift = self.problem.norm.ratio(moved.y - taped.y, magnitude(state.y, taped.y))
        keeps, is_lost = judge(taped.y, drift)
        y, astray = select(keeps, (moved.y, drift), (taped.y, 0))
        taped = taped._replace(y=y, astray=astray, drift=jnp.maximum(state.drift, drift))
        return Arrival(taped, ((drift - state.astray) / _STEP_DRIFT,), is_lost)


class _Untaped(StateSource):
    """With no tape all switches are predicted, which works as well backward."""

    def mode_before(
        self, state: AdjointState, stretch: Stretch, cells: jax.Array
    ) -> tuple[Mode, jax.Array]:
        first = stretch.floor, stretch.first_cells
        return mode_before(self.problem, state.s, state.y, cells, *first)

    def within_reach(self, state: AdjointState, stretch: Stretch, s: jax.Array) -> jax.Array:
        h = short_of_pulses(self.problem, stretch.window, state.s, s - state.s)
        return select(h == s - state.s, s, state.s + h)

    def unfinished(self, state: AdjointState, stretch: Stretch, cells: jax.Array) -> jax.Array:
        return (state.s > stretch.floor) | jnp.any(cells != stretch.first_cells)


class SolvedBackward(_Untaped):
    """The classic adjoint, whose state is checked and put back only where the solve saved it."""

    def local_error(self, before: jax.Array, after: jax.Array, error: jax.Array) -> list[jax.Array]:
        return [self.problem.norm.ratio(error, magnitude(before, after))]

    def after_step(self, before: AdjointState, state: AdjointState) -> AdjointState:
        at_save = (state.s < before.s) & (latest_save(self.adjoint, state.unseen) >= state.s)
        saved = read(self.adjoint.ys, jnp.maximum(state.unseen - 1, 0))
        return super().after_step(before, self.restore(state, saved, at_save))

    def restore(self, state: AdjointState, y: jax.Array, due: jax.Array) -> AdjointState:
        # Errors gather over many steps, so an entry that is passing through zero is measured
        # against the rest of its leaf.
        norm = self.problem.norm
        typical = jnp.concatenate([jnp.full(b - a, rms(y[a:b])) for a, b in norm.leaves])
        size = jnp.maximum(jnp.abs(y), jnp.pad(typical, (0, y.size - typical.size)))
        drift = select(due, self.problem.agreed_error(norm.ratio(state.y - y, size)), 0)
        too_far = ~(drift <= _FREE_DRIFT + state.progress.steps)
        return state._replace(
            y=select(due, y, state.y),
            drift=jnp.maximum(state.drift, drift),
            progress=state.progress.failing((too_far, Status.DRIFT)),
        )

    def cause_of_failure(self, state: AdjointState) -> jax.Array:
        status, largest = state.progress.status, jnp.max(jnp.abs(self.adjoint.ys))
        escaped = (status > 0) & (jnp.max(jnp.abs(state.y)) > 1e3 * largest)
        return select(escaped, code(Status.DRIFT), status)


class Rebuilt(_Untaped):
    """A flow that preserves the norm is as stable backward as forward, so needs no saved state."""

    def local_error(self, before: jax.Array, after: jax.Array, error: jax.Array) -> list[jax.Array]:
        return [ratio(error, jnp.min(self.problem.forward.atol))]

    def after_step(self, before: AdjointState, state: AdjointState) -> AdjointState:
        return state


def _starts(steps: StepBuffer, index: jax.Array) -> list[jax.Array]:
    """The starts of the forward steps within reach, latest first."""
    return [steps.start_of(steps.held(index - back)) for back in range(_REACH)]


def _count(flags: Iterable[jax.Array]) -> jax.Array:
    return sum((flag.astype(jnp.int32) for flag in flags), jnp.int32(0))
