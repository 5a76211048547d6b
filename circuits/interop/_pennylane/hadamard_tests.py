"""Runs the Hadamard tests of `qml.metric_tensor` when they hold gates that are not unitary.

To measure an entry of the metric, PennyLane applies two gates' generators under the control of a
spare wire, and measures X there. It does so even if a generator is not unitary, as for
`qml.evolve` of a sum. The result is linear in each generator, and a Hermitian matrix of norm 1 is
the mean of a unitary and its inverse. So such a test is the mean of a few unitary ones, scaled.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import pennylane as qml
from pennylane.devices.preprocess import null_postprocessing
from pennylane.exceptions import DeviceError
from pennylane.measurements import ExpectationMP
from pennylane.operation import Operator
from pennylane.tape import QuantumScript
from pennylane.typing import Result, ResultBatch

from ..._base.checks import tolerance, unitarity_error
from .frameworks import as_known, is_trained


@qml.transform
def split_generators(
    tape: QuantumScript,
) -> tuple[Sequence[QuantumScript], Callable[[ResultBatch], Result]]:
    """Replace a Hadamard test of generators by unitary ones. Any other tape is left as it is."""
    places = [place for place in _controlled_by_test_wire(tape) if _needs_splitting(tape[place])]
    if not 0 < len(places) <= 2:
        return [tape], null_postprocessing
    for place in places:
        _check_symmetric(tape[place])
    norms, pairs = zip(*(_as_mean(tape[place]) for place in places), strict=True)
    tapes = []
    for choice in itertools.product(*pairs):
        chosen = dict(zip(places, choice, strict=True))
        operations = [chosen.get(place, op) for place, op in enumerate(tape.operations)]
        tapes.append(tape.copy(operations=operations, trainable_params=tape.trainable_params))

    def combine(results: ResultBatch) -> Result:
        if isinstance(results[0], tuple):  # a result for each of several shot counts
            return tuple(map(combine, zip(*results, strict=True)))
        return sum(results) * (math.prod(norms) / len(results))

    return tapes, combine


def _controlled_by_test_wire(tape: QuantumScript) -> list[int]:
    """Where the test's controlled gates are. There are none if the tape is not a Hadamard test."""
    if not tape.operations or type(tape[0]) is not qml.Hadamard or len(tape.measurements) != 1:
        return []
    wire, (measurement,) = tape[0].wires[0], tape.measurements
    is_x = type(measurement) is ExpectationMP and type(measurement.obs) is qml.X
    if not is_x or measurement.wires[0] != wire:
        return []
    users = {i: op for i, op in enumerate(tape.operations) if i and wire in op.wires}
    is_test = all(list(getattr(op, "control_wires", ())) == [wire] for op in users.values())
    return list(users) if is_test else []


def _needs_splitting(op: Operator) -> bool:
    if type(op) is not qml.ControlledQubitUnitary or is_trained(op.data[0]):
        return False
    matrix = as_known(op.data[0])
    if matrix.ndim != 2:
        return False
    is_hermitian = abs(matrix - matrix.conj().T).max() <= tolerance(matrix) * abs(matrix).max()
    return bool(is_hermitian and unitarity_error(matrix[None], False)[0] > tolerance(matrix))


def _check_symmetric(op: qml.ControlledQubitUnitary) -> None:
    """PennyLane 0.45 mixes up a generator's wires, so its metric of CRX is wrong on any device."""
    count = len(op.target_wires)
    tensor = as_known(op.data[0]).reshape([2] * 2 * count)
    for wire in range(1, count):
        exchanged = tensor.swapaxes(0, wire).swapaxes(count, count + wire)
        if abs(exchanged - tensor).max() > tolerance(tensor) * abs(tensor).max():
            raise DeviceError(
                f"The generator of a gate on wires {list(op.target_wires)} is not unitary, and "
                "depends on the order of its wires, which qml.metric_tensor and quantum_fisher "
                "can get wrong. Use device.metric_tensor(qnode), which is a quarter of the "
                "quantum Fisher information."
            )


@qml.QueuingManager.stop_recording()
def _as_mean(op: qml.ControlledQubitUnitary) -> tuple[float, list[Operator]]:
    """The norm of the gate's matrix, and two gates whose matrices average to it over its norm."""
    values, vectors = np.linalg.eigh(as_known(op.data[0]).astype(complex))
    norm = float(abs(values).max())
    unitary = vectors * np.exp(1j * np.arccos(values / (norm or 1)))[None] @ vectors.conj().T
    return norm, [
        qml.ControlledQubitUnitary(matrix, op.wires, control_values=op.control_values)
        for matrix in (unitary, unitary.conj().T)
    ]
