"""Takes a stretch back from one switch to the one before, and undoes each."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adjoint._tracing.loops import add_at, loop, select
from adjoint._trees import PyTree, add_cotangents

from .._crossings.modes import fold_flips
from .._crossings.switches import SwitchSurfaces
from .._lax.pullback import accumulate, zeros_for
from .._problem.clock import Mode
from .state import AdjointProblem, AdjointState, Stretch, undo_constraints
from .stepper import Stepper


class Switched(NamedTuple):
    """The cells that the costate is in, and what the switches have added to the gradient."""

    cells: jax.Array
    field: PyTree
    tables: tuple[jax.Array, ...]
    """Flat, and each sample's own."""

    @classmethod
    def begin(cls, adjoint: AdjointProblem, mode: Mode | None) -> "Switched | None":
        if mode is None:
            return None
        field = adjoint.problem.system.field
        tables = () if adjoint.offsets is None else field.primal.tables
        flat = tuple(x.ravel() for x in zeros_for(tables, True))
        return cls(mode.cells, zeros_for(field, adjoint.trained.field), flat)


_Carry = tuple[AdjointState, Switched]


def step_back_across(
    stepper: Stepper, state: AdjointState, switched: Switched | None, stretch: Stretch
) -> tuple[AdjointState, Switched | None]:
    if switched is None:
        return stepper.step_back(state, stretch), None
    adjoint, source = stepper.adjoint, stepper.source

    def unfinished(carry: _Carry) -> jax.Array:
        state, switched = carry
        return source.unfinished(state, stretch, switched.cells) & (state.progress.status == 0)

    def advance(carry: _Carry, active: jax.Array) -> _Carry:
        state, switched = carry
        mode, y = source.mode_before(state, stretch, switched.cells)
        cells = select(active, mode.cells, switched.cells)
        crosses, t = jnp.any(cells != switched.cells), stretch.window.time(state.s)
        state = undo_constraints(adjoint, state, t, switched.cells, crosses)
        # Within a steep layer the state keeps its own way, unless it has tangents, which jump.
        resets = (state.astray == 0) | adjoint.problem.norm.has_tangents
        state = state._replace(y=select(resets & crosses, y, state.y))
        state, switched = _undo(adjoint, state, switched, cells)
        floor = select(active, jnp.maximum(stretch.floor, mode.since), state.s)
        part = stretch._replace(window=stretch.window.within(mode), floor=floor)
        state = stepper.step_back(state, part)
        if adjoint.offsets is None:
            return state, switched
        sums, offsets_bar = stepper.take_offsets(state.sums)
        return state._replace(sums=sums), _deposit(adjoint, state, switched, offsets_bar)

    return loop(unfinished, advance, (state, switched))


def field_gradients(
    stepper: Stepper, state: AdjointState, switched: Switched | None, trained: PyTree
) -> tuple[PyTree, PyTree]:
    """`Stepper.gradients`, with the boundary terms and the cotangents of the tables."""
    (own, shared), field = stepper.gradients(state.sums), stepper.problem.system.field
    if state.of_constraints is not None:
        shared = add_cotangents(field, shared, state.of_constraints)
    if switched is None:
        return own, shared
    if stepper.adjoint.offsets is not None:
        rows = zip(switched.tables, field.primal.tables, trained.tables, strict=True)
        tables = tuple(bar.reshape(table.shape) if wanted else None for bar, table, wanted in rows)
        own = dataclasses.replace(own, tables=tables)
    return own, add_cotangents(field, shared, switched.field)


def _undo(
    adjoint: AdjointProblem, state: AdjointState, switched: Switched, cells: jax.Array
) -> _Carry:
    """The costate jumps by the transpose of the boundary term, which adds to the gradient too."""
    problem, after, switched = adjoint.problem, switched.cells, switched._replace(cells=cells)
    if not adjoint.switches_move:
        return state, switched

    def add(totals: PyTree, flip: PyTree, active: jax.Array) -> PyTree:
        sample = (state.y, adjoint.offsets), (adjoint.clock.unbounded(state.s), flip), state.costate
        return accumulate(totals, SwitchSurfaces.undo(problem, adjoint.trained, active, *sample))

    start = switched.field, (state.costate, adjoint.offsets)
    at = problem, state.s, state.y
    total, (costate, offsets_bar) = fold_flips(*at, cells, after, add, start)
    switched = _deposit(adjoint, state, switched._replace(field=total), offsets_bar)
    return state._replace(costate=costate), switched


def _deposit(
    adjoint: AdjointProblem, state: AdjointState, switched: Switched, bar: PyTree
) -> Switched:
    """Add the cotangent of the entries that are read in these cells to that of their tables."""
    if bar is None:
        return switched
    t, field = adjoint.clock.unbounded(state.s), adjoint.problem.system.field.primal
    rows = zip(switched.tables, field.entries_read(t, state.y, switched.cells), bar, strict=True)
    return switched._replace(tables=tuple(add_at(x, at, b.astype(x.dtype)) for x, at, b in rows))
