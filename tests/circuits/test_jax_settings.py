"""Valid programs under JAX's own debugging and precision settings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from adjoint import circuits as qc
from tests.circuits.random_inputs import BACKENDS, all_nan
from tests.jax_settings import every_check

X = np.array([[0.0, 1.0], [1.0, 0.0]])
Z = qc.PauliSum([1.0], ["Z0"])


def z(x, backend="auto"):
    return qc.expval(qc.Circuit(2, [qc.RY(x, 0), qc.CNOT([0, 1])]), Z, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "setting", [pytest.param(jax.disable_jit, marks=pytest.mark.slow), every_check]
)
def test_value_gradient_and_curvature(setting, backend):
    f = functools.partial(z, backend=backend)
    with setting():
        found = f(0.4), *jax.jvp(jax.grad(f), (0.4,), (1.0,))
    np.testing.assert_allclose(found, [np.cos(0.4), -np.sin(0.4), -np.cos(0.4)])


def everything(x):
    """Numbers of every dtype and origin. Of itself it mixes none."""
    flag, dense = (x > 0).astype(jnp.int32), qc.Hermitian(X, 0)
    gates = [
        qc.StatePrep([0.6, 0.8j], 2),
        qc.BasisState(flag[None], 1),
        qc.RX(flag, 0),
        qc.RZ(np.float32(0.3), 0),
        qc.QubitUnitary(X, 1),
        qc.DiagonalQubitUnitary(np.array([1, 1j], np.complex64), 0),
        qc.qaoa([(0, 1, np.float32(2))], x[None], [0.2]),
    ]
    paulis = x * qc.PauliSum(np.float32([1, 2]), ["X0", "Y1"]) @ qc.PauliSum([1], ["Z2"]) + 1
    sparse = qc.SparseHamiltonian(scipy.sparse.csr_array(X))
    mixed = x * dense @ dense + qc.Projector(flag[None], 2) + sparse
    exact = qc.Expval(paulis), qc.Expval(mixed), qc.Var(dense), qc.Probs(basis=dense), qc.State()
    drawn = qc.Expval(paulis, shots=9), qc.Var(Z, shots=9), qc.Probs(shots=9), qc.Sample(shots=3)
    circuit = qc.Circuit(3, gates)
    exact, drawn = qc.measure(circuit, (exact, drawn), key=jax.random.key(0))
    return sum(jnp.sum(one.real**2) for one in exact), (drawn, circuit.angles, circuit.matrices)


@pytest.mark.slow
def test_every_kind_of_gate_and_measurement():
    both, x = jax.value_and_grad(everything, has_aux=True), jnp.float64(0.4)
    # With no jit, the checks see every intermediate value.
    with jax.disable_jit(), every_check():
        found = both(x)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, jax.jit(both)(x))


def pulsed(a):
    drive = qc.Evolve([(lambda t, a: a * t, qc.PauliSum([1.0], ["X0"]))], 0.0, 1.0, a)
    return qc.expval(qc.Circuit(1, [drive]), Z)


@pytest.mark.slow
def test_a_double_precision_pulse_inside_a_single_precision_program():
    def double(a):
        with jax.enable_x64(True):
            return pulsed(a.astype(jnp.float64)).astype(jnp.float32)

    with jax.enable_x64(False):
        found = jax.jit(jax.value_and_grad(double))(0.4)
    np.testing.assert_allclose(found, [np.cos(0.4), -np.sin(0.4)], rtol=1e-6)


def test_debug_nans_reports_a_true_nan():
    circuit = jax.tree.map(lambda a: a * np.nan, qc.Circuit(1, [qc.RX(0.1, 0)]))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        qc.state(circuit)
    assert all_nan(jax.jit(qc.state)(circuit))


@pytest.mark.parametrize("backend", BACKENDS)
def test_double_precision_inside_a_single_precision_program(backend):
    def change(x):
        """It is lost in float32."""
        with jax.enable_x64(True):
            x = x.astype(jnp.float64)
            return (1e9 * (z(x + 1e-9, backend) - z(x, backend))).astype(jnp.float32)

    def double(x):
        with jax.enable_x64(True):
            return z(x.astype(jnp.float64), backend).astype(jnp.float32)

    with jax.enable_x64(False):
        found = jax.jit(lambda x: (change(x), jax.grad(double)(x)))(0.5)
    np.testing.assert_allclose(found, -np.sin(0.5), rtol=1e-5)


@pytest.mark.parametrize("read", [qc.probs, lambda circuit: qc.state(circuit).real ** 2])
def test_grad_of_grad_with_more_outputs_than_one_chunk(read):
    def first(x):
        return read(qc.Circuit(11, [qc.RY(x, 0)]))[0]

    assert jax.jit(jax.grad(jax.grad(first)))(0.4) == pytest.approx(-np.cos(0.4) / 2)
