"""Solving for the algebraic entries, at the start and after a jump, an event or a switch."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from adjoint._tracing.loops import batched_together, loop, select

from .._problem.clock import Mode, Window, cells_of
from .._problem.norm import magnitude
from .._problem.problem import Problem
from .._problem.status import Status, first_failure
from .modes import mode_after_update

_MOST_MODES = 16


class Consistent(NamedTuple):
    y: jax.Array
    mode: Mode | None
    status: jax.Array
    jumped: jax.Array
    """The state with only those changes that are more than its error. The others must not take a
    function that lies on its threshold back across it."""


def consistent(
    problem: Problem, window: Window, s: jax.Array, y: jax.Array, mode: Mode | None
) -> Consistent:
    """The new entries may lie in other cells of the switches, where they are solved for again."""
    start = Consistent(y, mode, jnp.int32(0), y)
    return start if problem.constraints is None else _settled(problem, window, s, start)


@eqx.filter_jit
def _settled(problem: Problem, window: Window, s: jax.Array, start: Consistent) -> Consistent:
    def solved(before: Consistent) -> Consistent:
        t, cells = window.within(before.mode).time(s), cells_of(before.mode)
        y, verdict = problem.system.field.consistent(t, before.y, cells)
        causes = Status.BAD_SPARSITY, Status.FIELD_NOT_FINITE, Status.HIGHER_INDEX
        status = first_failure(
            jnp.int32(0), *zip(verdict, (*causes, Status.INCONSISTENT), strict=True)
        )
        is_far = jnp.abs(y - before.jumped) > 30 * problem.norm.allowed(magnitude(y, before.jumped))
        jumped = jnp.where(is_far, y, before.jumped)
        mode = mode_after_update(problem, s, before.mode, before.jumped, jumped)
        return Consistent(y, mode, status, jumped)

    if start.mode is None:
        return solved(start)

    def again(
        carry: tuple[Consistent, jax.Array], active: jax.Array
    ) -> tuple[Consistent, jax.Array]:
        before, left = carry
        after = solved(before)
        moved = jnp.any(after.mode.cells != before.mode.cells)  # type: ignore[union-attr]
        status = first_failure(after.status, (moved & (left == 1), Status.INCONSISTENT))
        after = after._replace(mode=select(moved, after.mode, before.mode), status=status)
        return select(active, (after, select(moved & (status == 0), left - 1, 0)), carry)

    first = batched_together((start, jnp.int32(_MOST_MODES)))
    return loop(lambda carry: carry[1] > 0, again, first)[0]
