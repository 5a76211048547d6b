"""No check has a scale built in: results are right, or refused, at any size of input."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from adjoint import circuits as qc
from adjoint.circuits._state.register import draw_bits
from tests.circuits import reference as ref
from tests.circuits.random_inputs import BACKENDS, all_nan, assert_close

X, Z = qc.PauliSum([1.0], ["X0"]), qc.PauliSum([1.0], ["Z0"])
DENSE_X, DENSE_Z = (qc.Hermitian(ref.PAULI[letter], 0) for letter in "XZ")
TURNED = qc.Circuit(2, [qc.RY(0.3, 0)])


@pytest.fixture
def single():
    with jax.enable_x64(False):
        yield


def z_after(*gates):
    return qc.expval(qc.Circuit(1, gates), Z)


NOT_HERMITIAN = {
    "scaled": lambda s: s * (DENSE_X @ DENSE_Z),
    "scaled factor": lambda s: qc.Hermitian(s * ref.PAULI["X"], 0) @ DENSE_Z,
    "small factors": lambda s: (s * DENSE_X) @ (s * DENSE_Z),
    "imaginary": lambda s: 1j * s * DENSE_X,
    "beside a large term": lambda s: 2 * (s * (DENSE_X @ DENSE_Z) + qc.Hermitian(np.eye(2), 1)),
    "words": lambda s: s * (X @ Z),
    "words beside a constant": lambda s: s * (X @ Z) + 1,
}


@pytest.mark.parametrize("name", NOT_HERMITIAN)
def test_an_operator_that_is_not_hermitian_is_refused_at_any_scale(name):
    for scale in 1e-12, 1e-7, 1.0, 1e12:
        with pytest.raises(ValueError, match="not Hermitian"):
            qc.expval(TURNED, NOT_HERMITIAN[name](scale))


def test_a_small_operator_that_is_not_hermitian_is_not_evolved():
    circuit = qc.Circuit(1, [qc.Evolve(1e-7 * (DENSE_X @ DENSE_Z), 0, 1e7)])
    with pytest.raises(ValueError, match="not Hermitian"):
        qc.probs(circuit)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_hermitian_products_are_accepted_at_any_scale(scale):
    rng = np.random.default_rng(0)
    matrix = ref.pauli_sum(rng.normal(size=3), ["X0", "Y0", "Z0"], 1)
    a, b = qc.Hermitian(scale * matrix, 0), qc.Hermitian(matrix @ matrix @ matrix, 0)
    words = qc.PauliSum(scale * rng.normal(size=4), ["X0", "Y0 Z1", "Z0", "X1"])
    square = words @ words * (1 / scale**2)
    cancelling = [1j * (a @ b - b @ a), a @ b @ a - a @ a @ b]
    values = qc.expval(TURNED, [1j * (DENSE_X @ a - a @ DENSE_X), square @ words, *cancelling])
    commutator = 1j * (ref.PAULI["X"] @ matrix - matrix @ ref.PAULI["X"])
    assert values[0] / scale == pytest.approx(ref.expval(commutator, [np.cos(0.15), np.sin(0.15)]))
    assert abs(values[2]) < 1e-12 * scale


def rounds(step, start, count):
    return jax.lax.scan(lambda state, _: (step(state),) * 2, start, length=count)[1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_state_is_accepted_back_for_thousands_of_rounds(single, backend):
    pairs = [(wire, wire + 1) for wire in range(7)]
    gates = [qc.layer(qc.IsingZZ, 0.2, wires=pairs), qc.layer(qc.RX, 0.14, wires=range(8))]
    circuit, start = qc.Circuit(8, gates), np.eye(1, 256, dtype=np.complex64)[0]
    states = rounds(lambda s: qc.state(circuit, initial_state=s, backend=backend), start, 3000)
    ops = [ref.Op("IsingZZ", pair, [0.2]) for pair in pairs]
    ops += [ref.Op("RX", (wire,), [0.14]) for wire in range(8)]
    step = ref.run(8, ops, np.eye(256, dtype=complex))
    assert np.linalg.norm(states[-1] - np.linalg.matrix_power(step, 3000)[:, 0]) < 1e-3
    assert_close(np.linalg.norm(np.asarray(states, complex), axis=1), np.ones(3000), 1e-6)


def test_the_state_of_a_deep_circuit_serves_wherever_a_state_is_taken():
    """In single precision, where its rounding would add up past the check; and then widened."""
    deep = qc.Circuit(1, [qc.layer(qc.RX, np.float32(0.14), wires=[0, 0] * 10)] * 400)
    state = qc.state(qc.Circuit(1, [deep, qc.QubitUnitary(np.float32(1.00002 * np.eye(2)), 0)]))
    assert state.dtype == np.complex64
    for given in state, np.asarray(state, complex):
        prepared = qc.Circuit(1, [qc.StatePrep(given, 0)])
        results = qc.measure(prepared, [qc.Overlap(given), qc.Expval(qc.Projector(given, 0))])
        assert_close(results, [1.0, 1.0], 2e-6)
    with pytest.raises(ValueError, match="not normalised"):
        qc.state(qc.Circuit(1), initial_state=1.001 * state)


@pytest.mark.slow
def test_a_state_is_accepted_back_after_pulses_and_has_its_gradient():
    words = ["X0 X1", "Z0"]

    def z_at_each(field):
        circuit = qc.Circuit(2, [qc.Evolve(qc.PauliSum([1.0, field], words), 0, 5)])
        states = rounds(lambda s: qc.state(circuit, initial_state=s), jnp.eye(4)[0] + 0j, 200)
        return jnp.sum(abs(states) ** 2 * np.array([[1, 1, -1, -1]]), axis=1)

    def exact(field, index):
        step = scipy.linalg.expm(-5j * (index + 1) * ref.pauli_sum([1.0, field], words, 2))
        return ref.expval(ref.pauli("ZI"), step[:, 0])

    values, pull_back = jax.vjp(z_at_each, 1.0)
    assert values[52] == pytest.approx(0.369846, abs=2e-6)
    assert values[199] == pytest.approx(exact(1.0, 199), abs=1e-5)
    slope = ref.slope(lambda field: exact(field, 199), 1.0, 1.0, step=1e-6)
    assert pull_back(jnp.eye(200)[199])[0] == pytest.approx(slope, rel=1e-4)


def test_a_matrix_made_of_returned_states_is_accepted_back(single):
    ops = [ref.Op("RX", (0,), [0.14]), ref.Op("CRZ", (0, 1), [0.2]), ref.Op("RY", (1,), [0.3])]

    def step(matrix):
        gates = [
            qc.QubitUnitary(matrix, [0, 1]),
            [getattr(qc, o.name)(*o.angles, o.wires) for o in ops],
        ]
        column = lambda start: qc.state(qc.Circuit(2, gates), initial_state=start)  # noqa: E731
        return jax.vmap(column, out_axes=1)(jnp.eye(4))

    found = rounds(step, jnp.eye(4, dtype=complex), 20_000)[-1]
    expected = np.linalg.matrix_power(ref.run(2, ops, np.eye(4, dtype=complex)), 20_000)
    assert_close(found, expected, 3e-3)


def test_a_circuits_matrices_are_accepted_back():
    rough = np.float32(0.7071) * np.float32([[1, 1], [1, -1]])
    circuit = qc.Circuit(1, [qc.QubitUnitary(rough, 0), qc.QubitUnitary(ref.PAULI["Y"], 0)])
    again = qc.Circuit(1, [qc.QubitUnitary(matrix, 0) for matrix in circuit.matrices])
    assert_close(qc.state(again), qc.state(circuit))


@pytest.mark.parametrize("backend", BACKENDS)
def test_small_errors_in_many_matrices_do_not_add_up(single, backend):
    hadamard = qc.QubitUnitary(0.7071 * np.array([[1, 1], [1, -1]]), 0)
    phase = qc.DiagonalQubitUnitary([1, -0.99998], 0)

    def z(x):
        gates = [qc.RY(x, 0), [hadamard, phase, phase] * 500]
        return qc.expval(qc.Circuit(1, gates), Z, backend=backend)

    assert_close(jax.jit(jax.value_and_grad(z))(0.4), (np.cos(0.4), -np.sin(0.4)), 2e-4)


@pytest.mark.parametrize("number", [float, np.float64, int])
def test_an_angle_that_float32_cannot_hold_is_refused(single, number):
    angle = number(1_700_000_001)
    for build in lambda: qc.RX(angle, 0), lambda: TURNED.with_angles([angle]):
        with pytest.raises(ValueError, match="float32 changes it by 1"):
            build()
    assert z_after(qc.RX(number(2**20), 0)) == pytest.approx(np.cos(2**20), abs=1e-6)


def test_a_large_python_angle_beside_a_float32_one_is_refused():
    gates = qc.RX(1.7e9 + 1, 0), qc.RZ(np.float32(0.1), 0)
    with pytest.raises(ValueError, match="float32 changes it by 1"):
        z_after(*gates)
    assert z_after(gates[0]) == pytest.approx(np.cos(1.7e9 + 1))


def test_a_constant_pulse_may_start_late_and_be_in_any_units(single):
    late = [(0.1, 1.7e9, 1.7e9 + 30), (0.1, 1_700_000_000, 1_700_000_030)]
    for strength, t0, t1 in [*late, (3e-24, 0.0, 1e24), (3e24, 0.0, 1e-24)]:
        assert z_after(qc.Evolve(strength * X, t0, t1)) == pytest.approx(np.cos(6), abs=1e-4)


def test_times_that_float32_cannot_resolve_are_refused(single):
    drive = [(lambda t, _: 0.1 * jnp.sin(t - 1.7e9), X)]
    with pytest.raises(ValueError, match="would lose 30 of the 30"):
        qc.Evolve(drive, 1.7e9, 1.7e9 + 30)
    with pytest.raises(ValueError, match="cannot resolve"):
        z_after(qc.Evolve(drive, 1.7e9, 1.7e9 + 256))
    traced = jax.jit(lambda t0, t1: z_after(qc.Evolve(X, t0, t1)))
    assert all_nan(traced(1.7e9, 1.7e9 + 30))
    assert traced(100.0, 100.0) == pytest.approx(1)
    assert traced(2.0**14, 2.0**14 + 0.125) == pytest.approx(np.cos(0.25), abs=1e-5)


STEPS_BETWEEN_TIMES = {
    "pulse": lambda rate, t: qc.Evolve([(rate / 2, X)], *t),
    "angle": lambda rate, t: qc.RX(rate * (t[1] - t[0]), 0),
}


@pytest.mark.parametrize("name", STEPS_BETWEEN_TIMES)
def test_close_times_for_each_round_are_right_or_refused(single, name):
    def each_z(rate, edges):
        def step(times):
            return qc.Circuit(1, STEPS_BETWEEN_TIMES[name](rate, times))

        return qc.trajectory(step, (edges[:-1], edges[1:]), qc.Expval(Z))

    edges = np.array([0.0, 0.7, 1.4, 2.1])
    assert_close(each_z(1.0, edges + 3), np.cos(edges[1:]), 1e-5)
    with pytest.raises(ValueError, match="input of trajectory to float32 changes"):
        each_z(1.0, edges + 1e6)
    with pytest.raises(ValueError, match="input of repeat to float32 changes"):
        qc.repeat(lambda t: STEPS_BETWEEN_TIMES[name](1e9, t), ([1e-3], [1e-3 + 0.7e-9]))
    assert all_nan(jax.jit(lambda rate: each_z(rate, edges + 1e6))(1.0))


def test_close_angles_for_each_round_are_accepted(single):
    gates = qc.repeat(lambda angle: qc.RX(angle, 0), 0.1 + np.array([0, 1e-8, 2e-8]))
    assert z_after(gates) == pytest.approx(np.cos(0.3), abs=1e-6)


@jax.jit
def _last_z_and_slope(angles):
    def z(angles):
        def step(angle):
            return qc.Circuit(1, qc.layer(qc.RX, angle, wires=[0] * 60))

        return qc.trajectory(step, angles, qc.Expval(Z))[-1]

    value, gradient = jax.value_and_grad(z)(angles)
    return value, gradient[0] / 60


@pytest.mark.slow
def test_600_000_gates_in_single_precision_are_right_or_refused(single):
    rng = np.random.default_rng(0)
    for angle in np.float32([1e-4, *rng.uniform(0, 3, 8)]):
        found, total = _last_z_and_slope(np.full(10_000, angle)), 600_000 * float(angle)
        if not all_nan(found):
            assert_close(found, (np.cos(total), -np.sin(total)), 3e-3)
    angles = np.float32(rng.uniform(-1, 1, 10_000))
    total = 60 * angles.sum(dtype=float)
    assert_close(_last_z_and_slope(angles), (np.cos(total), -np.sin(total)), 3e-3)


def test_rounding_that_adds_up_is_named(single):
    """The cosine of a tiny angle rounds to 1, so the norm grows. A large angle is itself rough."""
    step = qc.Circuit(1, qc.layer(qc.RX, 4e-4, wires=[0] * 60))
    with pytest.raises(ValueError, match="too many gates for single precision"):
        qc.trajectory(lambda _: step, np.zeros(10_000), qc.Expval(Z))
    with pytest.raises(ValueError, match="too many gates for single precision"):
        z_after([qc.RX(100.1, 0)] * 8192)
    assert z_after([qc.RX(0.1, 0)] * 8192) == pytest.approx(np.cos(819.2), abs=1e-3)


@pytest.mark.parametrize("x64", [False, True])
def test_a_hamiltonian_that_rounds_to_zero_is_refused_if_it_matters(x64):
    with jax.enable_x64(x64):
        with pytest.raises(ValueError, match="too small for float32"):
            z_after(qc.Evolve([(1e34, 1e-46 * X)], 0.0, np.float32(1e12)))
        assert z_after(qc.Evolve([(1.0, 1e-46 * X)], 0.0, np.float32(1))) == pytest.approx(1)


def test_rounding_errors_are_never_drawn(monkeypatch):
    """One float32 random number in 2^23 is exactly 0."""
    monkeypatch.setattr(jax.random, "uniform", lambda _, shape, dtype: jnp.zeros(shape, dtype))
    assert not draw_bits(jax.random.key(0), 1, jnp.float32([1, 1e-14])).any()


def lowered(qubits, call):
    """Nothing is run: a state of this size takes 16 GiB or more."""
    wide = jax.jit(lambda x: call(qc.Circuit(qubits, [qc.RY(x, 0), qc.CRX(x, [0, qubits - 1])])))
    return re.sub(r"@\w+", "", wide.lower(0.3).as_text())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("qubits", [31, 33])
def test_wide_masks_stay_distinct_in_32_bit_mode(single, monkeypatch, qubits, backend):
    monkeypatch.setenv("ADJOINT_MEMORY_BYTES", "1e15")
    last = qubits - 1
    observables = [qc.PauliSum([1.0], [f"{first} Z{last}"]) for first in ("", "Z0", "X0", "Z1")]
    observables += [qc.Projector([bit, 1], [0, last]) for bit in (0, 1)]
    texts = {
        lowered(qubits, lambda circuit, one=one: qc.expval(circuit, one, backend=backend))
        for one in observables
    }
    assert len(texts) == len(observables)


def test_wide_samples_are_drawn_or_refused(monkeypatch):
    monkeypatch.setenv("ADJOINT_MEMORY_BYTES", "1e15")

    def sample(circuit):
        return qc.sample(circuit, jax.random.key(0), 5)

    assert "tensor<5x33xi32>" in lowered(33, sample)
    with jax.enable_x64(False):
        assert "tensor<5x31xi32>" in lowered(31, sample)
        with pytest.raises(ValueError, match=r"32 wires.*jax_enable_x64"):
            lowered(32, sample)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_norm_of_a_wide_single_precision_state_is_judged_rightly(single):
    """A running float32 sum of these 2^23 squares would be off by far more than the limit."""
    angles = np.random.default_rng(0).uniform(1, 2, 23)
    state = qc.state(qc.Circuit(23, [qc.layer(qc.RY, angles, wires=range(23))]))
    assert np.linalg.norm(np.asarray(state, complex)) == pytest.approx(1, abs=1e-6)
    for given in state, np.asarray(state):
        found = qc.expval(qc.Circuit(23), Z, initial_state=given)
        assert found == pytest.approx(np.cos(angles[0]), abs=1e-5)
