"""Seeded random circuits with channels and feedback, against dense NumPy."""

import jax
import numpy as np
import pytest
import scipy.linalg

from adjoint import circuits as qc
from tests.circuits import reference as ref
from tests.circuits.random_inputs import assert_close, random_hermitian

from . import reference as dense


def moved(steps, rng, t):
    """Each angle, rate and matrix moved by `t`, along a path that keeps it valid."""

    def matrix(given):
        turn = scipy.linalg.expm(1j * t * random_hermitian(rng, given.shape[-1].bit_length() - 1))
        return given @ turn

    found = []
    for step in steps:
        if isinstance(op := step.what, ref.Op):
            op = op._replace(angles=op.angles + t * rng.normal(size=len(op.angles)))
            step = step._replace(what=op)
        elif step.what == "QubitChannel":
            step = step._replace(arguments=(matrix(step.arguments[0]),))
        else:
            own = [x if isinstance(x, str) else x * (1 + t * rng.uniform()) for x in step.arguments]
            step = step._replace(arguments=tuple(own))
        found.append(step)
    return found


def check(seed, qubits, count, strength, feedback, backend="native"):
    rng = np.random.default_rng(seed)
    steps = dense.random_steps(rng, qubits, count, strength, feedback)
    names = sorted({step.arguments[0] for step in steps if step.what == "MidMeasure"})[:2]
    matrix, weights = random_hermitian(rng, qubits), rng.normal(size=2 ** len(names))

    def path(t):
        return moved(steps, np.random.default_rng(seed), t)

    def expected(t):
        chances = dense.outcome_probs(qubits, path(t), names)
        return np.trace(matrix @ dense.run(qubits, path(t))).real + weights @ chances

    def loss(circuit):
        wanted = qc.DensityMatrix(range(qubits)), qc.Probs([], outcomes=names)
        rho, chances = qc.measure(circuit, wanted, backend=backend)
        return (matrix.T * rho).sum().real + weights @ chances, rho

    (value, rho), gradient = jax.value_and_grad(loss, has_aux=True)(
        dense.circuit_of(qubits, path(np.float64(0)))
    )
    assert_close(rho, dense.run(qubits, steps), 1e-11)
    assert_close(value, expected(0.0), 1e-11)
    direction = ref.slope(lambda t: jax.tree.leaves(dense.circuit_of(qubits, path(t))), 0.0, 1.0)
    slope = sum(
        (a * b).sum().real for a, b in zip(jax.tree.leaves(gradient), direction, strict=True)
    )
    assert_close(slope, ref.slope(expected, 0.0, 1.0, 2e-4), 1e-8)


@pytest.mark.quick
def test_channels_and_feedback():
    check(1, qubits=3, count=30, strength=1.0, feedback=0.3)


@pytest.mark.parametrize("seed", [5, 9, 12])
def test_a_few_measurements_on_a_statevector(seed):
    check(seed, qubits=4, count=12, strength=0, feedback=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param((2, 3, 30, 1.0, 0.3, "xla"), id="xla"),
        pytest.param((3, 4, 200, 0.02, 0), id="weak, in several steps"),
        pytest.param((4, 2, 300, 1.0, 0), id="strong, with more stretches than checkpoints"),
        pytest.param((6, 2, 60, 0, 0.6), id="feedback alone"),
        pytest.param((8, 8, 30, 0.3, 0.1), id="several tiles"),
    ],
)
def test_other_shapes(case):
    check(*case)
