"""`solve`, the public call."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adjoint._engine.sweep import Gradient
from adjoint._tracing.settings import JaxSettings
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from ._arguments import Request, build_problem, count_samples
from ._fixed.schemes import Scheme
from ._lax.mesh import with_auto_axes
from ._problem.checks import known
from ._problem.options import BackwardProbe, Event, Jumps, Options, Times
from ._problem.system import Functions
from ._run import run
from ._solution import Solution, assemble


def solve(
    f: Callable[[jax.Array, PyTree, PyTree], PyTree],
    y0: PyTree,
    ts: Times,
    args: PyTree = None,
    *,
    rtol: PyTree = None,
    atol: PyTree = None,
    max_steps: ArrayLike = 100_000,
    throw: bool = True,
    jumps: Jumps | None = None,
    events: Event | Sequence[Event] = (),
    batch: bool = False,
    gradient: Literal["continuous", "discrete", "forward"] = "continuous",
    method: object = None,
    options: Options | None = None,
    observe: Callable[[jax.Array, PyTree, PyTree], PyTree] | None = None,
    mass: PyTree = None,
) -> Solution:
    """Solve `y' = f(t, y, args)` from `y0` at `ts[0]`, and save the state at each of `ts`.

    The solution is differentiable in `y0`, `ts`, `args`, the jump times, and every array that
    a function closes over.

    Args:
        f: The vector field. It returns the same structure and shapes as `y0`.
        y0: Any pytree of real or complex arrays.
        ts: Times in increasing or decreasing order. They may repeat. The last may be infinite,
            if an event stops the solve.
        args: Any pytree. It is passed to `f` and to the functions of `jumps` and `events`.
        rtol, atol: Scalars, or pytrees that match `y0`. `rtol` defaults to 1e-7 in float64 and
            1e-4 in float32, or less in a long solve. `atol` defaults to a hundredth of `rtol`'s
            default, times the size of each leaf.
        max_steps: The most steps, accepted or rejected, in each of the two passes.
        throw: Whether a failure raises. If not, it gives a status, and NaN for the solution and
            its gradient, and the program has no host callback.
        jumps: Discontinuities at known times.
        events: Discontinuities, or stops, where a function of the state crosses zero.
        batch: Whether `y0`, and `ts` if it has two axes, lead with a batch axis. The functions
            are written for one sample, and each sample takes its own steps. `PerSample` marks
            arguments and jump times that differ from sample to sample.
        gradient: "continuous" controls the error of the gradient. "discrete" backpropagates
            through the forward steps, with no check that they are short enough for the gradient.
            "forward" is like "continuous", and also allows `jax.jvp` and `jax.jacfwd`.
        method: "dopri5", the default; "dop853", for tight tolerances; "stiff"; "euler",
            "midpoint" or "rk4", with `Options(fixed_step=...)`; or a diffrax solver.
        options: Finer controls, as `Options`.
        observe: A function of `(t, y, args)`, whose results are saved in place of the states.
        mass: A constant real matrix `M`, to solve `M y' = f` by the method "stiff". It is dense or
            sparse, over the flat state; or it is a diagonal, flat or in the form of `y0`. If it is
            singular, the system must have index 1, and the algebraic part of `y0` is only a guess.
    """
    options = Options() if options is None else options
    events = tuple(events) if isinstance(events, Sequence) else (events,)
    _check_type("options", options, Options)
    _check_type("jumps", Jumps(()) if jumps is None else jumps, Jumps)
    for event in events:
        _check_type("An entry of events", event, Event)
    samples = count_samples(y0, ts, batch)
    _check_probe(options.probe, samples)

    given = Functions(f, args, jumps, events, observe, mass=mass)
    request = Request(given, ts, options, rtol, atol, max_steps, throw, gradient, method, samples)
    return solve_request(request, y0)


def solve_request(request: Request, y0: PyTree, scheme: Scheme | None = None) -> Solution:
    caller, ts = JaxSettings.current(), request.ts
    with caller.unchecked():
        solve = functools.partial(_solve, caller, scheme)
        solution = with_auto_axes(solve, y0, request, request.samples is not None)
    ts = jnp.asarray(ts if (values := known(ts)) is None else values, solution.state.t.dtype)
    return dataclasses.replace(solution, ts=ts)


def _solve(caller: JaxSettings, scheme: Scheme | None, y0: PyTree, request: Request) -> Solution:
    problem, flattening, saved = build_problem(request, y0, caller)
    y, options = flattening.flatten(y0, problem.settings.batch), request.options
    y, probe = vary((y, options.probe), varying_axes(problem))
    if problem.system.extend is not None:
        y = problem.per_sample(lambda one, y: one.system.extend(y), y)
    mode: Gradient = "forward" if request.gradient == "forward" else "adjoint"
    steps = [x for x in (options.fixed_step, options.max_step) if x is not None]
    values, summary = run(problem, y, mode, probe, (request.ts, steps), scheme)
    solution = assemble(problem, flattening, saved, values, summary)
    if solution._dense is not None:
        solution._dense.remember(problem, y)
    return solution


def _check_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}. Pass a solvers.{kind.__name__}(...).")


def _check_probe(probe: BackwardProbe | None, samples: int | None) -> None:
    if probe is None:
        return
    _check_type("probe", probe, BackwardProbe)
    shape = () if samples is None else (samples,)
    if probe.steps.shape != shape:
        raise ValueError(
            f"The probe has the shape {probe.steps.shape}. Use BackwardProbe({shape})."
        )
