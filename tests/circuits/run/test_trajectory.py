"""Measurements after every step, against a dense loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

from adjoint import circuits as qc
from tests.circuits import random_inputs as rand
from tests.circuits import reference as ref
from tests.circuits.random_inputs import BACKENDS, all_nan, assert_close

X, Z = qc.PauliSum([1.0], ["X0"]), qc.PauliSum([1.0], ["Z0"])


def turn(angle):
    return qc.Circuit(1, qc.RX(angle, wires=0))


@pytest.mark.quick
@pytest.mark.parametrize("backend", BACKENDS)
def test_gates_pulses_and_measurements_of_every_step(backend):
    rng = np.random.default_rng(0)
    start, unitary, words = rand.random_state(rng, 3), rand.random_unitary(rng, 2), ["X0 Y2", "Z1"]
    weights = rng.normal(size=(4, 3))

    def library(p):
        def step(x):
            pulse = qc.Evolve(qc.PauliSum(p[9:11], words), 0.0, x["time"])
            gates = [qc.RY(x["angle"], wires=1), pulse, qc.CRX(p[8], wires=[1, 0])]
            return qc.Circuit(3, [gates, qc.QubitUnitary(unitary, wires=[2, 1])])

        wanted = qc.Expval(p[11] * Z), qc.Probs([2])
        xs = {"angle": p[:4], "time": p[4:8]}
        z, probs = qc.trajectory(step, xs, wanted, initial_state=start, backend=backend)
        return jnp.sum(weights * jnp.column_stack([z, probs]))

    def dense(p):
        state, total = start, 0
        for angle, time, own in zip(p[:4], p[4:8], weights, strict=True):
            state = ref.run(3, [ref.Op("RY", (1,), [angle])], state)
            state = expm(-1j * time * ref.pauli_sum(p[9:11], words, 3)) @ state
            ops = [ref.Op("CRX", (1, 0), [p[8]]), ref.Op("QubitUnitary", (2, 1), (), unitary)]
            state = ref.run(3, ops, state)
            total += own @ [p[11] * ref.expval(ref.pauli("ZII"), state), *ref.probs([2], state)]
        return total

    point = rng.normal(size=12)
    found = jax.jit(jax.value_and_grad(library))(point)
    assert_close(found, (dense(point), ref.gradient(dense, point)), 1e-7)


@pytest.mark.slow
def test_it_composes_with_jaxs_transforms():
    def library(angles, **options):
        return qc.trajectory(turn, angles, qc.Expval(Z), **options)

    def closed_form(angles):
        return jnp.cos(jnp.cumsum(angles))

    angles = jnp.array([[0.3, -0.8, 0.5], [1.0, 0.2, 0.1]])
    assert_close(jax.vmap(jax.hessian(library))(angles), jax.vmap(jax.hessian(closed_form))(angles))
    forward = jax.jacfwd(lambda a: library(a, gradient="forward"))
    assert_close(forward(angles[0]), jax.jacfwd(closed_form)(angles[0]))


@pytest.mark.slow
def test_smooth_pulses_are_rebuilt_even_where_the_loss_does_not_look():
    def library(slopes):
        def step(slope):
            return qc.Circuit(1, qc.Evolve([(lambda t, a: a * t, X)], 0.0, 1.0, slope))

        return qc.trajectory(step, slopes, qc.Expval(Z))[1]

    slopes = jnp.array([0.4, 0.5, 0.9, 1.3])
    assert_close(jax.jit(jax.grad(library))(slopes), -np.sin(0.9) * np.array([1, 1, 0, 0]), 1e-7)


def test_each_step_draws_its_own_shots():
    wanted = qc.Expval(Z, shots=2000)
    found = qc.trajectory(turn, [np.pi / 2, 0.0, 0.0], wanted, key=jax.random.key(0))
    assert len(set(found.tolist())) == 3
    assert np.abs(found).max() < 0.1


@pytest.mark.parametrize("length", [5, 500])
@pytest.mark.optimised
def test_the_statevectors_of_a_gradient(length):
    words = qc.PauliSum(np.ones(16), [f"Z{wire}" for wire in range(16)])

    def loss(angles):
        return jnp.sum(qc.trajectory(qc.hardware_efficient, angles, qc.Expval(words)) ** 2)

    compiled = jax.jit(jax.grad(loss)).lower(np.ones((length, 1, 16, 2))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes / (16 << 16) < 8


def test_bad_input_names_its_step():
    def z(angles):
        return qc.trajectory(turn, angles, qc.Expval(Z))

    angles = jnp.array([0.1, 0.2, jnp.nan])
    with pytest.raises(ValueError, match=r"In step 2: .*NaN"):
        z(angles)
    assert all_nan(jax.jit(jax.value_and_grad(lambda a: z(a)[0]))(angles))
    with pytest.raises(ValueError, match="one leading axis"):
        z(0.1)
    with pytest.raises(TypeError, match="Expected a Circuit"):
        qc.trajectory(lambda a: qc.RX(a, wires=0), angles, qc.Expval(Z))
    with pytest.raises(ValueError, match="initial_state"):
        qc.trajectory(lambda _: qc.Circuit(1, qc.BasisState([1], wires=0)), angles, qc.Expval(Z))
