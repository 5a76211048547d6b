"""Pulses, against closed forms and a Magnus integrator."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.linalg import expm

from adjoint import circuits as qc
from adjoint.solvers import SolveError
from tests.circuits import random_inputs as rand
from tests.circuits import reference as ref
from tests.circuits.random_inputs import all_nan, assert_close

X, Z = qc.PauliSum([1.0], ["X0"]), qc.PauliSum([1.0], ["Z0"])


def propagator(hamiltonian, t0, t1, steps=100):
    """The Magnus method of fourth order, with equal steps."""
    h, product = (t1 - t0) / steps, np.eye(len(hamiltonian(t0)))
    for middle in t0 + h * (np.arange(steps) + 0.5):
        a, b = (-1j * hamiltonian(middle + sign * h / np.sqrt(12)) for sign in (-1, 1))
        product = expm(h / 2 * (a + b) + np.sqrt(3) / 12 * h**2 * (b @ a - a @ b)) @ product
    return product


def ramp(t, slope):
    return slope * t


def z_after_ramp(slope, duration=1.0, qubits=1, **options):
    """cos(slope duration²)."""
    return qc.expval(
        qc.Circuit(qubits, [qc.Evolve([(ramp, X)], 0.0, duration, slope, **options)]), Z
    )


@pytest.mark.slow
def test_every_kind_of_term_and_parameter_between_gates():
    rng = np.random.default_rng(0)
    words, sparse = ["X0 Y2", "Z0", ""], np.diag([1.0, 2, 3], 1) + np.diag([1.0, 2, 3], -1)
    point = {
        "angles": np.array([0.4, -0.9]),
        "args": {"height": np.array(0.8), "tones": np.array([1.5, -0.5])},
        "captured": np.array(0.3),
        "constant": np.array(0.2),
        "coefficients": np.array([0.5, -0.7, 0.3]),
        "matrix": rand.random_hermitian(rng, 1),
        "times": np.array([0.2, 1.1]),
    }
    cost = [1.0, 0.5, 0.7], ["Z0 X1", "Y2", "Y1"]

    def drive(t, args, xp=jnp):
        return args["height"] * xp.sin(args["tones"] * t).sum()

    def library(p):
        terms = [
            (drive, qc.PauliSum(p["coefficients"], words)),
            (lambda t, _: p["captured"] * t**2, qc.Hermitian(p["matrix"], wires=2)),
            (p["constant"], qc.SparseHamiltonian(scipy.sparse.csr_array(sparse), wires=[2, 0])),
            qc.Projector([1], wires=0) + X,
        ]
        pulse = qc.Evolve(terms, *p["times"], p["args"], rtol=1e-10)
        gates = [qc.RY(0.0, wires=1), pulse.inverse().controlled(1, [0]), qc.CRX(0.0, wires=[0, 1])]
        return qc.expval(qc.Circuit(3, gates).with_angles(p["angles"]), qc.PauliSum(*cost))

    def dense(p):
        paulis = ref.pauli_sum(p["coefficients"], words, 3)
        matrix = ref.embed(p["matrix"], [2], 3)
        rest = p["constant"] * ref.embed(sparse, [2, 0], 3) + ref.embed(
            np.array([[0, 1], [1, 1]]), [0], 3
        )
        active = ref.embed(np.diag([1, 0]), [1], 3)

        def hamiltonian(t):
            return active @ (
                drive(t, p["args"], np) * paulis + p["captured"] * t**2 * matrix + rest
            )

        state = ref.run(3, [ref.Op("RY", (1,), p["angles"][:1])])
        state = propagator(hamiltonian, *p["times"][::-1]) @ state
        state = ref.run(3, [ref.Op("CRX", (0, 1), p["angles"][1:])], state)
        return ref.expval(ref.pauli_sum(*cost, 3), state)

    value, gradient = jax.jit(jax.value_and_grad(library))(point)
    assert value == pytest.approx(dense(point), abs=1e-8)
    for name, direction in rand.random_direction(rng, point).items():
        expected = ref.slope(lambda x, name=name: dense({**point, name: x}), point[name], direction)
        found = jax.tree.map(lambda g, d: np.sum(g * d).real, gradient[name], direction)
        assert abs(expected) > 1e-4
        assert sum(jax.tree.leaves(found)) == pytest.approx(expected, abs=1e-7), name


@pytest.mark.slow
def test_second_derivatives_in_a_parameter_the_duration_and_an_angle():
    def library(p):
        gates = [qc.RX(p[2], wires=0), qc.Evolve([(ramp, X)], 0.0, p[1], p[0])]
        return qc.expval(qc.Circuit(1, gates), Z)

    point = jnp.array([0.7, 1.2, 0.3])
    expected = jax.hessian(lambda p: jnp.cos(p[0] * p[1] ** 2 + p[2]))(point)
    assert_close(jax.jit(jax.hessian(library))(point), expected, 1e-6)


@pytest.mark.slow
def test_a_batch_of_durations_with_failed_samples():
    """exp(-i t (X + Y)) on 0 has <Z> = cos(2 sqrt(2) t), and its slope at 0.5 is -2.79382."""
    hamiltonian = qc.PauliSum([1.0, 1.0], ["X0", "Y0"])

    def z(t):
        circuit = qc.Circuit(1, [qc.Evolve(hamiltonian, 0.0, t, max_steps=500)])
        return qc.expval(circuit, Z, backend="xla")

    times = np.array([0.5, 0.0, -2.0, np.nan, 1e4])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(z)))(times)
    assert_close(values[:3], np.cos(8**0.5 * times[:3]), 1e-6)
    assert_close(slopes[:3], -(8**0.5) * np.sin(8**0.5 * times[:3]), 1e-6)
    assert slopes[0] == pytest.approx(-2.79382, abs=1e-5)
    assert all_nan((values[3:], slopes[3:]))


@pytest.mark.quick
def test_new_values_and_new_lambdas_reuse_the_compiled_program(compilations):
    def z(slope, offset, duration):
        offset = jnp.asarray(offset)
        pulse = qc.Evolve([(lambda t, a: a * t + offset, X), (slope, X)], 0.0, duration, slope)
        return qc.expval(qc.Circuit(1, [pulse]), Z)

    z(0.1, 0.2, 0.3)
    compiled = len(compilations)
    assert z(0.7, -0.4, 1.5) == pytest.approx(np.cos(0.7 * 1.5**2 + 2 * 0.3 * 1.5), abs=1e-7)
    assert len(compilations) == compiled


def test_a_narrow_pulse_is_not_stepped_over():
    def gaussian(t, centre):
        return jnp.exp(-(((t - centre) / 0.5) ** 2) / 2) / (0.5 * np.sqrt(2 * np.pi))

    def z(centre):
        return qc.expval(qc.Circuit(1, [qc.Evolve([(gaussian, X)], 0.0, 100.0, centre)]), Z)

    assert_close(jax.jit(jax.vmap(z))(np.linspace(10, 90, 31)), np.full(31, np.cos(2)), 1e-6)


@pytest.mark.slow
def test_idle_wires_do_not_loosen_single_precision():
    with jax.enable_x64(False):
        z = jax.jit(jax.value_and_grad(lambda slope: z_after_ramp(slope, 4.0, qubits=13)))
        value, gradient = z(1.0)
    assert value.dtype == gradient.dtype == np.float32
    assert_close((value, gradient / 16), (np.cos(16), -np.sin(16)), 3e-4)


def test_args_are_leaves_but_not_angles():
    pulse = qc.Evolve([(ramp, X)], 0.0, 1.0, np.float32(0.7))
    circuit = qc.Circuit(1, [qc.RX(0.25, wires=0), pulse])
    assert circuit.angles.tolist() == [0.25]
    assert any(np.size(leaf) == 1 and leaf == np.float32(0.7) for leaf in jax.tree.leaves(circuit))
    assert jax.eval_shape(qc.state, circuit).dtype == np.complex64


def test_repeated_pulses_with_settings_among_their_args():
    def layer(slope):
        args = {"slope": slope, "power": 1, "shape": jnp.abs}
        return qc.Evolve(
            [(lambda t, a: a["slope"] * a["shape"](t) ** a["power"], X)], 0.0, 1.0, args
        )

    circuit = qc.Circuit(1, [qc.repeat(layer, [0.2, 0.5])])
    assert qc.expval(circuit, Z) == pytest.approx(np.cos(0.7), abs=1e-7)


def test_it_exports_with_no_host_callback():
    exported = jax.export.export(jax.jit(jax.grad(z_after_ramp)), platforms=["cuda"])(0.3)
    assert not re.search(r"custom_call @\w*callback", exported.mlir_module())


def test_a_failed_solve_says_why():
    def state(edge, duration):
        pulse = qc.Evolve([(lambda t, a: jnp.sqrt(a - t), X)], 0.0, duration, edge, max_steps=300)
        return qc.state(qc.Circuit(1, [pulse]))

    with pytest.raises(SolveError, match=r"after 300 steps.*raise max_steps"):
        state(1e8, 1.0)
    with pytest.raises(SolveError, match=r"25\.0% of the way.*coefficient is NaN"):
        state(0.5, 2.0)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: qc.Evolve([], 0, 1), TypeError, "list of pairs"),
        (lambda: qc.Evolve([(X, ramp)], 0, 1), TypeError, "list of pairs"),
        (lambda: qc.Evolve([(1.0, np.eye(2))], 0, 1), TypeError, "list of pairs"),
        (lambda: qc.Evolve([(1j, X)], 0, 1), TypeError, "term 0 of Evolve is complex"),
        (lambda: qc.Evolve([X, (ramp, X)], 0, 1, 1j), TypeError, "term 1 of Evolve is complex"),
        (lambda: qc.Evolve([(ramp, X)], 0, 1, np.ones(2)), ValueError, r"shape \(2,\)"),
        (lambda: qc.Evolve([(lambda t, a: None, X)], 0, 1), TypeError, "is None"),
        (lambda: qc.Evolve([(ramp, X)], 0, 1, np.nan), ValueError, "args of Evolve is NaN"),
        (lambda: qc.Evolve(X, 0, np.inf), ValueError, "t1 of Evolve is NaN or infinite"),
        (lambda: qc.Evolve(X, [0, 1], 2), ValueError, "t0 of Evolve has shape"),
        (lambda: qc.Evolve(X, 0, 1, rtol=-1), ValueError, "rtol=-1"),
        (lambda: qc.Evolve(X, 0, 1, max_steps=0), ValueError, "max_steps=0"),
        (lambda: z_after_ramp(np.float32(1), rtol=1e-12), ValueError, "below the precision"),
        (lambda: qc.Circuit(1, qc.Evolve(qc.Projector("1", 3), 0, 1)), ValueError, "wire 3"),
        (lambda: qc.Evolve(X, 0, 1).controlled(0), ValueError, "cannot control Evolve"),
        (lambda: qc.state(qc.Circuit(1, qc.Evolve(X @ Z, 0, 1))), ValueError, "not Hermitian"),
    ],
)
def test_bad_input(build, error, message):
    with pytest.raises(error, match=message):
        build()
