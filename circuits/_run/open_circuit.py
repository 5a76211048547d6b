"""Prepares a circuit whose state is not pure: one with noise, measurements or a mixed start.

It runs on a density matrix. With no noise it may instead run on a statevector with a spare wire for
each measurement and reset, and does so if that is smaller.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._base.arrays import Array
from .._base.memory import check_density_fits
from .._dispatch.backend import Backend, Load
from .._gates.gate import Gate
from .._measure.measurements import Measurement
from .._plan.outcomes import Placement, on_density_matrix, on_statevector
from .._state.mixed_register import MixedRegister
from .._state.register import Register
from .postselection import Postselect
from .repeated import RepeatedGates


def is_open(gates: Gate, measurements: Sequence[Measurement], initial_state: Array | None) -> bool:
    is_matrix = initial_state is not None and initial_state.ndim == 2
    return is_matrix or not gates._operations.are_unitary or any(m._outcomes for m in measurements)


class OpenCircuit(NamedTuple):
    """The same call, on a register that has a wire for each outcome."""

    register: Register
    program: Gate | RepeatedGates
    measurements: list[Measurement]
    start: jax.Array | None
    postselect: Postselect | None


def prepare_open(
    qubits: int,
    program: Gate | RepeatedGates,
    measurements: Sequence[Measurement],
    initial_state: jax.Array | None,
    dtype: np.dtype,
    backend: Backend,
) -> OpenCircuit:
    if backend.mesh is not None:
        raise ValueError(
            "mesh= splits a statevector, but this circuit's state is mixed. Leave it out, or "
            "spread a batch of circuits over the devices with adjoint.batch_over_devices."
        )
    is_matrix = initial_state is not None and initial_state.ndim == 2
    operations = (program if isinstance(program, Gate) else program.shared)._operations
    wanted = tuple(dict.fromkeys(name for one in measurements for name in one._outcomes))
    placement, pure = on_density_matrix(qubits, operations, wanted), None
    if isinstance(program, Gate) and not is_matrix:
        coherent = frozenset(wire for one in measurements for wire in one._coherent_wires(qubits))
        pure = on_statevector(qubits, operations, wanted, coherent, initial_state is None)

    register: Register
    start = None if initial_state is None else initial_state.astype(dtype)
    if pure and pure.spare_wires < qubits + placement.spare_wires:
        placement, register = pure, Register(tuple(range(qubits + pure.spare_wires)), backend)
        purpose = f"This circuit, with {pure.spare_wires} more wires for measurements and resets,"
        backend.check_fits(Load(len(register.wires), dtype), purpose)
    else:
        check_density_fits(qubits, placement.spare_wires, dtype, 2, "This circuit")
        register = MixedRegister.of(qubits, placement.spare_wires, backend)
    if start is not None and is_matrix and isinstance(register, MixedRegister):
        start = register.holding(start)
    elif start is not None:
        start = register.prepare(start, range(qubits))
    postselects = any(op.postselect is not None for op in operations)
    return OpenCircuit(
        register,
        _placed(program, placement),
        [one._placed(qubits, placement.wires) for one in measurements],
        start,
        Postselect(register, placement.postselected) if postselects else None,
    )


def _placed(program: Gate | RepeatedGates, placement: Placement) -> Gate | RepeatedGates:
    def replaced(gates: Gate) -> Gate:
        return Gate(placement.operations, gates._angles, gates._matrices, gates._payloads)

    if isinstance(program, Gate):
        return replaced(program)
    return dataclasses.replace(
        program, stacked=replaced(program.stacked), shared=replaced(program.shared)
    )
