"""PennyLane's tapes, operators and measurements, as ours."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

import pennylane as qml
from jax.typing import ArrayLike
from pennylane.measurements import MeasurementProcess
from pennylane.operation import Operator
from pennylane.tape import QuantumScript

from ..._base.arrays import is_traced
from ..._base.checks import is_integer
from ..._gates.circuit import Circuit
from ..._gates.gate import Gate
from ..._measure.measurements import Expval, Measurement, Probs, State, Var
from ..._measure.observable import Observable
from .frameworks import is_trained
from .lowering import Lowering

Convertible: TypeAlias = (
    QuantumScript
    | Operator
    | MeasurementProcess
    | qml.pauli.PauliWord
    | qml.pauli.PauliSentence
    | Sequence["Convertible"]
)
Converted: TypeAlias = Circuit | Gate | Observable | Measurement | Sequence["Converted"]


def convert(source: Convertible, wire_order: Sequence[Hashable] | None, as_gate: bool) -> Converted:
    if isinstance(source, list | tuple):
        return type(source)(convert(one, wire_order, as_gate) for one in source)
    if isinstance(source, qml.pauli.PauliWord | qml.pauli.PauliSentence):
        source = source.operation()
    kinds = QuantumScript | Operator | MeasurementProcess
    if not isinstance(source, kinds):
        raise TypeError(
            f"from_pennylane takes a tape, an operator or a measurement, but got {source!r}. "
            "For a QNode, pass qml.workflow.construct_tape(qnode)(*args)."
        )
    lowering = Lowering(_labels(source.wires, wire_order))
    if isinstance(source, qml.measurements.MeasurementProcess):
        return _measurement(source, lowering)
    is_tape = isinstance(source, qml.tape.QuantumScript)
    # A sum is meant as an observable, even if its coefficients are of a complex type.
    is_sum = isinstance(source, qml.ops.Sum | qml.ops.SProd)
    if not (is_tape or as_gate) and (is_sum or source.is_verified_hermitian):
        node = lowering.observable(source)
        return node.build(_jax_arrays(lowering))
    for op in source.operations if is_tape else [source]:
        lowering.add(op)
    if (template := lowering.template()).start:
        raise ValueError(
            "A circuit cannot hold QubitDensityMatrix. Leave it out, and pass its matrix as "
            "initial_state= when you run the circuit."
        )
    gate = template.gate(_jax_arrays(lowering))
    return Circuit(template.num_wires, gate) if is_tape else gate


def _labels(used: qml.wires.Wires, wire_order: Sequence[Hashable] | None) -> Iterable[Hashable]:
    if wire_order is not None:
        order = qml.wires.Wires(wire_order)
        if missing := [label for label in used if label not in order]:
            raise ValueError(f"The wires {missing} are not in wire_order={list(order)}. Add them.")
        return order
    if named := [label for label in used if not is_integer(label) or label < 0]:
        raise ValueError(
            f"The wire {named[0]!r} has no number. Pass wire_order= with every label, and give "
            "the circuit and its observables the same order."
        )
    return range(max(used, default=0) + 1)


def _jax_arrays(lowering: Lowering) -> list[ArrayLike]:
    if lowering.batched:
        raise ValueError("from_pennylane got a batch of parameters. Convert one, under jax.vmap.")
    if any(is_trained(array) and not is_traced(array) for array in lowering.arrays):
        raise TypeError(
            "from_pennylane got parameters that PyTorch or autograd is differentiating, whose "
            "gradient would be lost. Detach them, or use qml.device('adjoint.qubit')."
        )
    return lowering.arrays


def _measurement(source: MeasurementProcess, lowering: Lowering) -> Measurement:
    kind, kinds = type(source), qml.measurements
    if kind in (kinds.ExpectationMP, kinds.VarianceMP) and source.obs is not None:
        observable = lowering.observable(source.obs).build(_jax_arrays(lowering))
        return (Expval if kind is kinds.ExpectationMP else Var)(observable)
    if kind is kinds.ProbabilityMP and source.obs is None and source.mv is None:
        return Probs(lowering.wires(source.wires) or None)
    if kind is kinds.StateMP and not source.wires:
        return State()
    raise ValueError(
        f"from_pennylane converts expval, var, probs on wires and state, but got {source}. "
        "Run the tape on qml.device('adjoint.qubit')."
    )
