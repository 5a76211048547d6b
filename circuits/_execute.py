"""Puts a circuit and its measurements through the engine, as one sweep."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._closure import hoist
from .._combinators import Chain
from .._segment import Segment, Wanted
from .._steps import Observe
from .._sweep import sweep
from .._trees import PyTree, is_zero
from ._backend import Backend
from ._blocks import blocks_of
from ._checks import Fault, check_shape, norm_fault, poison
from ._circuit import Circuit
from ._energy import Energy
from ._evolve import Pulse
from ._gate import PREPARATIONS, Gate, Operation
from ._gate_run import GateRun, statevectors_needed
from ._gate_table import GATES
from ._indexing import leading, reorder
from ._measurements import Expval, Measurement, drawn_results, exact_results
from ._memory import available_bytes, check_fits
from ._pauli_sum import PauliSum
from ._register import Register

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


@functools.partial(jax.jit, static_argnames="backend")
def execute(
    circuit: Circuit,
    measurements: Sequence[Measurement],
    initial_state: jax.Array | None,
    key: jax.Array | None,
    backend: Backend,
) -> tuple[list[Any], list[Fault]]:
    """Each measurement's result, and the checks on traced input. If one fails, results are NaN."""
    qubits, gates = circuit.num_wires, circuit._gates
    _check_leaves(gates)
    dtype = _precision(gates, initial_state)
    check_fits(qubits, dtype, statevectors_needed(backend, gradient=False), "This circuit")
    for measurement in measurements:
        measurement._check(qubits)

    register = Register(tuple(range(qubits)), backend)
    state_like = jax.ShapeDtypeStruct((2**qubits,), dtype)
    start = _starting_state(qubits, gates, initial_state, dtype)
    segments = _gate_segments(register, gates, state_like, from_zero=start is None)

    def observer(kind: type[Observe], fn: Callable[..., Any], args: PyTree) -> Segment:
        return kind(hoist(functools.partial(fn, register), state_like, args), args)

    exact = [one for one in measurements if one.shots is None]
    drawn = [one for one in measurements if one.shots is not None]
    before = Chain((*segments, observer(_Draw, drawn_results, (drawn, key))))
    program: Segment
    if (lone := _lone_pauli_sum(exact)) is not None:
        program = Energy(before, lone._weights(dtype), lone._words, register)
    else:
        program = Chain((before, observer(Observe, exact_results, exact)))
    chunk = _costates_at_once(state_like, sum(one._result_size(qubits) for one in exact))
    _, ((*of_gates, of_drawn), of_exact) = sweep(program, start, chunk=chunk)

    results = [(of_exact if one.shots is None else of_drawn).pop(0) for one in measurements]
    faults = _faults(*jax.lax.stop_gradient((gates, measurements, initial_state)))
    for segment, observed in zip(segments, of_gates, strict=True):
        if isinstance(segment, GateRun):
            faults += jax.lax.stop_gradient(segment).faults()
        else:
            faults.append(Pulse.solve_fault(observed))
    return poison(results, faults), faults


def _lone_pauli_sum(exact: Sequence[Measurement]) -> PauliSum | None:
    observable = exact[0].observable if len(exact) == 1 and isinstance(exact[0], Expval) else None
    return observable if isinstance(observable, PauliSum) and len(observable) else None


def _check_leaves(gates: Gate) -> None:
    """A circuit is a pytree, so its leaves may have been replaced since it was built."""
    expected = sum(len(op.type.angles) for op in gates._operations)
    if gates._angles.size != expected:
        raise ValueError(
            f"The circuit holds {gates._angles.size} angles for gates that take {expected}. "
            "If it is a stack of circuits, use jax.vmap."
        )
    if any(map(jnp.iscomplexobj, gates._angles.pieces)):
        raise TypeError("The circuit holds complex angles. Angles are real: take .real.")


def _precision(gates: Gate, initial_state: jax.Array | None) -> np.dtype:
    payloads = [p.parameters() if isinstance(p, Pulse) else p for p in gates._payloads]
    leaves = jax.tree.leaves((gates._angles, gates._matrices, payloads, initial_state))
    return np.dtype(
        jnp.result_type(1j, *(x for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact)))
    )


def _with_payloads(gates: Gate, name: str) -> list[tuple[Operation, Any]]:
    carriers = [op for op in gates._operations if op.has_payload] if gates._payloads else []
    return [
        pair for pair in zip(carriers, gates._payloads, strict=True) if pair[0].type is GATES[name]
    ]


def _starting_state(
    qubits: int, gates: Gate, initial_state: jax.Array | None, dtype: np.dtype
) -> jax.Array | None:
    """`None` stands for |0...0>, which the back ends make for themselves."""
    if initial_state is not None:
        check_shape("initial_state", initial_state, (2**qubits,), qubits)
        if prepared := [op.type.name for op in gates._operations if op.type in PREPARATIONS]:
            raise ValueError(
                f"The circuit starts with {prepared[0]}, and got initial_state too. Drop one."
            )
        return initial_state.astype(dtype)
    if not (preparations := _with_payloads(gates, "StatePrep")):
        return None
    bits = [qubits - 1 - wire for op, _ in preparations for wire in op.wires]
    product = functools.reduce(jnp.kron, (state.astype(dtype) for _, state in preparations))
    padded = jnp.pad(product[:, None], [(0, 0), (0, 2 ** (qubits - len(bits)) - 1)])
    return reorder(padded.reshape(-1), leading(bits, qubits), leading((), qubits))


def _gate_segments(
    register: Register, gates: Gate, state_like: jax.ShapeDtypeStruct, from_zero: bool
) -> list[Segment]:
    """Runs of gates, with a flow of the ODE solver for each pulse between them."""
    operations, pulses = gates._operations, iter(_with_payloads(gates, "Evolve"))
    breaks = [i for i, op in enumerate(operations) if op.type is GATES["Evolve"]]
    segments: list[Segment] = []
    angle = matrix = 0
    for before, end in itertools.pairwise([-1, *breaks, len(operations)]):
        if before >= 0:
            op, pulse = next(pulses)
            segments.append(pulse.segment(op, register, state_like))
        if before >= 0 and end == before + 1:
            continue
        own = operations[before + 1 : end] if breaks else operations
        blocks = blocks_of(len(register.wires), own, before + 1)
        settings = blocks, state_like.dtype, register.backend, from_zero and before < 0
        segments.append(GateRun(gates._angles, gates._matrices, angle, matrix, *settings))
        angle, matrix = angle + blocks.angle_count, matrix + blocks.matrix_count
    return segments


def _costates_at_once(state_like: jax.ShapeDtypeStruct, outputs: int) -> int | None:
    state_bytes = state_like.size * state_like.dtype.itemsize
    most = max(_COSTATE_BYTES // state_bytes, _COSTATE_GROUP)
    most = max(1, min(most, available_bytes() // (4 * state_bytes)))
    return most if outputs > most else None


def _faults(gates: Gate, measurements: Sequence[Measurement], initial_state: Any) -> list[Fault]:
    faults = [fault for measurement in measurements for fault in measurement._faults()]
    if gates._angles.size:
        errors = jnp.where(jnp.isfinite(gates._angles.flat()), 0, 1)
        faults.append(Fault(errors, 0, _angle_not_finite))
    if initial_state is not None:
        faults.append(norm_fault("initial_state", initial_state))
    for _, state in _with_payloads(gates, "StatePrep"):
        faults.append(norm_fault("The state of StatePrep", state))
    for _, pulse in _with_payloads(gates, "Evolve"):
        faults += pulse.faults()
    return faults


def _angle_not_finite(index: int, _: float) -> str:
    return f"circuit.angles[{index}] is NaN or infinite. Angles must be finite."
