"""Open circuits in dense NumPy: Kraus matrices, and a density matrix for each set of outcomes."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from adjoint import circuits as qc
from tests.circuits import reference as ref
from tests.circuits.interop.cases import op_of
from tests.circuits.random_inputs import complex_normal, gate_of, random_op, random_wires

ZERO, ONE, LOWER = np.diag([1.0, 0]), np.diag([0, 1.0]), np.array([[0, 1.0], [0, 0]])


def _mixture(*pairs):
    return [np.emath.sqrt(weight) * matrix for weight, matrix in pairs]


def _damping(gamma, p=0):
    kept = np.sqrt(1 - gamma)
    towards_0 = (1 - p, np.diag([1, kept])), ((1 - p) * gamma, LOWER)
    return _mixture(*towards_0, (p, np.diag([kept, 1])), (p * gamma, LOWER.T))


def _reset_error(p0, p1):
    return _mixture((1 - p0 - p1, np.eye(2)), (p0, ZERO), (p0, LOWER), (p1, ONE), (p1, LOWER.T))


def _relaxation(pe, t1, t2, tg):
    dephased = 1 - np.exp(tg / t1 - 2 * tg / t2)
    return [
        a @ b for a in KRAUS["PhaseDamping"](dephased) for b in _damping(-np.expm1(-tg / t1), pe)
    ]


def _flip(word, p):
    return _mixture((1 - p, np.eye(2 ** len(word))), (p, ref.pauli(word)))


KRAUS = {
    "AmplitudeDamping": _damping,
    "GeneralizedAmplitudeDamping": _damping,
    "PhaseDamping": lambda gamma: [np.diag([1, np.sqrt(1 - gamma)]), np.sqrt(gamma) * ONE],
    "DepolarizingChannel": lambda p: _mixture(
        (1 - p, np.eye(2)), *((p / 3, ref.PAULI[letter]) for letter in "XYZ")
    ),
    "BitFlip": lambda p: _flip("X", p),
    "PhaseFlip": lambda p: _flip("Z", p),
    "ResetError": _reset_error,
    "ThermalRelaxationError": _relaxation,
    "PauliError": _flip,
    "QubitChannel": list,
    "Reset": lambda: [ZERO, LOWER],
}


class Step(NamedTuple):
    """`what` is a gate of the statevector reference, or the name of a constructor."""

    what: Any
    wires: tuple[int, ...] = ()
    arguments: tuple = ()
    when: tuple[tuple[str, int], ...] = ()
    postselect: int | None = None

    def build(self):
        if isinstance(self.what, ref.Op):
            gate = gate_of(self.what)
        elif self.what == "MidMeasure":
            gate = qc.MidMeasure(*self.arguments, self.wires, self.postselect)
        else:
            gate = getattr(qc, self.what)(*self.arguments, wires=self.wires)
        return qc.When(dict(self.when), gate) if self.when else gate


def circuit_of(qubits, steps):
    return qc.Circuit(qubits, [step.build() for step in steps])


def steps_of(circuit):
    """A circuit read back from its `gates`, so that it can be run with nothing compiled."""

    def step(gate):
        when = tuple(gate.conditions.items())
        if gate.name == "MidMeasure":
            return Step(gate.name, gate.wires, gate.parameters[:1], when, gate.parameters[1])
        if gate.name in KRAUS:
            return Step(gate.name, gate.wires, gate.parameters, when)
        return Step(op_of(gate), when=when)

    return list(map(step, circuit.gates))


def conjugated(matrix, wires, rho):
    return ref.apply(matrix, wires, ref.apply(matrix, wires, rho).conj().T).conj().T


def branches(qubits, steps, rho=None):
    """For each record of the latest outcomes, its share of the final density matrix."""
    found = {(): np.diag(np.eye(2**qubits, dtype=complex)[0]) if rho is None else rho}
    for step in steps:
        before, found = found, defaultdict(complex)
        for record, own in before.items():
            if any(dict(record).get(name, 0) != value for name, value in step.when):
                found[record] += own
            elif isinstance(op := step.what, ref.Op):
                found[record] += conjugated(op.matrix, op.controls + op.wires, own)
            elif step.what == "MidMeasure":
                for bit in (0, 1) if step.postselect is None else (step.postselect,):
                    key = tuple(sorted((dict(record) | {step.arguments[0]: bit}).items()))
                    found[key] += conjugated((ZERO, ONE)[bit], step.wires, own)
            else:
                kraus = KRAUS[step.what](*step.arguments)
                found[record] += sum(conjugated(matrix, step.wires, own) for matrix in kraus)
    selects = any(step.postselect is not None for step in steps)
    total = sum(map(np.trace, found.values())).real if selects else 1
    return {record: own / total for record, own in found.items()}


def run(qubits, steps, rho=None):
    return sum(branches(qubits, steps, rho).values())


def outcome_probs(qubits, steps, names):
    found = np.zeros((2,) * len(names))
    for record, own in branches(qubits, steps).items():
        found[tuple(dict(record).get(name, 0) for name in names)] += np.trace(own).real
    return found.ravel()


def reduced(rho, wires):
    qubits = len(rho).bit_length() - 1
    order = [*wires, *(wire for wire in range(qubits) if wire not in wires)]
    tensor = rho.reshape((2,) * 2 * qubits).transpose([*order, *(w + qubits for w in order)])
    return np.einsum("ajbj->ab", tensor.reshape((2 ** len(wires), 2**qubits >> len(wires)) * 2))


def entropy(rho):
    values = np.linalg.eigvalsh(rho)
    return -sum(value * np.log(value) for value in values if value > 1e-14)


def fidelity(rho, sigma):
    values = np.linalg.eigvals(rho @ sigma).real
    return np.sqrt(values[values > 1e-14]).sum() ** 2


def lindblad(hamiltonian, jumps, time, rho):
    """`jumps` are rates, and matrices on all the wires."""
    one = np.eye(len(rho))
    generator = -1j * (np.kron(hamiltonian, one) - np.kron(one, hamiltonian.T))
    for rate, jump in jumps:
        square = jump.conj().T @ jump / 2
        generator += rate * (
            np.kron(jump, jump.conj()) - np.kron(square, one) - np.kron(one, square.T)
        )
    return (scipy.linalg.expm(time * generator) @ rho.ravel()).reshape(rho.shape)


def random_density_matrix(rng, qubits, rank=None):
    factor = complex_normal(rng, 2**qubits, rank or 2**qubits)
    return factor @ factor.conj().T / np.linalg.norm(factor) ** 2


def random_kraus(rng, wires, count, strength=1.0):
    side = 2**wires
    stack = np.eye(count * side, side) + strength * complex_normal(rng, count * side, side) / side
    return np.linalg.qr(stack)[0].reshape(count, side, side)


def random_channel(rng, qubits, strength):
    name = str(rng.choice([name for name in KRAUS if name != "Reset"]))
    p, q = strength * rng.uniform(0.05, 0.95, 2)
    wires = random_wires(rng, qubits, 3 if name in ("PauliError", "QubitChannel") else 1)
    arguments = {
        "GeneralizedAmplitudeDamping": (p, q),
        "ResetError": (p / 2, q / 2),
        "ThermalRelaxationError": (q, 1.0, rng.uniform(0.3, 1.9), p),
        "PauliError": ("".join(rng.choice(list("IXYZ"), len(wires))), p),
        "QubitChannel": (random_kraus(rng, len(wires), 2, strength),),
    }
    return Step(name, wires, arguments.get(name, (p,)))


def random_gate(rng, qubits):
    names = [name for name in ref.NAMES if ref.FIXED_WIDTH.get(name, [1])[0] <= qubits]
    name, wires = str(rng.choice(names)), rng.permutation(qubits).tolist()
    count = ref.FIXED_WIDTH.get(name, [len(random_wires(rng, qubits, 3))])[0]
    controls = tuple(wires[count : count + (rng.random() < 0.3)])
    op = random_op(rng, name, wires[:count])._replace(inverted=rng.random() < 0.3)
    return Step(op._replace(controls=controls, values=(int(rng.integers(2)),) * len(controls)))


def random_steps(rng, qubits, count, strength=0.0, feedback=0.0):
    """`feedback` is the share of measurements and resets, and of steps that are conditional."""
    steps = [Step(random_op(rng, "Rot", [wire])) for wire in range(qubits)]
    known = []
    for _ in range(count):
        wire, kind = (int(rng.integers(qubits)),), rng.random()
        if kind < feedback / 4:
            step = Step("Reset", wire)
        elif kind < feedback:
            steps.append(Step(random_op(rng, "Rot", wire)))
            postselect = int(rng.integers(2)) if rng.random() < 0.2 else None
            step = Step("MidMeasure", wire, (str(rng.choice(list("abc"))),), (), postselect)
        elif strength and rng.random() < 0.5:
            step = random_channel(rng, qubits, strength)
        else:
            step = random_gate(rng, qubits)
        if known and rng.random() < feedback:
            names = rng.permutation(sorted(set(known)))[: rng.integers(1, 3)]
            step = step._replace(when=tuple((str(name), int(rng.integers(2))) for name in names))
        known += step.arguments if step.what == "MidMeasure" else ()
        steps.append(step)
    return steps
