"""Running circuits on `adjoint.qubit`: measurements, shots, batches and refusals."""

import jax
import numpy as np
import pytest

qml = pytest.importorskip("pennylane")

from .cases import assert_close, gradient, needs_jax_interface  # noqa: E402


def prepare(angle, wires=("b", 2, "a")):
    qml.RX(angle, wires[0])
    qml.Hadamard(wires[1])
    qml.CRY(0.8, wires[1:])
    qml.CNOT(wires[::2])


def on_both(circuit, *args, wires=None, shots=None):
    devices = (qml.device(name, wires=wires, seed=1) for name in ("adjoint.qubit", "default.qubit"))
    return [qml.set_shots(qml.QNode(circuit, device), shots)(*args) for device in devices]


@pytest.mark.quick
@pytest.mark.parametrize("angle", [0.4, np.array([0.4]), np.array([0.4, 1.3])], ids=np.shape)
@pytest.mark.parametrize("wires", [None, ["a", "idle", "b", 2]])
def test_exact_measurements(angle, wires):
    def circuit(angle):
        prepare(angle)
        return (
            qml.state(),
            qml.probs(),
            qml.probs(op=qml.Y("b") @ qml.X(2)),
            qml.expval(qml.Identity(2)),
            qml.var(qml.Y("b") + qml.Z("a")),
            qml.density_matrix(["a", "b"]),
            qml.vn_entropy([2]),
            qml.mutual_info(["b"], ["a"]),
            qml.purity([2]),
        )

    assert_close(*on_both(circuit, angle, wires=wires))


@pytest.mark.parametrize("wires", [(2, 0, 1), (5, 1, 3)])
def test_the_order_of_numbered_wires_on_a_device_with_none(wires):
    assert_close(*on_both(lambda: prepare(0.4, wires) or qml.state()))


def test_batches_of_states_and_matrices():
    def circuit(states, bits, matrices):
        qml.StatePrep(states, 0)
        qml.BasisState(bits, [1])
        qml.QubitUnitary(matrices, 0)
        qml.CNOT([0, 1])
        return qml.state()

    matrices = qml.RX.compute_matrix(np.array([0.1, 0.2]))
    assert_close(*on_both(circuit, matrices[:, 1], np.array([1]), matrices))


def test_a_measurement_in_mid_circuit():
    def circuit():
        qml.RY(0.7, 0)
        outcome = qml.measure(0, reset=True)
        qml.cond(outcome, qml.RX)(1.1, 1)
        return qml.probs([0, 1]), qml.expval(outcome)

    assert_close(*on_both(circuit))


def test_estimates_from_shots():
    def circuit(angle):
        prepare(angle)
        return (
            qml.expval(qml.Y("b") @ qml.X("a")),
            qml.expval(qml.X(2) + 0.5 * qml.Z(2) @ qml.Z("a")),
            qml.var(qml.Hermitian(np.array([[1, 0.5j], [-0.5j, 0]]), "a")),
            qml.probs(["a", "b"]),
            qml.probs(),
        )

    angles = np.array([0.4, 1.3])
    found, _ = on_both(circuit, angles, shots=[20_000, 30_000])
    exact = qml.QNode(circuit, qml.device("default.qubit"))(angles)
    assert_close(found, [exact, exact], atol=0.035)


def test_commuting_samples_share_their_shots_and_seeds_repeat():
    def bell():
        qml.Hadamard(0)
        qml.CNOT([0, 1])
        return qml.sample(qml.X(0)), qml.sample(qml.X(1)), qml.sample(), qml.counts()

    (first, second, bits, counts), theirs = on_both(bell, shots=50)
    np.testing.assert_array_equal(first, second)
    assert set(first) == {-1, 1}
    assert (bits.shape, bits.dtype) == (theirs[2].shape, theirs[2].dtype)
    assert counts == {"00": 50 - bits[:, 0].sum(), "11": bits[:, 1].sum()}
    np.testing.assert_array_equal(on_both(bell, shots=50)[0][2], bits)


def test_a_classical_shadow():
    @qml.qnode(qml.device("adjoint.qubit", seed=4), shots=5000)
    def circuit():
        prepare(0.4)
        return qml.shadow_expval(qml.Z("b"), seed=5)

    assert_close(circuit(), np.cos(0.4), atol=0.1)


def rotation(angle):
    qml.RX(angle, 0)
    return qml.expval(qml.Z(0))


def test_with_shots_the_gradient_is_by_parameter_shift():
    device = qml.device("adjoint.qubit", seed=2)
    found = gradient("autograd", qml.set_shots(qml.QNode(rotation, device), 20_000), 0.7)
    assert_close(found, [-np.sin(0.7)], atol=0.02)
    with pytest.raises(qml.exceptions.QuantumFunctionError, match="does not support adjoint"):
        qml.set_shots(qml.QNode(rotation, device, diff_method="adjoint"), 10)(0.7)


@needs_jax_interface
def test_shots_are_fresh_under_jit_and_vmap():
    estimate = qml.set_shots(qml.QNode(rotation, qml.device("adjoint.qubit", seed=3)), 10_000)
    compiled = jax.jit(jax.vmap(estimate))
    found = np.concatenate([compiled(np.ones(3)) for _ in range(2)])
    assert len(set(found)) == 6
    assert_close(found, np.full(6, np.cos(1)), atol=0.04)


def test_observables_that_print_alike_do_not_share_a_basis():
    first = np.arange(32.0)
    second = first.copy()
    second[[10, 20]] = 20, 10

    @qml.qnode(qml.device("adjoint.qubit"), shots=5)
    def circuit(measure):
        qml.BasisState(10, range(5))
        return [measure(qml.Hermitian(np.diag(one), range(5))) for one in (first, second)]

    assert_close(circuit(qml.expval), [10, 20])
    assert_close(circuit(lambda op: qml.sample(op + qml.Z(0))), [np.full(5, 11), np.full(5, 21)])


def coin(seed):
    @qml.qnode(qml.device("adjoint.qubit", seed=seed), shots=64)
    def flips():
        qml.Hadamard(0)
        return qml.sample(wires=0)

    return flips


def count_distinct(rows):
    return len(np.unique(np.reshape(rows, (len(rows), -1)), axis=0))


@needs_jax_interface
@pytest.mark.parametrize("seed", [lambda: 1, lambda: jax.random.key(1)], ids=["integer", "key"])
def test_shots_are_fresh_in_a_loop_and_in_repeated_calls(seed):
    flips = jax.jit(coin(seed()))

    @jax.jit
    def rows():
        return [flips(), flips(), *jax.lax.map(lambda _: flips(), np.arange(3))]

    assert count_distinct([*rows(), *rows()]) == 10


@pytest.mark.slow
@needs_jax_interface
def test_shots_inside_a_checkpoint_and_a_batched_branch():
    estimate = qml.set_shots(qml.QNode(rotation, qml.device("adjoint.qubit", seed=3)), 20_000)
    assert_close(jax.grad(jax.checkpoint(estimate))(0.7), -np.sin(0.7), atol=0.02)
    branch = jax.vmap(lambda x: jax.lax.cond(x > 0, estimate, lambda x: x, x))
    assert_close(branch(np.array([-1, 0.7])), np.array([-1, np.cos(0.7)]), atol=0.02)


@needs_jax_interface
@pytest.mark.parametrize("new_key", [jax.random.key, jax.random.PRNGKey])
def test_a_traced_key_decides_the_shots(new_key):
    def twice(key):
        flips = coin(key)
        return flips(), flips()

    compiled = jax.jit(twice)
    assert_close(compiled(new_key(1)), twice(new_key(1)))
    assert count_distinct([*compiled(new_key(1)), *compiled(new_key(2))]) == 4
    assert_close(jax.vmap(twice)(new_key(1)[None])[0][0], twice(new_key(1))[0])


@pytest.mark.slow
@needs_jax_interface
def test_gradients_and_shadows_from_shots_under_jit():
    def estimate(angle, seed):
        device = qml.device("adjoint.qubit", seed=seed)
        return qml.set_shots(qml.QNode(rotation, device), 20_000)(angle)

    assert_close(jax.jit(jax.grad(estimate))(0.7, jax.random.key(0)), -np.sin(0.7), atol=0.02)
    slopes = jax.jit(jax.vmap(jax.grad(lambda x: estimate(x, 3))))(np.full(2, 0.7))
    assert_close(slopes, np.full(2, -np.sin(0.7)), atol=0.02)
    assert slopes[0] != slopes[1]

    @qml.qnode(qml.device("adjoint.qubit", seed=4), shots=5000)
    def shadow(angle):
        qml.RX(angle, 0)
        return qml.shadow_expval(qml.Z(0), seed=5)

    assert_close(jax.jit(shadow)(0.4), np.cos(0.4), atol=0.1)


def test_precision_does_not_depend_on_jaxs_setting():
    for dtype in np.complex128, np.complex64:
        device = qml.device("adjoint.qubit", c_dtype=dtype)
        for x64 in False, True:
            with jax.enable_x64(x64):
                state = qml.QNode(lambda: qml.Hadamard(0) and qml.state(), device)()
            assert state.dtype == dtype
            assert_close(state, np.full(2, 0.5**0.5), atol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shots", [None, 10])
@pytest.mark.parametrize(
    ("gate", "cause"),
    [
        (lambda: qml.QubitUnitary(np.ones((2, 2)), 0), "not unitary"),
        (lambda: qml.StatePrep(np.ones(2), 0), "not normalised"),
        (lambda: qml.RX(np.array([0.1, np.nan]), 0), "NaN or infinite"),
        (lambda: qml.BitFlip(1.1, 0), "BitFlip got p=1.1"),
        (lambda: qml.measure(0, postselect=1), "postselects on what is impossible"),
        (lambda: qml.X(5), "wires not found"),
    ],
)
def test_bad_circuits_are_refused(gate, cause, shots):
    def circuit():
        gate()
        return qml.probs(0)

    with pytest.raises(Exception, match=cause):
        qml.set_shots(qml.QNode(circuit, qml.device("adjoint.qubit", wires=2)), shots)()
