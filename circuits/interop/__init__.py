"""Circuits and observables, to and from other libraries. Each is imported on first use."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, overload

from adjoint._extras import require

from .._gates.circuit import Circuit
from .._measure.pauli_sum import PauliSum

if TYPE_CHECKING:
    from pennylane.ops import LinearCombination
    from pennylane.tape import QuantumScript
    from qiskit import QuantumCircuit
    from qiskit.quantum_info import SparsePauliOp

    from ._pennylane.convert import Converted, Convertible
    from ._qiskit import GivenValues

__all__ = ["from_pennylane", "from_qiskit", "to_pennylane", "to_qiskit"]


@overload
def from_qiskit(source: "QuantumCircuit", parameters: "GivenValues" = None) -> Circuit: ...
@overload
def from_qiskit(  # type: ignore[overload-cannot-match]  # Qiskit's classes are untyped
    source: "SparsePauliOp", parameters: "GivenValues" = None
) -> PauliSum: ...
def from_qiskit(
    source: "QuantumCircuit | SparsePauliOp", parameters: "GivenValues" = None
) -> Circuit | PauliSum:
    """A `QuantumCircuit` as a `Circuit`, or a `SparsePauliOp` as a `PauliSum`.

    Qubit `k` becomes wire `k`, so expectations agree, and states agree with Qiskit's after its
    `reverse_qargs()`. `parameters` gives the free parameters their values, which may be traced:
    an array in the order of `source.parameters`, or a dict. `Kraus` instructions, resets, `if_test`
    and `switch` are read, and so are measurements, unless they are final. Needs the `qiskit` extra.
    """
    require("qiskit", "qiskit", "from_qiskit")
    from ._qiskit import convert

    return convert(source, parameters)


def from_pennylane(
    source: "Convertible", wire_order: Sequence[Hashable] | None = None, *, as_gate: bool = False
) -> "Converted":
    """A tape's operations as a `Circuit`, or an operator as an `Observable` or a `Gate`.

    A sum, a multiple, or an operator known to be Hermitian becomes an observable, unless `as_gate`
    is set. A measurement becomes one for `measure`, and a list is converted item by item. Wires
    labelled 0, 1, 2 and so on keep their numbers; for other labels, list them all in
    `wire_order`. Parameters may be traced by JAX. A tape's measurements in mid-circuit get the
    names `"m0"`, `"m1"` and so on. Needs the `pennylane` extra.
    """
    require("pennylane", "pennylane", "from_pennylane")
    from ._pennylane.convert import convert

    return convert(source, wire_order, as_gate)


@overload
def to_qiskit(source: Circuit) -> "QuantumCircuit": ...
@overload
def to_qiskit(source: PauliSum, *, num_wires: int | None = None) -> "SparsePauliOp": ...
def to_qiskit(
    source: Circuit | PauliSum, *, num_wires: int | None = None
) -> "QuantumCircuit | SparsePauliOp":
    """A `Circuit` as a `QuantumCircuit`, or a `PauliSum` as a `SparsePauliOp`.

    Wire `k` becomes qubit `k`, and the global phase is kept. Gates that Qiskit lacks are decomposed
    exactly. A sum ends at its last wire, unless `num_wires` widens it to match a circuit. Channels
    become `Kraus` instructions. Postselection, `Evolve` and traced values raise a `ValueError`.
    Needs the `qiskit` extra.
    """
    require("qiskit", "qiskit", "to_qiskit")
    from ._export.qiskit import export_circuit, export_sum

    if isinstance(source, PauliSum):
        return export_sum(source, num_wires)
    if num_wires is not None:
        raise TypeError(
            f"to_qiskit got num_wires={num_wires!r}, which is only for a PauliSum. To widen a "
            "circuit, pass Circuit(num_wires, circuit)."
        )
    return export_circuit(source)


def to_pennylane(source: Circuit | PauliSum) -> "QuantumScript | LinearCombination":
    """A `Circuit` as a tape with no measurements, or a `PauliSum` as a `LinearCombination`.

    In a QNode, call `qml.apply` on each of the tape's `operations`. An `Identity` is added where
    the tape would not otherwise have all the circuit's wires, in order. Values may be traced by
    JAX. `Evolve` raises a `ValueError`. Needs the `pennylane` extra.
    """
    require("pennylane", "pennylane", "to_pennylane")
    from ._export.pennylane import export_circuit, export_sum

    return export_sum(source) if isinstance(source, PauliSum) else export_circuit(source)
