"""Why a solve failed, in words, and how that is raised from compiled code."""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._tracing.host_check import host_check
from adjoint._tracing.loops import select

from .clock import endless


class Status(enum.IntEnum):
    """How a solve ended. One that an event stopped is `OK`."""

    OK = 0
    MAX_STEPS = 1
    STIFF = 2
    BLOW_UP = 3
    STEP_TOO_SMALL = 4
    STATE_NOT_FINITE = 5
    PARAMETER_NOT_FINITE = 6
    FIELD_NOT_FINITE = 7
    UPDATE_NOT_FINITE = 8
    CONDITION_NOT_FINITE = 9
    BAD_TIMES = 10
    BAD_TOLERANCE = 11
    TOLERANCE_TOO_SMALL = 12
    BAD_STEP_CONTROL = 13
    MAX_EVENTS = 14
    EVENTS_PILE_UP = 15
    DENSE_FULL = 16
    DRIFT = 17
    COTANGENT_NOT_FINITE = 18
    DERIVATIVE_NOT_FINITE = 19
    FIXED_STEP_FAILED = 20
    SLIDING = 21
    GRAZING = 22
    TOO_MANY_SWITCHES = 23
    HIDDEN_SWITCH = 24
    COSTATE_UNDERFLOW = 25
    BAD_SPARSITY = 26
    NO_EVENT = 27
    HIDDEN_JUMP = 28
    ILL_CONDITIONED = 29
    BELOW_TOLERANCE = 30
    PATH_NOT_FINITE = 31
    HIGHER_INDEX = 32
    INCONSISTENT = 33
    LIMIT_CYCLE = 34
    UNSTABLE = 35
    DEGENERATE = 36
    BROKEN_LAW = 37


class SolveError(RuntimeError):
    """A solve failed. Under `jit` the same message arrives in an error of JAX's own."""


_MESSAGES = {
    Status.MAX_STEPS: "used all {steps} steps, {where}. Raise {limit}, or loosen the tolerances.",
    Status.STIFF: "gave up after {steps} steps, {where}. The problem looks stiff: stability, "
    'not accuracy, limits the steps. Pass method="stiff".',
    Status.BLOW_UP: "blew up, {where}: the state grows without bound. Check the field's signs "
    "and parameters, shorten any fixed step, or end the solve earlier.",
    Status.STEP_TOO_SMALL: "needs a step below the resolution of time, {where}. Use float64 or "
    "looser tolerances, or if the field jumps there by a rule of its own, declare it with Jumps.",
    Status.STATE_NOT_FINITE: "cannot start: y0 holds a NaN or an infinity, or a mass does.",
    Status.PARAMETER_NOT_FINITE: "stopped, {where}: a parameter, in args or captured by a "
    "function, holds a NaN or an infinity.",
    Status.FIELD_NOT_FINITE: "stopped, {where}: the field returns a NaN or an infinity there, "
    "however short the step. Look for a root, logarithm or division that leaves its domain.",
    Status.UPDATE_NOT_FINITE: "stopped, {where}: the update of a jump or event returned a NaN "
    "or an infinity.",
    Status.CONDITION_NOT_FINITE: "stopped, {where}: the condition of an event returned a NaN.",
    Status.BAD_TIMES: "cannot start: ts must be finite and sorted, either way, and not so "
    "late that their precision cannot tell them apart. Jump times must not be NaN.",
    Status.BAD_TOLERANCE: "cannot start: a tolerance is negative or not finite, or rtol and "
    "atol are both zero.",
    Status.TOLERANCE_TOO_SMALL: "stopped, {where}: the tolerance is below the precision of the "
    "state. Loosen it, or use float64.",
    Status.BAD_STEP_CONTROL: "cannot start: step sizes must be positive, with 0 < safety <= 1, "
    "0 < shrink < 1 and growth >= 1.",
    Status.MAX_EVENTS: "reached its event limit, max_events={max_events}, {where}. Raise "
    "Options(max_events=...), or if the events pile up without end, add one that stops the solve.",
    Status.EVENTS_PILE_UP: "reached the event limit of its precision, {where}: events pile up "
    "faster than it can tell them apart, so a larger max_events={max_events} will not help. "
    "Add an event that stops the solve before that.",
    Status.DENSE_FULL: "filled its dense output after {steps} steps, {where}. Pass a larger "
    "count as Options(dense=...).",
    Status.DRIFT: "drifted from the forward solution, {where}: this system cannot be solved "
    "backward without anchors. Leave Options(anchors=...) at its default.",
    Status.COTANGENT_NOT_FINITE: "cannot start: the derivative of the loss with respect to the "
    "solution holds a NaN or an infinity.",
    Status.DERIVATIVE_NOT_FINITE: "stopped, {where}: the derivative is a NaN or an infinity. "
    "It overflowed, an event only grazes zero, or a function is not differentiable there.",
    Status.FIXED_STEP_FAILED: "stopped, {where}: a step of the fixed size gave no finite result. "
    "Make fixed_step smaller, or use an adaptive method without it.",
    Status.SLIDING: "has no gradient to give, {where}: the solution stays on a switch of the "
    "field, as under friction that sticks. Smooth the switch, say with tanh(x / width), or give "
    "the field a branch for that state.",
    Status.GRAZING: "has no gradient to give, {where}: a switch of the field or the condition of "
    "an event only touches zero there, or jumps across it. Make it pass through zero, as y - 1 "
    "does and sign(y - 1) does not; if it nearly touches, use float64.",
    Status.TOO_MANY_SWITCHES: "has no gradient to give, {where}: the field switched more than "
    "max_steps times. Raise max_steps, or smooth the switch.",
    Status.HIDDEN_SWITCH: "has no gradient to give: the field switches inside a while_loop, where "
    "it cannot be followed. Use a scan, or if the result is continuous, Options(switches=False).",
    Status.COSTATE_UNDERFLOW: "stopped, {where}: the derivative shrank past the smallest number "
    "and is growing again. Use float64, or scale the loss up.",
    Status.BAD_SPARSITY: "stopped, {where}: the field's Jacobian has an entry there that is not in "
    "Options(sparsity=...). Row i must be true at each entry of the state that entry i of f reads.",
    Status.NO_EVENT: "has no last time, and no event stopped it, {where}. Check the condition and "
    "its direction, or end ts with a finite time.",
    Status.HIDDEN_JUMP: "has no gradient to give, {where}: the field jumps there in a way that "
    "cannot be followed, or changes too steeply for its precision. Write the jump with jnp.where "
    "or jnp.sign, outside any callback; declare it with Jumps or an Event; or make it smoother.",
    Status.ILL_CONDITIONED: "has no gradient to give: the errors of its steps grow until no digit "
    "of the result is right, as in a chaotic system. Solve over a shorter time, split the solve "
    "into short windows that each start from data, or tighten rtol.",
    Status.BELOW_TOLERANCE: "has no gradient to give: the loss magnifies a state that is no larger "
    "than atol, as a logarithm does, so no digit of it is right. Pass an atol far below the "
    "smallest state that matters, or solve for that state's logarithm.",
    Status.PATH_NOT_FINITE: "stopped, {where}: the drift or the diffusion returned a NaN. A step "
    "can leave their domain: clip the argument of a root or logarithm, or make step smaller.",
    Status.HIGHER_INDEX: "stopped, {where}: the algebraic equations do not determine the algebraic "
    "variables, so the system has a higher index than 1. Differentiate the constraints until they "
    "hold those variables, and remove any constraint that repeats another.",
    Status.INCONSISTENT: "stopped, {where}: Newton's method found no solution of the algebraic "
    "equations. Check that they have one there, and give a closer guess in y0 or the update.",
    Status.LIMIT_CYCLE: "has no steady state to give, {where}: the state keeps oscillating, on a "
    "limit cycle or in chaos. Use solve and average over time, or change the parameters.",
    Status.UNSTABLE: "has no steady state to give, {where}: the state rests on an unstable "
    "equilibrium, which the least disturbance would leave. Start a little way off it.",
    Status.DEGENERATE: "has no steady state to give, {where}: the state comes to rest where the "
    "Jacobian is singular or neutral, and no linear conservation law accounts for that. It may be "
    "a bifurcation, or one of a continuum: use solve over a long time. Or one process is too slow "
    "beside another for the precision: use float64.",
    Status.BROKEN_LAW: "has no gradient to give: a conservation law holds only at this value of a "
    "parameter, as for a rate of decay that is zero, so the steady state jumps as it changes. Keep "
    "it out of the arrays that are differentiated, and tie parameters that move together inside f. "
    "Or a law changes with the parameters, and the rates are too far apart: use float64.",
}


def code(status: Status) -> np.int32:
    return np.int32(status)


def first_failure(status: jax.Array, *checks: tuple[jax.Array | bool, Status]) -> jax.Array:
    """`status` if that is a failure already, or else that of the first check that is true."""
    for failed, cause in checks:
        status = select((status == 0) & failed, code(cause), status)
    return status


class Report(NamedTuple):
    """How a pass went, for one solve or with a leading batch axis."""

    status: jax.Array
    attempts: jax.Array
    t: jax.Array
    """Where it ended, on the way from `t0` to `t1` or back."""
    t0: jax.Array
    t1: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    stiff: jax.Array
    replayed: jax.Array | None = None
    drift: jax.Array | None = None
    amplification: jax.Array | None = None

    @property
    def rejected(self) -> jax.Array:
        return self.attempts - self.steps


_Facts = tuple[jax.Array, ...]
"""The fields of a report that a message needs. XLA drops the work behind the others."""


def raise_on_failure(report: Report, which: str, max_events: int) -> jax.Array:
    """Raise if the `which` pass failed. See `host_check` for the result."""
    check = functools.partial(_raise_first, which, max_events)
    facts = report.status, report.attempts, report.t, report.t0, report.t1
    if any(isinstance(leaf, jax.core.Tracer) for leaf in facts):
        return host_check(check, *jax.lax.stop_gradient(facts))
    check(facts)
    return jnp.int32(0)


def _raise_first(which: str, max_events: int, facts: _Facts) -> None:
    failed = np.argwhere(np.asarray(facts[0]) != 0)
    if not len(failed):
        return
    index = tuple(failed[0])
    status, steps, t, t0, t1 = (np.asarray(x)[index] for x in facts)
    sample = f" of sample {', '.join(map(str, index))}" if index else ""
    is_endless = abs(t1) == endless(t1)
    t1 = np.copysign(np.inf, t1) if is_endless else t1
    message = _MESSAGES[Status(status)]
    if status == Status.MAX_STEPS and which == "forward" and t == t0:
        message = "needs more than {steps} steps. Raise max_steps, or make any fixed step longer."
    cause = message.format(
        steps=steps,
        where=f"at t={t:.6g} of [{t0:.6g}, {t1:.6g}]",
        limit="max_steps" + (" or Options(backward_max_steps=...)" if which == "backward" else ""),
        max_events=max_events,
    )
    if is_endless and which == "forward" and status in (Status.MAX_STEPS, Status.STIFF):
        cause += " But no event has stopped it yet, so first check the condition and its direction."
    raise SolveError(f"The {which} solve{sample} {cause}")
