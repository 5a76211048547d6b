"""From the arguments of `solve` to a `Problem`, refusing at once whatever is visibly wrong."""

import dataclasses
import functools
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from adjoint._tracing.settings import JaxSettings
from adjoint._tracing.varying import vary, varying_axes
from adjoint._trees import PyTree

from ._backward.choice import with_backward_pass
from ._compiled import obstacle_to_threads
from ._lax.tuning import tuning
from ._methods.diffrax import Diffrax
from ._methods.explicit import Explicit, Polynomial
from ._methods.rosenbrock import Rosenbrock
from ._methods.tableaux import DOP853, EULER, MIDPOINT, RK4
from ._problem.checks import check_controls, known, require
from ._problem.clock import make_clock, never
from ._problem.flattening import Flattening
from ._problem.matrices import MassForm, mass_form, pattern_of
from ._problem.method import Control, Method
from ._problem.options import Options, PerSample, Times, is_per_sample, unmarked
from ._problem.problem import Problem, Settings, Start
from ._problem.system import Functions, trace_system
from ._times import checked_times

GRADIENTS = "continuous", "discrete", "forward"
METHODS: dict[str, Method] = {
    "dopri5": Explicit(),
    "dop853": Explicit(DOP853),
    "stiff": Rosenbrock(),
    "euler": Explicit(EULER),
    "midpoint": Explicit(MIDPOINT),
    "rk4": Explicit(RK4),
}

_ANCHOR_BYTES = 2**20
_STATES_PER_ANCHOR = 9
_THREAD_ANCHORS = 128
"""A `vmap` may give this tape to a million samples, unseen."""
_CHECKPOINTS = (2**24, 1024), (2**28, 256), (2**62, 64)
"""Of fixed steps: up to so many states, if they fit in so many bytes."""
_DENSE_STEPS = 4096


class Request(NamedTuple):
    """The arguments of `solve`, but for the state."""

    functions: Functions
    ts: Times
    options: Options
    rtol: PyTree = None
    atol: PyTree = None
    max_steps: ArrayLike = 100_000
    throw: bool = False
    gradient: str = "continuous"
    method: object = None
    samples: int | None = None


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} is {value!r}. Give an integer of at least {least}.")
    return operator.index(value)


def count_samples(y0: PyTree, ts: Times, batch: bool) -> int | None:
    if any(map(is_per_sample, jax.tree.leaves((y0, ts), is_leaf=is_per_sample))):
        raise TypeError(
            "PerSample marks only args, jump times and mass. With batch=True, y0 leads with the "
            "batch axis, and ts may, with no mark."
        )
    if not batch:
        return None
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(y0) if eqx.is_array_like(leaf)]
    lengths = {shape[:1] for shape in shapes}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            f"With batch=True, y0 has the shapes {shapes}. Each must lead with the same batch "
            "axis, of at least one sample."
        )
    return lengths.pop()[0]


def _step_limit(name: str, limit: ArrayLike) -> PyTree:
    require(name, limit, lambda n: n >= 1, "Allow at least one step.")
    value = known(limit)
    return limit if value is None else np.int32(min(float(value), 2**31 - 1))


def _takes_only_fixed_steps(method: object) -> bool:
    return isinstance(method, Explicit) and not method.estimates_error


def _method(solver: object, name: str, flattening: Flattening, request: Request) -> Method:
    options, form = request.options, request.functions.mass_form
    if isinstance(solver, str) and solver not in METHODS:
        raise ValueError(
            f"{name} is {solver!r}. Choose from {', '.join(map(repr, METHODS))}, or pass a diffrax "
            "solver."
        )
    method = METHODS[solver] if isinstance(solver, str) else solver
    if form is not None and not isinstance(method, Rosenbrock):
        raise ValueError(f'{name} is {solver!r}, which takes no mass. Use "stiff".')
    if form is not None and form.constraints is not None:
        return Rosenbrock(form.constraints.pattern, form.constraints)
    if isinstance(method, Rosenbrock) and options.sparsity is not None:
        return Rosenbrock(pattern_of(options.sparsity, flattening))
    if _takes_only_fixed_steps(method) and options.fixed_step is None:
        raise ValueError(
            f"{name}={solver!r} has no error estimate, so it cannot choose its steps. Pass "
            'Options(fixed_step=...), or use an adaptive method such as "dopri5".'
        )
    if isinstance(method, Method):
        return method
    return Diffrax.checked(method, options.fixed_step is None, name)


def _for_vector(tolerance: jax.Array, form: MassForm | None) -> jax.Array:
    """What a mass adds to the vector follows from the state, and gets its loosest tolerance."""
    if form is None or not form.is_extended or not tolerance.ndim:
        return tolerance
    return jnp.append(tolerance, jnp.full_like(tolerance, tolerance.max()))


def _controls(request: Request, flattening: Flattening, time_dtype: DTypeLike) -> list[Control]:
    """For the forward pass and the backward one."""
    options, single = request.options, flattening.eps > 1e-10
    rtol = (1e-4 if single else 1e-7) if request.rtol is None else request.rtol
    atol = (1e-6 if single else 1e-9) if request.atol is None else request.atol
    check_controls(vars(options) | {"rtol": rtol, "atol": atol}, flattening.eps)
    form, method = request.functions.mass_form, request.method
    if method is None:
        method = "dopri5" if form is None else "stiff"

    def number(value: Any, dtype: DTypeLike) -> PyTree:
        return value if value is None or isinstance(value, float) else jnp.asarray(value, dtype)

    forward = Control(
        method=_method(method, "method", flattening, request),
        rtol=_for_vector(flattening.spread(rtol, "rtol"), form),
        atol=_for_vector(flattening.spread(atol, "atol"), form),
        max_steps=_step_limit("max_steps", request.max_steps),
        max_step=number(options.max_step, time_dtype),
        fixed_step=number(options.fixed_step, time_dtype),
        safety=number(options.safety, flattening.dtype),
        growth=number(options.growth, flattening.dtype),
        shrink=number(options.shrink, flattening.dtype),
    )
    changes = _backward_tolerances(forward, options, flattening)
    if options.backward_method is not None:
        changes["method"] = _method(options.backward_method, "backward_method", flattening, request)
    if options.backward_max_steps is not None:
        changes["max_steps"] = _step_limit("backward_max_steps", options.backward_max_steps)
    return [forward, dataclasses.replace(forward, **changes)]


def _backward_tolerances(forward: Control, options: Options, flattening: Flattening) -> dict:
    """The forward `atol` is in the units of the state, which mean nothing to the costate."""
    rtol, atol = options.backward_rtol, options.backward_atol
    for name, value in ("backward_rtol", rtol), ("backward_atol", atol):
        if value is not None and (isinstance(value, dict | list | tuple) or np.ndim(value)):
            raise ValueError(f"{name} is {value!r}. Give one number.")
    if rtol is None:
        given = jnp.where(forward.rtol > 0, forward.rtol, jnp.minimum(forward.atol, 1e-3))
        rtol = jnp.maximum(jnp.min(given), 4 * flattening.eps)
    rtol = jnp.asarray(rtol, flattening.dtype)
    return {"rtol": rtol, "atol": rtol / 10 if atol is None else jnp.asarray(atol, rtol.dtype)}


def _with_anchors(problem: Problem, request: Request, flattening: Flattening) -> Problem:
    state_bytes = problem.norm.state_size * flattening.dtype.itemsize * (request.samples or 1)
    anchors = min(max(_ANCHOR_BYTES // (_STATES_PER_ANCHOR * state_bytes), 16), 256)
    if request.options.anchors is not None:
        anchors = _count("anchors", request.options.anchors, 0)
    elif problem.settings.marches:
        anchors = max(min(budget // state_bytes, most) for budget, most in _CHECKPOINTS)
    elif obstacle_to_threads(problem) is None:
        # A thread reuses a long stretch of forward steps far more often than a short one.
        most = tuning().threads_tape_bytes // (_STATES_PER_ANCHOR * state_bytes)
        anchors = min(max(most, 16), _THREAD_ANCHORS)
    limit = known(request.max_steps)
    replays = anchors > 0 and (limit is None or bool(limit > anchors))
    settings = dataclasses.replace(problem.settings, anchors=anchors, replays=replays)
    return dataclasses.replace(problem, settings=settings).taping_switches()


def _backward_controls(options: Options) -> list[str]:
    """Those that the caller has set, which speak of a backward solve with steps of its own."""
    names = "backward_method", "backward_max_steps", "backward_rtol", "backward_atol"
    given = [name for name in names if getattr(options, name) is not None]
    return given + ["seminorm"] * options.seminorm


def _check_combination(request: Request, method: Method) -> None:
    gradient, options, observes = request.gradient, request.options, request.functions.observe
    if gradient not in GRADIENTS:
        raise ValueError(f"gradient is {gradient!r}. Choose from {str(GRADIENTS)[1:-1]}.")
    if options.backend not in ("auto", "native", "xla"):
        raise ValueError(f'backend is {options.backend!r}. Choose from "auto", "native" and "xla".')
    if options.anchors == 0 and (
        observes is not None
        or options.backward_method is not None
        or not isinstance(method, Explicit)
    ):
        raise ValueError(
            "anchors=0 solves the state backward, which only an explicit method of ours does, and "
            "checks it against saved states. Keep some anchors, or leave out the method or observe."
        )
    if options.sparsity and not (
        isinstance(method, Rosenbrock) or options.backward_method == "stiff"
    ):
        raise ValueError(
            'Only method="stiff" uses Options(sparsity=...). Pass that, or leave it out.'
        )
    if gradient != "discrete":
        return
    clashes = _backward_controls(options) + ["anchors=0"] * (options.anchors == 0)
    clashes += ["a diffrax method"] * (not isinstance(method, Polynomial))
    if clashes:
        raise ValueError(
            f"gradient={gradient!r} does not combine with {' or '.join(clashes)}. "
            "Use gradient='continuous', or leave that out."
        )


def _start(request: Request, ts: jax.Array, values: np.ndarray | None) -> Start:
    jumps, options, samples = request.functions.jumps, request.options, request.samples
    jump_times: PyTree = None
    if jumps is not None and jnp.asarray(given := unmarked(jumps.times)).size:
        jump_times = known(given)
        if jump_times is None:
            jump_times = jax.lax.stop_gradient(jnp.asarray(given))
        leading = (samples,) * is_per_sample(jumps.times)
        jump_times = jump_times.astype(ts.dtype).reshape(*leading, -1)
    shape = () if samples is None else (samples,)

    def each(value: Any, name: str) -> jax.Array:
        if np.shape(value) not in ((), shape):
            raise ValueError(f"{name} has the shape {np.shape(value)}, not {shape}.")
        return jnp.broadcast_to(jnp.asarray(value, ts.dtype), shape)

    step, resume = options.first_step, options.resume
    if step is None and resume is not None:
        step = resume.step
    seam = pending = None
    if resume is not None:
        time = each(resume.t, "The time of the resumed state")
        seam = jnp.where(resume.jumped, time, never(ts))
        expected = *shape, len(request.functions.events)
        if resume.pending is not None and jnp.shape(resume.pending) == expected:
            pending = jnp.asarray(resume.pending)
    clock = make_clock(jax.lax.stop_gradient(ts) if values is None else values, jump_times)
    return Start(ts, clock, None if step is None else each(step, "The first step"), seam, pending)


def _checked_marks(tree: PyTree, samples: int | None) -> PyTree:
    """With an array for each list of numbers in a `PerSample`."""

    def is_numbers(node: object) -> bool:
        return isinstance(node, list) and all(
            isinstance(x, int | float) for x in jax.tree.leaves(node)
        )

    def checked(node: PyTree) -> PyTree:
        if not is_per_sample(node):
            return node
        if samples is None:
            raise ValueError("PerSample marks what differs across a batch. Pass batch=True.")
        own = jax.tree.map(
            lambda x: np.array(x) if is_numbers(x) else x, node.tree, is_leaf=is_numbers
        )
        for leaf in filter(eqx.is_array_like, jax.tree.leaves(own)):
            if np.shape(leaf)[:1] != (samples,):
                raise ValueError(
                    f"A PerSample holds the shape {np.shape(leaf)}, but y0 has {samples} samples. "
                    "Lead each array with that axis, and leave shared ones outside the mark."
                )
        return PerSample(unmarked(own))

    has_marks = any(map(is_per_sample, jax.tree.leaves(tree, is_leaf=is_per_sample)))
    return jax.tree.map(checked, tree, is_leaf=is_per_sample) if has_marks else tree


def build_problem(
    request: Request,
    y0: PyTree,
    caller: JaxSettings,
    split_over: tuple[Hashable, ...] = (),
    is_linear: bool = False,
) -> tuple[Problem, Flattening, Flattening]:
    """Also the flattenings of the state, and of what is saved."""
    options, samples, discrete = request.options, request.samples, request.gradient == "discrete"
    flattening, given = Flattening.of(y0, samples is not None), request.functions
    args, jumps, mass = _checked_marks((given.args, given.jumps, given.mass), samples)
    given, events = given._replace(args=args, jumps=jumps, mass=mass), given.events
    leaves = tuple((start, stop) for start, stop in flattening.bounds if stop > start)
    if mass is not None:
        pattern = None if options.sparsity is None else pattern_of(options.sparsity, flattening)
        form, size = mass_form(mass, flattening, pattern), leaves[-1][1]
        given = given._replace(mass=None if form.known else mass, mass_form=form)
        leaves += tuple((start + size, stop + size) for start, stop in leaves) * form.is_extended
    request = request._replace(functions=given)
    may_stop = any(event.update is None for event in events)
    ts, values = checked_times(request.ts, jumps, flattening, samples, may_stop)
    forward, backward = _controls(request, flattening, ts.dtype)
    _check_combination(request, forward.method)
    max_events = _count("max_events", options.max_events, 1)
    if all(event.update is None for event in events):
        max_events = min(len(events), 1)
    reuses = not _backward_controls(options)
    is_exact = options.fixed_step is not None and reuses and options.anchors != 0
    settings = Settings(
        leaves=leaves,
        eps=flattening.eps,
        max_events=max_events,
        dense=_DENSE_STEPS if options.dense is True else _count("dense", options.dense, 0),
        seminorm=options.seminorm,
        probed=options.probe is not None,
        samples=samples,
        throw=bool(request.throw),
        jax=caller,
        marches=is_exact and _takes_only_fixed_steps(forward.method),
        progress=options.progress,
        backend=options.backend,
        scales_atol=request.atol is None,
        has_default_rtol=request.rtol is None,
        rounds_times=values is None,
        is_linear=is_linear,
        split_over=split_over,
    )
    start = _start(request, ts, values)
    axes = varying_axes((y0, args, jumps, start, forward, backward))
    trace = functools.partial(
        trace_system, given, samples, flattening, ts.dtype, options.switches, caller
    )
    system, observed = trace(axes)
    if not varying_axes(system) <= axes:
        axes |= varying_axes(system)
        system, _ = trace(axes)
    problem = _with_anchors(
        Problem(system, start, forward, backward, settings), request, flattening
    )
    if discrete and not (events or problem.switches.size or problem.switches.hidden):
        problem = dataclasses.replace(problem, backward=forward)
    problem = with_backward_pass(problem, discrete or is_exact, reuses)
    return vary(problem, axes), flattening, observed or flattening
