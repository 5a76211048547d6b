"""A circuit and its measurements as segments of the engine, run as one sweep."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from adjoint._engine.combinators import Chain
from adjoint._engine.observe import Observe
from adjoint._engine.segment import Segment, Wanted
from adjoint._engine.sweep import Gradient, sweep
from adjoint._tracing.closures import hoist
from adjoint._trees import PyTree, is_zero
from adjoint.solvers._problem.status import Report

from .._base.checks import Fault, angle_faults
from .._base.memory import available_bytes
from .._dispatch.pauli import Words
from .._gates.gate import Gate
from .._gates.table import Takes
from .._measure.measurements import Measurement, Result, drawn_results, exact_results, pauli_sum_of
from .._measure.padded import Terms
from .._measure.shots import check_key
from .._state.register import Register
from .._state.sharded_register import ShardedRegister
from .energy import Energy
from .full_damping import with_full_damping
from .gate_run import PaddedBlocks
from .gate_segments import checkpoints_for, gate_segments
from .pulse import Pulse
from .repeated import RepeatedGates, in_steps
from .rounding import WithNorm, drift_faults, is_deep

# A Jacobian keeps about this much in costates at once, but never fewer than share an undo.
_COSTATE_BYTES = 16 << 20
_COSTATE_GROUP = 3


class _Draw(Observe):
    """Measurements from shots. They may sit beside a differentiated one, but have no gradient."""

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        if not is_zero(observed_bar):
            raise TypeError(
                "An estimate from shots has no gradient. Leave out shots= to differentiate the "
                "exact value, or wrap the estimate in jax.lax.stop_gradient."
            )
        return y_out, y_out_bar, None


def run_program(
    register: Register,
    state_like: jax.ShapeDtypeStruct,
    gates: Gate | RepeatedGates,
    measurements: Sequence[Measurement],
    initial_state: jax.Array | None,
    key: jax.Array | None,
    *,
    gradient: Gradient,
    padded: PaddedBlocks | None = None,
    finish: Sequence[Segment] = (),
) -> tuple[list[Result], list[Fault]]:
    """Each measurement's result, and the checks on the gates and on the pulses' solves.

    `finish` runs after the gates, or after those of each step.
    """
    dtype = state_like.dtype
    start = None if initial_state is None else initial_state.astype(dtype)
    if isinstance(gates, RepeatedGates):
        start = register.prepare(jnp.ones(1, dtype), ()) if start is None else start
        return _run_steps(register, state_like, gates, measurements, start, key, gradient, finish)
    start = _prepared_state(register, gates, dtype) if start is None else start
    segments, faults = gate_segments(register, gates, state_like, start is None, padded)
    if isinstance(register, ShardedRegister) and start is None:
        start = register.prepare(jnp.ones(1, dtype), ())
    deep = padded.is_deep if padded else is_deep(len(gates._operations), dtype)
    program = _measured(register, state_like, [*segments, *finish], measurements, key)
    ((*reports, of_drawn), of_exact), norm = _sweep(
        register, state_like, gates, program, start, gradient, deep
    )
    faults = _angle_faults(dtype, gates) + faults + _run_faults(reports)
    return _in_order(measurements, of_exact, of_drawn), faults + drift_faults(norm, gates._angles)


def _run_steps(
    register: Register,
    state_like: jax.ShapeDtypeStruct,
    steps: RepeatedGates,
    measurements: Sequence[Measurement],
    start: jax.Array,
    key: jax.Array | None,
    gradient: Gradient,
    finish: Sequence[Segment],
) -> tuple[list[Result], list[Fault]]:
    exact, drawn = _by_shots(measurements)

    def step(gates: Gate, key: jax.Array | None) -> tuple[Segment, list[Fault]]:
        segments, faults = gate_segments(register, gates, state_like, from_zero=False)
        draw = _observer(register, state_like, _Draw, drawn_results, (drawn, key))
        observe = _observer(register, state_like, Observe, exact_results, exact)
        faults = _angle_faults(state_like.dtype, gates) + faults
        return Chain((*segments, *finish, draw, observe)), faults

    keys = None
    if drawn and key is not None:
        check_key(key)
        keys = jax.random.split(key, steps.length)
    program, faults = steps.scan(step, keys, checkpoints_for(steps.length, register, state_like))
    deep = is_deep(steps.length * len(steps.shared._operations), state_like.dtype)
    (*reports, of_drawn, of_exact), norm = _sweep(
        register, state_like, steps, program, start, gradient, deep
    )
    faults += _run_faults(reports)
    faults += drift_faults(norm, steps.stacked._angles, steps.shared._angles, steps.length)
    return _in_order(measurements, of_exact, of_drawn), faults


def _sweep(
    register: Register,
    state_like: jax.ShapeDtypeStruct,
    gates: Gate | RepeatedGates,
    program: Segment,
    start: jax.Array | None,
    gradient: Gradient,
    with_norm: bool,
) -> tuple[PyTree, jax.Array | None]:
    """What the program observed, and if asked for, the norm of its final state."""
    program = WithNorm(program, register) if with_norm else program
    program = with_full_damping(program, gates)
    chunk = _costates_at_once(register, state_like)
    _, observed = sweep(program, start, chunk=chunk, gradient=gradient)
    return observed if with_norm else (observed, None)


def _in_order(
    measurements: Sequence[Measurement], of_exact: list[Result], of_drawn: list[Result]
) -> list[Result]:
    return [(of_exact if one.shots is None else of_drawn).pop(0) for one in measurements]


def _by_shots(measurements: Sequence[Measurement]) -> tuple[list[Measurement], list[Measurement]]:
    exact = [one for one in measurements if one.shots is None]
    return exact, [one for one in measurements if one.shots is not None]


def _observer(
    register: Register,
    state_like: jax.ShapeDtypeStruct,
    kind: type[Observe],
    fn: Callable[..., Sequence[Result]],
    args: PyTree,
) -> Segment:
    return kind(hoist(functools.partial(fn, register), state_like, args), args)


def _run_faults(observed: PyTree) -> list[Fault]:
    """From what the segments observed: pulses' reports, and checks on postselection."""
    faults = []
    for one in jax.tree.leaves(observed, is_leaf=lambda node: isinstance(node, Report | Fault)):
        is_report = isinstance(one, Report)
        faults.append(Pulse.solve_fault(one) if is_report else jax.lax.stop_gradient(one))
        for _ in range(one.status.ndim if is_report else one.errors.ndim - 1):
            faults[-1] = in_steps(faults[-1])
    return faults


def _angle_faults(dtype: np.dtype, gates: Gate) -> list[Fault]:
    if not gates._angles.size:
        return []
    is_wide = any(x.dtype == np.float64 for x in jax.tree.leaves(gates._angles))
    angles = gates._angles.flat(np.float64 if is_wide else None)
    return angle_faults(dtype, jax.lax.stop_gradient(angles))


def _measured(
    register: Register,
    state_like: jax.ShapeDtypeStruct,
    segments: Sequence[Segment],
    measurements: Sequence[Measurement],
    key: jax.Array | None,
) -> Segment:
    """The segments, then the measurements with shots, and then the exact ones."""
    exact, drawn = _by_shots(measurements)
    before = Chain((*segments, _observer(register, state_like, _Draw, drawn_results, (drawn, key))))
    lone = _lone_sum(exact, state_like.dtype)
    if lone is None or register.is_mixed or isinstance(register, ShardedRegister):
        return Chain((before, _observer(register, state_like, Observe, exact_results, exact)))
    return Energy(before, *lone, register)


def _lone_sum(exact: Sequence[Measurement], dtype: DTypeLike) -> tuple[jax.Array, Words] | None:
    """Its weights and words, if one Pauli sum's expectation is all that is wanted."""
    if len(exact) != 1:
        return None
    if isinstance(one := exact[0], Terms) and one.summed:
        return jnp.asarray(one.observable.coefficients), one.observable.words
    return None if (own := pauli_sum_of(one)) is None else (own._weights(dtype), own._words)


def _prepared_state(register: Register, gates: Gate, dtype: DTypeLike) -> jax.Array | None:
    """`None` stands for |0...0>, which the back ends make for themselves."""
    if not (preparations := gates._taking(Takes.STATE)):
        return None
    product = functools.reduce(jnp.kron, (state.astype(dtype) for _, state in preparations))
    return register.prepare(product, [wire for op, _ in preparations for wire in op.wires])


def _costates_at_once(register: Register, state_like: jax.ShapeDtypeStruct) -> int:
    state_bytes = state_like.size * state_like.dtype.itemsize
    most = max(_COSTATE_BYTES // state_bytes, _COSTATE_GROUP)
    fit = register.backend.costates_that_fit(state_like.size.bit_length() - 1, state_like.dtype)
    return max(1, min(most, fit, available_bytes(register.backend.mesh) // (5 * state_bytes)))
