"""Our circuits and Pauli sums, as Qiskit's. Wire `k` becomes qubit `k`."""

import contextlib
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from qiskit import circuit as qk
from qiskit.circuit import library
from qiskit.quantum_info import Kraus, Pauli, SparsePauliOp

from ..._base.arrays import is_traced, known_now
from ..._base.bits import bits_of
from ..._base.checks import is_integer
from ..._gates.channel_table import mixing_of
from ..._gates.channels import MAX_KRAUS_WIRES
from ..._gates.circuit import Circuit
from ..._gates.table import Takes
from ..._measure.pauli_sum import PauliSum
from .decompose import decompose
from .listing import Listed, listed
from .standard import Controls

_STANDARD = {name: one.base_class for name, one in library.get_standard_gate_name_mapping().items()}
_STANDARD["u3"] = library.UGate

# Those that Qiskit has, beyond the standard gates.
_SAME = {
    "ISWAP": library.iSwapGate,
    "ECR": library.ECRGate,
    "IsingXX": library.RXXGate,
    "IsingYY": library.RYYGate,
    "IsingZZ": library.RZZGate,
    "IsingXY": lambda phi: library.XXPlusYYGate(-phi),
}


def export_circuit(circuit: Circuit) -> qk.QuantumCircuit:
    """Each outcome has a register of one bit, with its name."""
    gates = list(listed(circuit, "to_qiskit"))
    names = dict.fromkeys(gate.op.outcome for gate in gates if gate.op.outcome is not None)
    registers = {name: qk.ClassicalRegister(1, name) for name in names}
    # Qiskit would name the qubits "q", which an outcome may be called too.
    qubits = next(name for count in itertools.count(1) if (name := "q" * count) not in names)
    found = qk.QuantumCircuit(qk.QuantumRegister(circuit.num_wires, qubits), *registers.values())
    for gate in gates:
        with contextlib.ExitStack() as branches:
            for name, value in gate.op.conditions:
                branches.enter_context(found.if_test((registers[name][0], value)))
            if gate.op.outcome is not None:
                found.measure(gate.op.wires[0], registers[gate.op.outcome][0])
            else:
                _add(found, gate)
        if gate.is_last:
            found.id(gate.op.wires[0])
    return found


def _add(found: qk.QuantumCircuit, gate: Listed) -> None:
    op = gate.op
    if op.type.takes is Takes.COLLAPSE:
        found.reset(op.wires[0])
    elif not op.is_unitary:
        matrices, wires = _kraus_matrices(gate)
        found.append(Kraus(list(matrices)).to_instruction(), wires[::-1])
    elif gate.kind in _SAME:
        same = _SAME[gate.kind](*gate.angles)
        _append(found, same.inverse() if op.inverted else same, op.wires, op.controls)
    elif gate.array is not None and gate.kind != "BasisState":
        # Qiskit's first qubit is the lowest bit. It would synthesise a controlled matrix at
        # once, and only to a fidelity, so the controls stay an annotation.
        _append(found, _of_array(gate), op.wires[::-1], op.controls, annotated=True)
    else:
        for name, wires, angles, controls in decompose(gate):
            if name != "gphase":
                _append(found, _STANDARD[name](*angles), wires, controls)
            elif not op.conditions:  # the phase of one branch cannot be observed
                found.global_phase += angles[0]


def _kraus_matrices(gate: Listed) -> tuple[np.ndarray, tuple[int, ...]]:
    """Qiskit's own conversion from a superoperator would drop a rate below 1e-8."""
    op, numbers = gate.op, np.asarray(gate.array)
    if op.type.takes is Takes.KRAUS:
        return numbers, op.wires
    if isinstance(op.option, str):
        acting = {w: letter for w, letter in zip(op.wires, op.option, strict=True) if letter != "I"}
        if len(acting) > MAX_KRAUS_WIRES:
            raise ValueError(
                f"{gate.place}: as Kraus matrices it would be on {len(acting)} wires, and the "
                f"limit is {MAX_KRAUS_WIRES}. Write it as a BitFlip between CNOTs."
            )
        word, (p,) = Pauli("".join(acting.values()) or "I").to_matrix(), numbers.astype(float)
        return np.stack([np.sqrt(1 - p) * np.eye(len(word)), np.sqrt(p) * word]), tuple(
            acting
        ) or op.wires[:1]
    with jax.enable_x64(True), known_now():
        up, down, keep, swap = np.ravel(mixing_of(op.type, jnp.asarray(numbers[None], float)))
    choi = [[1 - up, 0, 0, keep], [0, down, swap, 0], [0, swap, up, 0], [keep, 0, 0, 1 - down]]
    weights, vectors = np.linalg.eigh(choi)
    return (np.sqrt(weights[weights > 0]) * vectors[:, weights > 0]).T.reshape(-1, 2, 2), op.wires


def _of_array(gate: Listed) -> qk.Gate:
    array = np.asarray(gate.array)
    array = array.conj().T if gate.op.inverted else array
    if gate.kind == "QubitUnitary":
        label = str(gate.op.type.name) if gate.op.type.matrix else None
        return library.UnitaryGate(array, label, check_input=False)
    return (library.StatePreparation if gate.op.type.prepares else library.DiagonalGate)(array)


def _append(
    circuit: qk.QuantumCircuit,
    gate: qk.Gate,
    wires: Sequence[int],
    controls: Controls,
    annotated: bool = False,
) -> None:
    if controls:
        state = sum(value << bit for bit, (_, value) in enumerate(controls))
        gate = gate.control(len(controls), ctrl_state=state, annotated=annotated)
    circuit.append(gate, [*(wire for wire, _ in controls), *wires], copy=False)


def export_sum(operator: PauliSum, num_wires: int | None) -> SparsePauliOp:
    if is_traced(operator.coefficients):
        raise ValueError(
            "to_qiskit cannot write a PauliSum whose coefficients are traced. Call it outside "
            "jax.jit, jax.grad and jax.vmap."
        )
    least = max(operator.wires, default=0) + 1
    if num_wires is not None and not (is_integer(num_wires) and num_wires >= least):
        raise ValueError(
            f"to_qiskit got num_wires={num_wires!r}. For this sum, give an integer from {least} up."
        )
    terms = []
    for word, weight in zip(operator._words, np.asarray(operator.coefficients), strict=True):
        wires = list(bits_of(word.support))
        terms.append(("".join(map(word.letter, wires)), wires, weight))
    return SparsePauliOp.from_sparse_list(terms, num_wires or least)
