"""`Evolve` on a density matrix, against the exponential of the whole superoperator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from tests.circuits import reference as ref
from tests.circuits.random_inputs import all_nan, assert_close, complex_normal, random_hermitian

from . import reference as dense

RNG = np.random.default_rng(0)
WORDS = [0.5, -0.8, 0.3], ["X0 Y1", "Y0", "Z1"]
MATRIX, START = random_hermitian(RNG, 1), dense.random_density_matrix(RNG, 2)
PAIR, SINGLE = complex_normal(RNG, 4, 4) / 4, complex_normal(RNG, 2, 2) / 2
Z = qc.PauliSum([1.0], ["Z0"])


def test_decay_at_a_rate_that_changes():
    gate = qc.Evolve([], 0.0, 2.0, dissipators=[(lambda t, _: t**2, dense.LOWER, 0)])
    kept = np.exp(-8 / 3)
    expected = np.array([[2 - kept, kept**0.5], [kept**0.5, kept]]) / 2
    assert_close(qc.density_matrix(qc.Circuit(1, [qc.Hadamard(0), gate]), [0]), expected, 1e-8)


@pytest.mark.slow
def test_the_gradient_in_everything():
    """Dissipators as known words, as traced words and as a matrix, between gates and channels."""
    weights = random_hermitian(RNG, 2)

    def found(p):
        terms = [(lambda t, a: a, qc.PauliSum(*WORDS)), qc.Hermitian(p[1] * MATRIX, 1)]
        jumps = [(p[2], dense.LOWER, 1), (0.4, SINGLE + p[3] * dense.ONE, 0), (p[4], PAIR, [1, 0])]
        pulse = qc.Evolve(terms, 0.0, p[5], p[0], dissipators=jumps, rtol=1e-10)
        gates = qc.AmplitudeDamping(p[4], 0), pulse, qc.Reset(1), qc.CRY(p[0], [0, 1])
        return qc.expval(qc.Circuit(2, gates), qc.Hermitian(weights, [0, 1]), initial_state=START)

    def expected(p):
        hamiltonian = p[0] * ref.pauli_sum(*WORDS, 2) + p[1] * ref.embed(MATRIX, [1], 2)
        jumps = [
            (p[2], dense.LOWER, [1]),
            (0.4, SINGLE + p[3] * dense.ONE, [0]),
            (p[4], PAIR, [1, 0]),
        ]
        rho = dense.run(2, [dense.Step("AmplitudeDamping", (0,), (p[4],))], START)
        rho = dense.lindblad(hamiltonian, [(r, ref.embed(*on, 2)) for r, *on in jumps], p[5], rho)
        after = dense.Step("Reset", (1,)), dense.Step(ref.Op("CRY", (0, 1), p[:1]))
        return np.trace(weights @ dense.run(2, after, rho)).real

    point = np.array([0.9, 0.6, 0.0, 0.2, 0.3, 1.4])
    assert_close(
        jax.value_and_grad(found)(point), (expected(point), ref.gradient(expected, point)), 1e-8
    )


@pytest.mark.slow
def test_pulses_under_conditions_and_controls():
    hamiltonian = qc.PauliSum([0.7], ["Y1"])
    gates = [
        *(qc.RY(1.0, 0), qc.Hadamard(2), qc.MidMeasure("a", 0)),
        qc.When({"a": 1}, qc.Evolve(hamiltonian, 0.0, 1.0).controlled(2)),
        qc.When(
            {"a": 0},
            qc.Evolve([], 0.0, 1.0, dissipators=[(qc.Piecewise([0.2, 0.6]), dense.LOWER, 2)]),
        ),
    ]
    steps = [
        *dense.steps_of(qc.Circuit(3, gates[:3])),
        dense.Step(ref.Op("CRY", (2, 1), [1.4]), when=(("a", 1),)),
        dense.Step("AmplitudeDamping", (2,), (1 - np.exp(-0.4),), (("a", 0),)),
    ]
    assert_close(qc.density_matrix(qc.Circuit(3, gates), range(3)), dense.run(3, steps), 1e-7)


@pytest.mark.slow
def test_a_time_series_that_decays_far():
    times = np.linspace(0, 12, 13)

    def found(p):
        def step(ends):
            turn = [(p[0], qc.PauliSum([0.5], ["X0"]))]
            return qc.Circuit(1, qc.Evolve(turn, *ends, dissipators=[(p[1], ref.PAULI["X"], 0)]))

        return qc.trajectory(step, (times[:-1], times[1:]), qc.Expval(Z)).sum()

    def expected(p):
        return jnp.sum(jnp.cos(p[0] * times[1:]) * jnp.exp(-2 * p[1] * times[1:]))

    gradient = jax.jit(jax.value_and_grad(found))
    for point in jnp.array([[2.0, 0.1], [2.0, 3.0]]):
        assert_close(gradient(point), jax.value_and_grad(expected)(point), 1e-7)
    assert all_nan(gradient(jnp.array([2.0, -0.1])))
