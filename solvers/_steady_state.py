"""`steady_state`, the public call."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
from jax.typing import ArrayLike

from adjoint import sweep
from adjoint._tracing.settings import JaxSettings
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from ._arguments import Request, build_problem, count_samples
from ._flow.samples import frozen
from ._flow.segment import checked
from ._lax.mesh import with_auto_axes
from ._problem.flattening import Flattening
from ._problem.options import Options
from ._problem.system import Functions
from ._steady.search import SAVES, search
from ._steady.segment import Equilibrium

_LARGEST_STATE = 2048


class SteadyState(eqx.Module):
    """What `steady_state` returns. With `batch=True` every array leads with the batch axis."""

    y: PyTree
    """In the form of `y0`. All NaN after a failure."""
    status: jax.Array
    """A `Status`, as an integer."""

    @property
    def ok(self) -> jax.Array:
        """Whether a steady state was found."""
        return self.status == 0


def steady_state(
    f: Callable[[jax.Array, PyTree, PyTree], PyTree],
    y0: PyTree,
    args: PyTree = None,
    *,
    rtol: PyTree = None,
    atol: PyTree = None,
    max_steps: ArrayLike = 20_000,
    throw: bool = True,
    batch: bool = False,
    method: object = "stiff",
) -> SteadyState:
    """The stable state that the solution of `y' = f(t, y, args)` from `y0` settles in.

    It is differentiable, in either mode and to any order, in `y0`, `args` and every array that `f`
    closes over. It depends on `y0` only through the quantities that `f` conserves.

    Args:
        f: As for `solve`, but it must not read `t`.
        y0, args, throw, batch: As for `solve`. The state may have up to 2,048 real entries.
        rtol, atol, method: For the solve that leads to the state, which is then refined until only
            rounding is left. They matter where `y0` is close to the border of two basins.
        max_steps: The most steps of that solve.
    """
    samples = count_samples(y0, SAVES, batch)
    size = sum(Flattening.of(y0, batch).sizes)
    if size > _LARGEST_STATE:
        raise ValueError(
            f"y0 has {size} real entries, and steady_state takes at most {_LARGEST_STATE}, since "
            "it finds all the eigenvalues of the Jacobian. Use solve over a long time, or "
            "batch=True if the entries are separate systems."
        )
    request = Request(
        Functions(f, args),
        SAVES,
        Options(max_step=1.0),
        *(rtol, atol, max_steps, throw),
        method=method,
        samples=samples,
    )
    caller = JaxSettings.current()
    with caller.unchecked():
        return with_auto_axes(functools.partial(_settle, caller), y0, request, batch)


def _settle(caller: JaxSettings, y0: PyTree, request: Request) -> SteadyState:
    problem, flattening, _ = build_problem(request, y0, caller)
    if problem.system.field.primal.structure.reads_time:
        raise ValueError(
            "f reads t, so it may never settle. Give steady_state the field that holds at late "
            "times, and as y0 the state that solve finds once the forcing has ended."
        )
    y = vary(flattening.flatten(y0, problem.settings.batch), varying_axes(problem))
    found, report = search(*frozen((problem, y)))
    root, report = checked(problem, report, "steady-state", (found.root, report))
    y, _ = sweep(Equilibrium(problem, found._replace(root=root), report), y, gradient="forward")
    return SteadyState(flattening.unflatten(y), report.status)
