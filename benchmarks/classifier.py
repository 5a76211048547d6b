"""classifier-8: 256 samples, an RY embedding, four layers of Rot and a CNOT ring, and Z0."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adjoint import circuits as qc

from . import plain_jax
from .contenders import Contender

QUBITS = 8
RING = [(wire, (wire + 1) % QUBITS) for wire in range(QUBITS)]
_RNG = np.random.default_rng(0)
WEIGHTS, FEATURES = _RNG.normal(size=(4, QUBITS, 3)), _RNG.normal(size=(256, QUBITS))
LABELS = _RNG.choice([-1.0, 1.0], 256)


def circuit(weights: Any, features: Any) -> qc.Circuit:
    def one_layer(angles: jax.Array) -> list[qc.Gate]:
        return [qc.layer(qc.Rot, angles, wires=range(QUBITS)), qc.layer(qc.CNOT, wires=RING)]

    return qc.Circuit(
        QUBITS, [qc.layer(qc.RY, features, wires=range(QUBITS)), qc.repeat(one_layer, weights)]
    )


def _predict(backend: str, weights: jax.Array, features: jax.Array) -> jax.Array:
    return qc.expval(circuit(weights, features), qc.PauliSum([1.0], ["Z0"]), backend=backend)


def _predict_plainly(apply: Any, weights: jax.Array, features: jax.Array) -> jax.Array:
    """Each Rot is one matrix, and the whole ring one permutation."""
    source = np.arange(2**QUBITS)
    for control, target in reversed(RING):
        source ^= (source >> QUBITS - 1 - control & 1) << QUBITS - 1 - target
    state = plain_jax.zero_state(QUBITS, weights)
    for wire, feature in enumerate(features):
        state = apply(plain_jax.ry(feature), wire, state)
    for angles in weights:
        for wire, (phi, theta, omega) in enumerate(angles):
            factors = plain_jax.rz(omega), plain_jax.ry(theta), plain_jax.rz(phi)
            state = apply(jnp.linalg.multi_dot(factors, precision="highest"), wire, state)
        state = state[source]
    halves = jnp.sum((state.real**2 + state.imag**2).reshape(2, -1), axis=1)
    return halves[0] - halves[1]


def _contender(predict: Any, dtype: Any) -> Contender:
    def loss(weights: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.mean((jax.vmap(predict, (None, 0))(weights, features) - labels) ** 2)

    inputs = [jnp.asarray(x, dtype) for x in (WEIGHTS, FEATURES, LABELS)]
    return functools.partial(jax.jit(jax.value_and_grad(loss)), *inputs)


def ours(dtype: Any = np.float64, backend: str = "auto") -> Contender:
    return _contender(functools.partial(_predict, backend), dtype)


def plain(dtype: Any = np.float64) -> dict[str, Contender]:
    forms = {"plain JAX (fused)": plain_jax.apply, "plain JAX (einsum)": plain_jax.contract}
    return {
        name: _contender(functools.partial(_predict_plainly, fn), dtype)
        for name, fn in forms.items()
    }


def lightning() -> dict[str, Contender]:
    """Prebuilt tapes, with each Rot already written as the three rotations that it can train."""
    import pennylane as qml

    trained = []
    for angles in WEIGHTS:
        for wire, row in enumerate(angles):
            trained += [
                gate(a, wire) for gate, a in zip((qml.RZ, qml.RY, qml.RZ), row, strict=True)
            ]
        trained += [qml.CNOT(pair) for pair in RING]
    tapes = [
        qml.tape.QuantumScript(
            [qml.RY(x, wire) for wire, x in enumerate(features)] + trained,
            [qml.expval(qml.Z(0))],
            trainable_params=list(range(QUBITS, QUBITS + WEIGHTS.size)),
        )
        for features in FEATURES
    ]
    device = qml.device("lightning.qubit", wires=QUBITS)
    config = device.setup_execution_config(qml.devices.ExecutionConfig(gradient_method="adjoint"))

    def call() -> tuple[Any, Any]:
        values, jacobian = map(np.array, device.execute_and_compute_derivatives(tapes, config))
        return np.mean((values - LABELS) ** 2), 2 * (values - LABELS) @ jacobian / len(LABELS)

    return {"Lightning": call}
