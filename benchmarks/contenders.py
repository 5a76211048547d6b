"""Each library's best form of value and gradient on a circuit workload."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adjoint import circuits as qc

from .worker import Worker
from .workloads import Workload

Contender = Callable[[], tuple[Any, Any]]


def _sparse_may_pay(workload: Workload) -> bool:
    """Only while the matrix is small: a large one is slower than the terms that it sums."""
    flips = {frozenset(f[1:] for f in word.split() if f[0] != "Z") for word in workload.words}
    return len(flips) << workload.qubits <= 2**23


def energy_function(workload: Workload, **options: Any) -> Callable[[jax.Array], Any]:
    circuit, observable = workload.circuit(), workload.observable()
    return jax.jit(
        jax.value_and_grad(
            lambda angles: qc.expval(circuit.with_angles(angles), observable, **options)
        )
    )


def ours(workload: Workload, backend: str = "auto", dtype: Any = np.float64) -> Contender:
    fn, angles = energy_function(workload, backend=backend), jnp.asarray(workload.angles, dtype)
    return lambda: fn(angles)


def lightning(
    workload: Workload, device_name: str = "lightning.qubit", dtype: Any = np.complex128
) -> dict[str, Contender]:
    """The device called directly, on a prebuilt tape, with each form of the Hamiltonian."""
    import pennylane as qml

    wires = range(workload.qubits)
    gates = [getattr(qml, g.name)(*a, wires=g.wires) for g, a in workload.with_each_angle()]
    words = [
        qml.pauli.PauliWord({int(f[1:]): f[0] for f in word.split()}).operation(wire_order=[0])
        for word in workload.words
    ]
    forms = {"Lightning": qml.Hamiltonian(workload.coefficients, words)}
    if _sparse_may_pay(workload):
        matrix = forms["Lightning"].sparse_matrix(wire_order=wires)
        forms["Lightning (sparse)"] = qml.SparseHamiltonian(matrix, wires=wires)
    device = qml.device(device_name, wires=workload.qubits, c_dtype=np.dtype(dtype).type)
    config = device.setup_execution_config(qml.devices.ExecutionConfig(gradient_method="adjoint"))

    def contender(observable: Any) -> Contender:
        trained = list(range(len(workload.angles)))
        tape = qml.tape.QuantumScript(gates, [qml.expval(observable)], trainable_params=trained)

        def call() -> tuple[Any, Any]:
            (value,), (gradient,) = device.execute_and_compute_derivatives([tape], config)
            return value, np.array(gradient)

        return call

    return {name: contender(observable) for name, observable in forms.items()}


def qulacs(workload: Workload) -> dict[str, Contender]:
    """Its gradient call returns no value, so the value takes a forward run of its own."""
    import qulacs

    count = workload.qubits
    circuit = qulacs.ParametricQuantumCircuit(count)
    for gate, angle in workload.with_each_angle():
        if gate.name in _PAULI_ROTATIONS:  # its angles have the opposite sign
            letters = _PAULI_ROTATIONS[gate.name]
            if len(letters) == 1:
                getattr(circuit, f"add_parametric_{gate.name}_gate")(*gate.wires, -angle[0])
            else:
                circuit.add_parametric_multi_Pauli_rotation_gate(
                    list(gate.wires), letters, -angle[0]
                )
        elif gate.has_angle:
            return {}  # it has no excitation gates with a gradient
        else:
            name = {"Hadamard": "H", "PauliX": "X"}.get(gate.name, gate.name)
            getattr(circuit, f"add_{name}_gate")(*gate.wires)
    observable = qulacs.Observable(count)
    for coefficient, word in zip(workload.coefficients, workload.words, strict=True):
        observable.add_operator(coefficient, " ".join(f"{f[0]} {f[1:]}" for f in word.split()))
    state = qulacs.QuantumState(count)

    def call() -> tuple[Any, Any]:
        state.set_zero_state()
        circuit.update_quantum_state(state)
        return observable.get_expectation_value(state), -np.array(circuit.backprop(observable))

    return {"Qulacs": call}


_PAULI_ROTATIONS = {"RX": [1], "RY": [2], "RZ": [3], "IsingXX": [1, 1], "IsingZZ": [3, 3]}


def mindquantum(workload: Workload) -> dict[str, Contender]:
    """Under the Python that `MINDQUANTUM_PYTHON` names, if there is one."""
    if not os.access(python := os.environ.get("MINDQUANTUM_PYTHON", ""), os.X_OK):
        return {}
    job = {**dataclasses.asdict(workload), "angles": workload.angles.tolist()}
    forms = {"MindQuantum": False} | (
        {"MindQuantum (sparse)": True} if _sparse_may_pay(workload) else {}
    )
    return {
        name: Worker(
            "benchmarks.mindquantum_worker", {**job, "sparse": sparse}, os.path.abspath(python)
        )
        for name, sparse in forms.items()
    }
