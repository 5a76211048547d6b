"""What `solve` returns."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adjoint._tracing.settings import JaxSettings
from adjoint._trees import PyTree

from ._dense import Dense
from ._forward.integrate import Values
from ._forward.summary import Summary
from ._problem.flattening import Flattening
from ._problem.options import SolverState
from ._problem.problem import Problem


class Stats(eqx.Module):
    """The work of the forward pass. A `BackwardProbe` reports on the backward pass."""

    steps: jax.Array
    """Accepted steps."""
    rejected: jax.Array
    evaluations: jax.Array
    """Of the field. For a diffrax method this counts stages, and not Newton iterations."""
    events: jax.Array
    stiff: jax.Array
    """Whether stability, not accuracy, limited most of the default method's last steps."""


class Solution(eqx.Module):
    """With `batch=True` every array leads with the batch axis, but `ts` is as it was given."""

    ts: jax.Array
    ys: PyTree
    """The state at each of `ts`, or what was observed of it, after any jump or event there. All NaN
    after a failure."""
    status: jax.Array
    """A `Status`, as an integer."""
    stats: Stats
    reached: jax.Array
    """Which of `ts` the solve got to. After a stopping event the others hold the final state."""
    event_times: jax.Array
    """The times of the events that fired, in order, and then NaN."""
    event_indices: jax.Array
    """The place in `events` of each that fired, and then -1."""
    state: SolverState
    _dense: Dense | None
    _layout: Flattening = eqx.field(static=True)

    @property
    def ok(self) -> jax.Array:
        return self.status == 0

    def evaluate(self, t: ArrayLike) -> PyTree:
        """The state at a time or an array of times, from `Options(dense=...)`; NaN outside `ts`.

        A derivative in the inputs of the solve costs one more solve, with `t` as its save times.
        For that, call this in the function that calls `solve`.
        """
        if self._dense is None:
            raise ValueError("This solution kept no dense output. Pass Options(dense=True).")
        t = jnp.asarray(t, self._dense.end.dtype)

        with JaxSettings.current().unchecked():
            return self._layout.unflatten(self._dense.evaluate(t))


@eqx.filter_jit
def assemble(
    problem: Problem, flattening: Flattening, saved: Flattening, values: Values, summary: Summary
) -> Solution:
    report, times, indices = summary.report, values.event_times, summary.event_indices
    end, y_end = (
        jnp.broadcast_to(problem.start.ts[..., -1], report.status.shape),
        values.states[..., -1, :],
    )
    if times is None or indices is None:
        times = jnp.zeros((*end.shape, 0), end.dtype)
        indices = jnp.zeros(times.shape, jnp.int32)
    else:
        stopping = (indices >= 0) & jnp.array(problem.system.stops)[indices]
        end = jnp.where(stopping.any(-1), jnp.where(stopping, times, 0).sum(-1), end)
    dense = None
    if summary.dense is not None:
        window = problem.per_sample(lambda problem: problem.clock.whole)
        dense = Dense(
            *jax.lax.stop_gradient((summary.dense, window, end)), y_end, problem.forward.method
        )
    events = jnp.sum(indices >= 0, axis=-1, dtype=jnp.int32)
    return Solution(
        ts=problem.start.ts,
        ys=saved.unflatten(values.ys),
        status=report.status,
        stats=Stats(report.steps, report.rejected, report.evaluations, events, report.stiff),
        reached=summary.reached,
        event_times=times,
        event_indices=indices,
        state=SolverState(
            end,
            flattening.unflatten(y_end),
            jax.lax.stop_gradient(summary.step),
            *summary.unfinished,
        ),
        _dense=dense,
        _layout=flattening,
    )
