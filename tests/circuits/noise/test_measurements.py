"""Everything that can be asked of a mixed state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from adjoint import circuits as qc
from tests.circuits import reference as ref
from tests.circuits.random_inputs import assert_close, random_hermitian, random_state

from . import reference as dense

RNG = np.random.default_rng(0)
START, TARGET = (dense.random_density_matrix(RNG, 3, rank) for rank in (2, 8))
STEPS = dense.random_steps(RNG, 3, 6, 0.5)
VECTOR, MATRIX = random_state(RNG, 3), random_hermitian(RNG, 2)
WORDS = [0.5, -1.2, 0.3], ["X0 Y2", "Y1", "Z0 Z1"]
SUM = qc.PauliSum(*WORDS)


def moments(operator, rho):
    mean = np.trace(operator @ rho).real
    return mean, np.trace(operator @ operator @ rho).real - mean**2


def test_exact_measurements():
    observables = {
        "sum": (SUM, ref.pauli_sum(*WORDS, 3)),
        "matrix": (qc.Hermitian(MATRIX, [2, 0]), ref.embed(MATRIX, [2, 0], 3)),
        "sparse": (
            qc.SparseHamiltonian(scipy.sparse.csr_array(MATRIX)),
            np.kron(MATRIX, np.eye(2)),
        ),
        "state": (qc.Projector(VECTOR, range(3)), np.outer(VECTOR, VECTOR.conj())),
    }
    rho = dense.run(3, STEPS, START)
    wanted = {name: (qc.Expval(own), qc.Var(own)) for name, (own, _) in observables.items()}
    expected = {name: moments(matrix, rho) for name, (_, matrix) in observables.items()}
    y_mean, pair = np.trace(ref.pauli("IYI") @ rho).real, dense.reduced(rho, [2, 0])
    for name, measurement, value in [
        ("probs", qc.Probs([2, 0]), np.diag(pair).real),
        (
            "in Y",
            qc.Probs(basis=qc.PauliSum([1.0], ["Y1"])),
            np.array([1 + y_mean, 1 - y_mean]) / 2,
        ),
        ("reduced", qc.DensityMatrix([2, 0]), pair),
        ("entropy", qc.Entropy([2, 0]), dense.entropy(pair)),
        ("purity", qc.Purity(), np.trace(rho @ rho).real),
        ("to a vector", qc.Fidelity(VECTOR), np.vdot(VECTOR, rho @ VECTOR).real),
        ("to a matrix", qc.Fidelity(TARGET), dense.fidelity(rho, TARGET)),
    ]:
        wanted[name], expected[name] = measurement, value
    assert_close(qc.measure(dense.circuit_of(3, STEPS), wanted, initial_state=START), expected)


@pytest.mark.slow
def test_shots():
    rho, shots = dense.run(3, STEPS), 40_000
    wanted = qc.Expval(SUM, shots=shots), qc.Var(SUM, shots=shots), qc.Counts([2, 1], shots=shots)
    mean, variance, counts = qc.measure(dense.circuit_of(3, STEPS), wanted, key=jax.random.key(0))
    assert_close((mean, variance), moments(ref.pauli_sum(*WORDS, 3), rho), 0.03)
    assert_close(counts / shots, np.diag(dense.reduced(rho, [2, 1])).real, 0.01)


def test_a_pure_state_needs_no_density_matrix():
    circuit = qc.Circuit(20, [qc.RY(0.8, 0), qc.CNOT([0, 19])])
    weights = np.array([np.cos(0.4), np.sin(0.4)]) ** 2
    found = qc.measure(circuit, (qc.Entropy(range(19)), qc.Purity([0]), qc.Entropy()))
    assert_close(found, (-weights @ np.log(weights), weights @ weights, 0.0))


@pytest.mark.slow
def test_entropy_and_fidelity_at_repeated_and_at_zero_eigenvalues():
    def steps(p):
        gates = ref.Op("RY", (0,), p[:1]), ref.Op("CNOT", (0, 1)), ref.Op("RX", (0,), p[1:2])
        return [*map(dense.Step, gates), dense.Step("PhaseFlip", (0,), (p[2],))]

    def target(p):
        return (1 - p[2]) * np.eye(4) / 4 + p[2] * np.diag([1.0, 0, 0, 0])

    def found(p):
        wanted = qc.Entropy([1]), qc.Entropy(), qc.Fidelity(target(p))
        return jnp.stack(qc.measure(dense.circuit_of(2, steps(p)), wanted))

    def expected(p):
        rho = dense.run(2, steps(p))
        entropies = dense.entropy(dense.reduced(rho, [1])), dense.entropy(rho)
        return np.array([*entropies, dense.fidelity(rho, target(p))])

    point = np.array([np.pi / 2, 0.4, 0.3])
    derivatives = jax.jit(lambda p: (jax.jacrev(found)(p), jax.hessian(found)(p)))
    slopes, curvature = derivatives(point)
    assert_close(slopes, ref.gradient(expected, point).T, 1e-8)
    assert_close(curvature, np.moveaxis(ref.hessian(expected, point), -1, 0), 1e-5)
    # With no noise the state is pure, and its entropy is infinitely steep in the rate alone.
    slopes, _ = derivatives(point * [1, 1, 0])
    assert np.isnan(slopes[1, 2])
    assert_close(slopes[1, :2], np.zeros(2))


@pytest.mark.slow
def test_a_trajectory_with_feedback_and_its_gradient():
    def steps(angle, rate):
        return [
            dense.Step(ref.Op("IsingXX", (0, 1), [angle])),
            dense.Step("AmplitudeDamping", (0,), (rate,)),
            dense.Step("MidMeasure", (1,), ("a",)),
            dense.Step("Reset", (1,)),
            dense.Step(ref.Op("RY", (0,), [0.4]), when=(("a", 1),)),
        ]

    def found(p):
        def step(angle):
            return dense.circuit_of(2, steps(angle, p[0]))

        chances, purities = qc.trajectory(step, p[1:], (qc.Probs(outcomes="a"), qc.Purity()))
        return jnp.sum(chances[:, 1] * purities)

    def expected(p):
        total, so_far = 0, []
        for angle in p[1:]:
            so_far += steps(angle, p[0])
            rho = dense.run(2, so_far)
            total += dense.outcome_probs(2, so_far, "a")[1] * np.trace(rho @ rho).real
        return total

    point = np.array([0.2, 0.7, -1.1, 0.5, 2.0])
    value, slopes = jax.value_and_grad(found)(point)
    assert_close((value, slopes), (expected(point), ref.gradient(expected, point)))
