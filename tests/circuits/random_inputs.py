"""Seeded random gates, matrices and states, and the library's form of a reference gate."""

import jax
import numpy as np

from adjoint import circuits as qc

from . import reference as ref

BACKENDS = ["native", "xla"]


def complex_normal(rng, *shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def random_state(rng, qubits):
    state = complex_normal(rng, 2**qubits)
    return state / np.linalg.norm(state)


def random_unitary(rng, qubits):
    return np.linalg.qr(complex_normal(rng, 2**qubits, 2**qubits))[0]


def random_hermitian(rng, qubits):
    matrix = complex_normal(rng, 2**qubits, 2**qubits)
    return (matrix + matrix.conj().T) / 2 ** (1 + qubits / 2)


def random_direction(rng, tree):
    """A pytree like `tree`, with each leaf of unit norm."""

    def like(leaf):
        values = complex_normal(rng, *np.shape(leaf))
        values = values if np.iscomplexobj(leaf) else np.real(values)
        return np.asarray(values / np.linalg.norm(values))

    return jax.tree.map(like, tree)


def random_wires(rng, qubits, most):
    return tuple(rng.permutation(qubits)[: rng.integers(1, min(most, qubits) + 1)].tolist())


def random_words(rng, qubits, count):
    return [
        " ".join(f"{rng.choice(list('XYZ'))}{wire}" for wire in random_wires(rng, qubits, qubits))
        for _ in range(count)
    ]


def random_op(rng, name, wires):
    count = len(wires)
    angles = ref.FIXED_WIDTH[name][1] if name in ref.FIXED_WIDTH else ref.ANY_WIDTH[name][0]
    option = {
        "PauliRot": lambda: "".join(rng.choice(list("IXYZ"), count)),
        "PCPhase": lambda: int(rng.integers(2**count + 1)),
        "MultiControlledX": lambda: tuple(rng.integers(2, size=count - 1).tolist()),
        "QubitUnitary": lambda: random_unitary(rng, count),
        "DiagonalQubitUnitary": lambda: np.exp(1j * rng.uniform(0, 7, 2**count)),
    }.get(name, lambda: None)()
    return ref.Op(name, tuple(wires), rng.uniform(-4, 4, angles), option)


def random_ops(rng, qubits):
    """Every gate that fits, in any order and on any wires; some inverted, some controlled."""
    ops = []
    for name in map(str, rng.permutation(ref.NAMES)):
        count = ref.FIXED_WIDTH.get(name, [len(random_wires(rng, qubits, 6))])[0]
        if count > qubits:
            continue
        wires = rng.permutation(qubits).tolist()
        controls = tuple(wires[count : count + rng.choice([0, 0, 0, 1, 1, 2, 4])])
        values = tuple(rng.integers(2, size=len(controls)).tolist())
        op = random_op(rng, name, wires[:count])
        ops.append(op._replace(inverted=rng.random() < 0.3, controls=controls, values=values))
    return ops


def gate_of(op):
    make = getattr(qc, op.name)
    if op.name == "MultiControlledX":
        gate = make(op.wires, op.option)
    else:
        gate = make(*op.angles, *([] if op.option is None else [op.option]), wires=op.wires)
    gate = gate.inverse() if op.inverted else gate
    return gate.controlled(op.controls, op.values) if op.controls else gate


def circuit_of(qubits, ops):
    return qc.Circuit(qubits, map(gate_of, ops))


def with_angles(ops, angles):
    parts = np.split(angles, np.cumsum([len(op.angles) for op in ops])[:-1])
    return [op._replace(angles=part) for op, part in zip(ops, parts, strict=True)]


def assert_close(actual, expected, tolerance=1e-9):
    assert jax.tree.leaves(expected)

    def one(a, e):
        assert np.shape(a) == np.shape(e)
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(one, actual, expected)


def all_nan(tree):
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and all(np.isnan(leaf).all() for leaf in leaves)
