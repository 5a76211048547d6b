"""Our circuits and Pauli sums, as PennyLane's. The table's names and matrices are already its."""

import functools
from operator import and_

import numpy as np
import pennylane as qml
from pennylane.operation import Operator
from pennylane.tape import QuantumScript

from ..._base.arrays import is_traced
from ..._base.bits import bits_of
from ..._gates.circuit import Circuit
from ..._gates.table import Takes
from ..._measure.pauli_sum import PauliSum
from .listing import Listed, listed


# Inside a QNode, merely making an operator would apply it.
@qml.QueuingManager.stop_recording()
def export_circuit(circuit: Circuit) -> QuantumScript:
    operators, values = [], dict[str, qml.ops.MeasurementValue]()
    for gate in listed(circuit, "to_pennylane", takes_traced=True, postselects=True):
        if gate.op.type.takes is Takes.COLLAPSE:
            operators.append(_measurement(gate, values))
        elif tests := [values[name] == value for name, value in gate.op.conditions]:
            operators.append(qml.ops.Conditional(functools.reduce(and_, tests), _modified(gate)))
        else:
            operators.append(_modified(gate))
    # A tape's wires are those of its operators, in order of first use.
    used, wires = list(QuantumScript(operators).wires), list(range(circuit.num_wires))
    if used != wires[: len(used)]:
        operators.insert(0, qml.Identity(wires))
    elif used != wires:
        operators.append(qml.Identity(wires[len(used) :]))
    return QuantumScript(operators)


def _measurement(gate: Listed, values: dict[str, qml.ops.MeasurementValue]) -> Operator:
    """Or a reset. Its outcome is added to `values`."""
    if gate.op.conditions:
        raise ValueError(
            f"{gate.place}: PennyLane cannot make a measurement or a reset conditional. Take it "
            "out of When, or use to_qiskit."
        )
    value = qml.measure(gate.op.wires[0], gate.op.outcome is None, gate.op.postselect)
    if gate.op.outcome is not None:
        values[gate.op.outcome] = value
    return value.measurements[0]


def _modified(gate: Listed) -> Operator:
    operator = qml.adjoint(_plain(gate)) if gate.op.inverted else _plain(gate)
    if not gate.op.controls:
        return operator
    wires, values = map(list, zip(*gate.op.controls, strict=True))
    return qml.ctrl(operator, wires, control_values=values)


def _plain(gate: Listed) -> Operator:
    kind, wires, option = gate.kind, list(gate.op.wires), gate.op.option
    if kind == "MultiControlledX":
        values = np.array(option, bool).tolist()
        return qml.MultiControlledX(wires, control_values=values) if values else qml.X(wires)
    if kind == "BasisState":
        bits = np.array(option) if gate.array is None else gate.array.real.astype(int)
        return qml.BasisState(bits, wires)
    if gate.array is not None and not gate.op.is_unitary:
        given = [list(gate.array)] if kind == "QubitChannel" else list(gate.array)
        return getattr(qml, kind)(*[option] * (kind == "PauliError"), *given, wires=wires)
    if gate.array is not None:
        return getattr(qml, kind)(gate.array, wires=wires)
    return getattr(qml, kind)(*gate.angles, *([] if option is None else [option]), wires=wires)


@qml.QueuingManager.stop_recording()
def export_sum(operator: PauliSum) -> qml.ops.LinearCombination:
    words = [
        qml.pauli.PauliWord({wire: word.letter(wire) for wire in bits_of(word.support)})
        for word in operator._words
    ]
    weights = operator.coefficients
    return qml.ops.LinearCombination(
        weights if is_traced(weights) else np.asarray(weights).tolist(),
        [word.operation(wire_order=operator.wires[:1] or [0]) for word in words],
    )
