"""MindQuantum's adjoint gradient. It has no build for the Python that the newest JAX needs."""

import os
from collections.abc import Callable
from typing import Any

import mindquantum as mq
import numpy as np
from mindquantum.core import gates

from .worker import serve

_ONE_OF_A_KIND = {
    **{"RX": gates.RX, "RY": gates.RY, "RZ": gates.RZ, "IsingXX": gates.Rxx, "IsingZZ": gates.Rzz},
    **{"Hadamard": gates.H, "PauliX": gates.X, "T": gates.T, "SWAP": gates.SWAP},
}


def _gates(name: str, wires: list[int], angle: str | None) -> list[Any]:
    if name in ("CNOT", "CZ"):
        return [(gates.X if name == "CNOT" else gates.Z).on(wires[1], wires[0])]
    if name.endswith("Excitation"):
        first, *rest = wires
        frame = [gates.X.on(wire, first) for wire in rest]
        frame += [gates.X.on(wire) for wire in rest[: len(rest) // 2]]
        return [*frame, gates.RY(angle).on(first, rest), *reversed(frame)]
    gate = _ONE_OF_A_KIND[name]
    return [(gate(angle) if angle else gate).on(wires)]


def prepare(job: dict[str, Any]) -> Callable[[], Any]:
    names = (f"a{i}" for i in range(len(job["angles"])))
    circuit = mq.Circuit()
    for name, wires, has_angle in job["gates"]:
        circuit += mq.Circuit(_gates(name, wires, next(names) if has_angle else None))
    operator = mq.QubitOperator()
    for coefficient, word in zip(job["coefficients"], job["words"], strict=True):
        operator += mq.QubitOperator(word, coefficient)
    hamiltonian = mq.Hamiltonian(operator)
    if job["sparse"]:
        hamiltonian.sparse(job["qubits"])
    simulator = mq.Simulator("mqvector", job["qubits"])
    fn = simulator.get_expectation_with_grad(hamiltonian, circuit, parallel_worker=os.cpu_count())
    angles = np.array(job["angles"])

    def work() -> Any:
        value, gradient = fn(angles)
        return value.real.item(), gradient.real.ravel().tolist()

    return work


if __name__ == "__main__":
    serve(prepare)
