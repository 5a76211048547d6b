"""What a backward pass carries from step to step, and how the saves join its costate."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.barrier import barrier
from adjoint._tracing.loops import loop, read, select, write_if
from adjoint._trees import PyTree

from .._algebra.constraints import tied, velocity
from .._lax.progress import show_progress
from .._lax.pullback import accumulate, pull_if
from .._lax.reductions import greatest, largest, total
from .._methods.stepping import Progress
from .._problem.clock import Clock, Window, as_given
from .._problem.norm import SMALL_LEAF
from .._problem.problem import Problem, Save
from .._problem.status import Status
from .influence import Influence


class AdjointProblem(NamedTuple):
    """All that stays the same throughout a backward pass."""

    problem: Problem
    trained: PyTree
    """The system, with a `bool` for each leaf."""
    own: PyTree
    """Likewise, true for each leaf that differs across a batch."""
    ys: jax.Array
    """The saved states, or with an observer the last alone."""
    ys_bar: jax.Array
    unit: jax.Array
    """The size of the largest cotangent. Absolute tolerances are multiples of it."""
    weight: jax.Array
    """Zero if every cotangent is, and NaN if any is not finite."""
    offsets: PyTree
    """The field's `Offsets`, if a table is trained. They stand for it, and `trained` omits it."""
    switches_move: bool
    """Whether any crossing has a boundary term."""
    end: jax.Array | None = None
    """Where the forward pass stopped."""
    cells: jax.Array | None = None
    """Those of the switches, at each save."""

    @property
    def clock(self) -> Clock:
        return self.problem.clock

    @property
    def sizes(self) -> jax.Array:
        """The largest that each entry of the state is, where it was saved."""
        return jnp.max(jnp.abs(self.ys), axis=0)

    @property
    def small_leaf(self) -> int:
        """The largest parameter array whose entries each have a tolerance of their own. A network's
        kinks make noise, which an entry near zero would take many steps to beat."""
        return 0 if self.problem.system.field.primal.structure.has_network_kinks else SMALL_LEAF

    @property
    def follows_time(self) -> bool:
        """Whether the invariant takes the field's derivative in time."""
        structure = self.problem.system.field.primal.structure
        has_one = bool(structure.of_time) and not structure.lacks_time_derivative
        return self.problem.is_checked and has_one

    @classmethod
    def of(
        cls, problem: Problem, trained: PyTree, own: PyTree, ys: jax.Array, bars: list[jax.Array]
    ) -> "AdjointProblem":
        """`bars` are all the cotangents, and the first is that of the saves."""
        sizes = [jnp.abs(x).astype(ys.dtype) for x in bars]
        # This sum cannot overflow.
        weight = sum(total(barrier(jnp.minimum(size, 1) + 0 * size)) for size in sizes)
        weight = problem.agreed(jnp.asarray(weight), jax.lax.psum)
        unit = select(weight == 0, 1, problem.agreed(largest(map(greatest, sizes))))
        field, offsets, moves = problem.system.field.primal, None, True
        if field.switches.size and not problem.norm.has_tangents:
            moves = field.moves_with(trained.field)
            if any(trained.field.tables) and field.constraints is None:
                offsets, untrained = field.blank_offsets(), (False,) * len(field.tables)
                trained = eqx.tree_at(lambda system: system.field.tables, trained, untrained)
        return cls(problem.for_pass(True), trained, own, ys, bars[0], unit, weight, offsets, moves)


class Stretch(NamedTuple):
    """Part of a smooth piece, which the costate is to be taken back over as far as `floor`."""

    window: Window
    floor: jax.Array
    steps: PyTree
    """The tape's `StepBuffer`, if there is one."""
    first_cells: jax.Array | None
    """Those that the piece begins in."""


class AdjointState(NamedTuple):
    """A backward pass between two steps."""

    s: jax.Array
    y: jax.Array
    costate: jax.Array
    unseen: jax.Array
    """How many save times have cotangents that are yet to join the costate."""
    behind: jax.Array
    """The count of the forward step that lies just before `s`."""
    progress: Progress
    drift: jax.Array
    astray: jax.Array
    """The drift that is left in `y`, where it could not be reset to the forward solution."""
    influence: Influence | None
    sums: PyTree = None
    """The stepper's own state, with the parameter integral."""
    observed: PyTree = None
    """The cotangents of an observer, and of the save times if they are trained."""
    of_constraints: PyTree = None
    """The cotangent that the field has got through the algebraic entries of the state."""

    def failing(self, failed: jax.Array, cause: Status) -> "AdjointState":
        return self._replace(progress=self.progress.failing((failed, cause)))


def call_field(field: PyTree, inputs: PyTree, at: tuple[jax.Array, jax.Array | None]) -> jax.Array:
    """The `inputs`, which have cotangents, are the state, the offsets, and the time or `None`."""
    (y, offsets, moving), (t, cells) = inputs, at
    return field(t if moving is None else moving, y, cells, offsets)


def time_cotangent(
    problem: Problem, t: jax.Array, y: jax.Array, bar: jax.Array, cells: jax.Array | None
) -> jax.Array:
    """How fast the loss changes as a state `y`, whose cotangent is `bar`, is carried on in time."""
    product = jnp.sum(bar * velocity(problem.system.field, t, y, cells)).astype(t.dtype)
    return select(jnp.any(bar != 0), product, 0)


def note_influence(
    adjoint: AdjointProblem, before: AdjointState, state: AdjointState
) -> AdjointState:
    """After a step from `before`."""
    if state.influence is None or adjoint.end is None:
        return state
    is_late = before.s >= 0.9 * adjoint.end + 0.1 * adjoint.clock.start
    given = state.costate, state.y, state.y - before.y, before.s - state.s, is_late
    return state._replace(influence=state.influence.after_step(adjoint.problem, *given))


def note_read(state: AdjointState, sizes: jax.Array) -> AdjointState:
    """The loss has added cotangents of these sizes to the costate."""
    influence = state.influence
    return state._replace(influence=influence and influence._replace(read=influence.read + sizes))


def latest_save(adjoint: AdjointProblem, unseen: jax.Array) -> jax.Array:
    """The time of the latest save that is unseen."""
    return select(unseen > 0, read(adjoint.clock.saves, jnp.maximum(unseen - 1, 0)), -jnp.inf)


def _observe(observe: PyTree, point: PyTree, save: Save) -> jax.Array:
    return observe(*point, save)


def save_cotangent(
    adjoint: AdjointProblem,
    observed: PyTree,
    index: jax.Array,
    y: jax.Array,
    due: jax.Array,
    reached: bool = True,
) -> tuple[jax.Array, PyTree]:
    """That of the state `y` from one save, or zero if it is not `due`. And `observed` with it."""
    problem, bar = adjoint.problem, read(adjoint.ys_bar, index)
    if problem.system.observe is None:
        return select(due, bar, 0), None
    t, cells = read((problem.start.ts, adjoint.cells), index)
    save = Save(index, cells, jnp.bool_(reached))
    if not reached:
        # Infinity's stand-in serves only for results that are finite at infinity itself.
        seen = problem.system.observe(as_given(t), y, save)
        bar = select(jnp.isinf(as_given(t)) & ~jnp.isfinite(seen) & (bar != 0), jnp.nan, bar)
    given = problem.system.observe, adjoint.trained.observe, (t, y), save, bar
    part, (t_bar, y_bar) = pull_if(due, problem.settings.batch, _observe, *given)
    times_bar = observed[1]
    if times_bar is not None:
        if reached:
            clock, s = adjoint.clock, read(adjoint.clock.saves, index)
            t_bar += time_cotangent(problem, clock.time_after_jumps(s), y, y_bar, cells)
        times_bar = write_if(due, times_bar, index, t_bar)
    return y_bar, (accumulate(observed[0], part), times_bar)


def absorb_saves(adjoint: AdjointProblem, state: AdjointState) -> AdjointState:
    """The costate jumps by the cotangent of each save at the present time."""

    def add(carry: PyTree, active: jax.Array) -> PyTree:
        unseen = barrier(carry[1] - active)
        bar, observed = save_cotangent(adjoint, carry[2], unseen, state.y, active)
        return carry[0] + bar, unseen, observed

    start = state.costate, state.unseen, state.observed
    costate, unseen, observed = loop(lambda c: latest_save(adjoint, c[1]) >= state.s, add, start)
    state = note_read(state, jnp.abs(costate - state.costate))
    return state._replace(costate=costate, unseen=unseen, observed=observed)


def _tied(field: PyTree, y: jax.Array, at: PyTree) -> jax.Array:
    return tied(field, at[0], y, at[1])


def undo_constraints(
    adjoint: AdjointProblem, state: AdjointState, t: jax.Array, cells: PyTree, due: jax.Array
) -> AdjointState:
    """The algebraic entries are a function of the others, and hand their cotangents on to those."""
    problem = adjoint.problem
    if problem.constraints is None:
        return state
    due &= jnp.any(problem.constraints.of_algebraic(state.costate) != 0)
    given = problem.system.field, adjoint.trained.field, state.y, (t, cells), state.costate
    part, costate = pull_if(due, problem.settings.batch, _tied, *given)
    return state._replace(
        costate=select(due, costate, state.costate),
        of_constraints=accumulate(state.of_constraints, part),
    )


def note_progress(adjoint: AdjointProblem, before: jax.Array, after: jax.Array) -> None:
    if adjoint.problem.settings.progress:
        clock = adjoint.clock
        show_progress("Backward", *(1 - (s - clock.start) / clock.span for s in (before, after)))
