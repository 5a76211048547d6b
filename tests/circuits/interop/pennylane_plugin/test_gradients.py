"""Gradients on `adjoint.qubit`, against backpropagation on `default.qubit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

qml = pytest.importorskip("pennylane")

from .cases import INTERFACES, assert_close, gradient, needs_jax_interface  # noqa: E402

RNG = np.random.default_rng(0)
WIRES = ["a", 3, "c", 0]
ENERGY = qml.X("a") @ qml.X("c") + 0.5 * qml.Z(3) - qml.Y(0) @ qml.Y(3) + 0.3 * qml.Z("a")
OCCUPIED = np.array([1, 1, 0, 0])


def gate_fabric(weights):
    qml.GateFabric(weights, WIRES, init_state=OCCUPIED, include_pi=True)
    return qml.expval(ENERGY)


def uccsd(weights):
    singles, doubles = qml.qchem.excitations_to_wires(*qml.qchem.excitations(2, 4), wires=WIRES)
    qml.UCCSD(weights, WIRES, singles, doubles, init_state=OCCUPIED)
    return qml.expval(ENERGY)


def batched_layers(inputs, weights):
    qml.AngleEmbedding(inputs, WIRES)
    qml.StronglyEntanglingLayers(weights, WIRES)
    return qml.expval(qml.Z(3)), qml.probs(["c", "a"]), qml.var(ENERGY)


def trained_state_and_observable(features, angles, coefficients):
    qml.AmplitudeEmbedding(features, WIRES[:2], normalize=True)
    qml.adjoint(qml.ctrl(qml.Rot, "a"))(*angles, wires="c")
    qml.RY(angles[0] * angles[1], 3)
    observable = qml.Hamiltonian(coefficients, [qml.X("a"), qml.Z(3) @ qml.Z("c")])
    return qml.expval(observable), qml.purity(["a"]), qml.probs(op=qml.X(3)), qml.state()


CASES = {
    gate_fabric: [RNG.normal(size=(2, 1, 2))],
    uccsd: [RNG.normal(size=3)],
    batched_layers: [RNG.normal(size=(3, 4)), RNG.normal(size=(2, 4, 3))],
    trained_state_and_observable: [RNG.normal(size=4), RNG.normal(size=3), np.array([0.0, 0.7])],
}


def loss_on(device, circuit, **options):
    qnode = qml.QNode(circuit, qml.device(device, wires=WIRES), **options)

    def loss(*args):
        results = qnode(*args)
        results = results if isinstance(results, tuple) else [results]
        return sum(qml.math.sum(qml.math.real((0.5 - 1j) * r) ** 3) for r in results)

    return loss


@pytest.mark.parametrize("circuit", CASES)
@pytest.mark.parametrize("interface", INTERFACES)
def test_adjoint_gradients(interface, circuit):
    expected = gradient("autograd", loss_on("default.qubit", circuit), *CASES[circuit])
    loss = loss_on("adjoint.qubit", circuit, diff_method="adjoint")
    assert_close(gradient(interface, loss, *CASES[circuit]), expected)
    assert all(np.any(abs(one) > 1e-3) for one in expected)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    "options",
    [
        {"diff_method": "best"},
        {"diff_method": "adjoint", "device_vjp": True},
        {"diff_method": "device", "device_vjp": True},
        {"diff_method": "device", "device_vjp": False},
        {"diff_method": "parameter-shift"},
    ],
    ids=str,
)
def test_each_way_of_asking(interface, options):
    def circuit(inputs, angle):
        qml.RX(inputs, "a")
        qml.CRY(angle, ["a", 3])
        return qml.expval(qml.Z(3)), qml.probs("a")

    if options["diff_method"] == "parameter-shift":  # which takes no trainable batch
        args = np.array(0.2), np.array(0.4)
    else:
        args = np.array([0.2, 0.9]), np.array(0.4)
    expected = gradient("autograd", loss_on("default.qubit", circuit), *args)
    assert_close(gradient(interface, loss_on("adjoint.qubit", circuit, **options), *args), expected)


@pytest.mark.parametrize("interface", INTERFACES)
def test_hessian(interface):
    def circuit(x):
        qml.RX(x[0], "a")
        qml.CRY(x[1], ["a", 3])
        return qml.expval(ENERGY), qml.state()

    x, loss = np.array([0.7, 1.1]), loss_on("adjoint.qubit", circuit, diff_method="adjoint")
    expected = qml.jacobian(qml.grad(loss_on("default.qubit", circuit)))(qml.numpy.array(x))
    if interface == "autograd":
        found = qml.jacobian(qml.grad(loss))(qml.numpy.array(x))
    elif interface == "jax":
        found = jax.jit(jax.hessian(loss))(x)
    else:
        torch = pytest.importorskip("torch")
        found = torch.autograd.functional.hessian(loss, torch.tensor(x))
    assert_close(found, expected)


def test_the_device_api_matches_default_qubits():
    operations = [qml.RX(0.3, 0), qml.RY(0.5, 1), qml.CRZ(0.7, [0, 1]), qml.RY(0.9, 1)]
    measurements = [qml.expval(qml.X(1)), qml.expval(qml.Z(0) @ qml.Z(1))]
    ours, theirs = qml.device("adjoint.qubit"), qml.device("default.qubit")
    for count, trainable in [(2, [0, 2, 3]), (1, [1, 2]), (2, [2]), (1, [2])]:
        tape = qml.tape.QuantumScript(operations, measurements[:count], trainable_params=trainable)
        cotangents = (0.5, -2.0) if count == 2 else 0.5
        tangents = (1.0, 2.0, 3.0)[: len(trainable)]
        for name, args in {"derivatives": [], "vjp": [cotangents], "jvp": [tangents]}.items():
            for method in f"compute_{name}", f"execute_and_compute_{name}":
                assert_close(*(getattr(device, method)(tape, *args) for device in (ours, theirs)))


def test_the_jacobian_of_a_state():
    tape = qml.tape.QuantumScript([qml.RX(0.6, 0)], [qml.state()])
    expected = np.array([-np.sin(0.3), -1j * np.cos(0.3)]) / 2
    assert_close(qml.device("adjoint.qubit").compute_derivatives(tape), expected)


@pytest.mark.parametrize("interface", ["autograd", "torch"])
def test_new_values_run_once_and_compile_nothing(interface, caplog):
    @qml.qnode(qml.device("adjoint.qubit"))
    def circuit(angle, bits, fixed):
        qml.BasisEmbedding(bits, [0, 1])
        qml.RY(fixed, 0)
        qml.RY(angle, 0)
        return qml.expval(fixed * qml.Z(0))

    gradient(interface, lambda x: circuit(x, [0, 1], 0.1), 0.2)
    with jax.log_compiles(), qml.Tracker(circuit.device) as tracker:
        found = gradient(interface, lambda x: circuit(x, [1, 0], 0.3), 0.4)
    assert "Compiling" not in caplog.text
    assert tracker.totals["executions"] == 1
    assert_close(found, [0.3 * np.sin(0.7)])


def test_a_torch_layer_in_float32():
    torch = pytest.importorskip("torch")

    def circuit(inputs, weights):
        qml.AngleEmbedding(inputs, WIRES)
        qml.StronglyEntanglingLayers(weights, WIRES)
        return qml.expval(qml.Z(3))

    gradients = []
    for name in "adjoint.qubit", "default.qubit":
        torch.manual_seed(0)
        layer = qml.qnn.TorchLayer(qml.QNode(circuit, qml.device(name)), {"weights": (1, 4, 3)})
        with jax.enable_x64(False):
            layer(torch.rand(5, 4)).square().sum().backward()
        gradients.append(layer.weights.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.quick
@needs_jax_interface
def test_jax_vmap_and_jacobian():
    @qml.qnode(qml.device("adjoint.qubit"), diff_method="adjoint")
    def circuit(x):
        qml.RX(x, 0)
        return qml.probs(0)

    x = np.array([0.1, 0.2, 0.3])
    assert_close(jax.vmap(jax.jacobian(circuit))(x), np.outer(np.sin(x), [-0.5, 0.5]))


def test_the_metric_tensor_in_shared_parameters():
    def circuit(weights):
        qml.RY(weights[0], 0)
        qml.CRX(weights[0] * weights[1], [0, 1])
        qml.IsingXX(2 * weights[2], [0, 1])
        qml.RZ(weights[1], 1)
        return qml.expval(qml.Z(0))

    weights, device = qml.numpy.array([0.4, -0.9, 0.3]), qml.device("adjoint.qubit", wires=2)
    expected = qml.adjoint_metric_tensor(qml.QNode(circuit, qml.device("default.qubit", wires=2)))
    found = device.metric_tensor(qml.QNode(circuit, device))
    np.testing.assert_allclose(found(weights), expected(weights), atol=1e-12)


@pytest.mark.filterwarnings("ignore:Operator Evolution does not define a decomposition")
def test_the_fisher_information_of_generators_that_are_not_unitary():
    def fisher(device, last_gate):
        def circuit(weights):
            qml.RY(weights[0], 0)
            qml.IsingXX(0.6, [0, 1])
            qml.evolve(0.5 * (qml.Z(0) + qml.Z(1)), weights[1])
            last_gate(weights[2])
            return qml.expval(qml.Z(0))

        node = qml.QNode(circuit, qml.device(device, wires=3))
        return qml.gradients.quantum_fisher(node)(qml.numpy.array([0.4, -0.9, 0.3]))

    def drive(time):
        qml.evolve(0.3 * (qml.X(0) + qml.X(1)), time)

    expected = fisher("default.qubit", drive)
    assert abs(expected[1, 2]) > 0.01
    np.testing.assert_allclose(fisher("adjoint.qubit", drive), expected, atol=1e-12)
    with pytest.raises(qml.exceptions.DeviceError, match=r"Use device\.metric_tensor"):
        fisher("adjoint.qubit", lambda angle: qml.CRX(angle, [0, 1]))


@pytest.mark.slow
@needs_jax_interface
def test_pulses_and_their_gradients():
    drive = qml.pulse.transmon_drive(qml.pulse.constant, qml.pulse.pwc((0.2, 0.9)), 0.3, wires=[1])
    hamiltonian = 0.4 * qml.Z(0) @ qml.X(1) + (lambda p, t: p[0] * jnp.sin(p[1] * t)) * qml.Y(0)

    def circuit(tones, height, phases, duration):
        qml.Hadamard(0)
        qml.evolve(hamiltonian)([tones], duration, atol=1e-11, rtol=1e-11)
        qml.evolve(drive)([height, phases], [0.1, 1.0], atol=1e-11, rtol=1e-11)
        return qml.expval(qml.Z(0) @ qml.Y(1))

    inputs = jnp.array([0.8, 1.3]), jnp.array(0.2), jnp.array([0.3, -1.0, 0.5]), jnp.array(1.1)
    ours, theirs = (
        jax.jit(jax.value_and_grad(qml.QNode(circuit, qml.device(name, wires=2)), (0, 1, 2, 3)))
        for name in ("adjoint.qubit", "default.qubit")
    )
    for found, expected in zip(*(jax.tree.leaves(f(*inputs)) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-7)


def test_the_evolution_of_a_wide_sum_is_a_series():
    def circuit(t):
        qml.evolve(sum(qml.X(w) @ qml.X(w + 1) + 0.5 * qml.Z(w) for w in range(4)), t)
        return qml.expval(qml.Z(2))

    ours, theirs = (qml.QNode(circuit, qml.device(n)) for n in ("adjoint.qubit", "default.qubit"))
    slope = (theirs(0.7 + 1e-5) - theirs(0.7 - 1e-5)) / 2e-5
    np.testing.assert_allclose(ours(0.7), theirs(0.7), atol=1e-12)
    np.testing.assert_allclose(qml.grad(ours)(qml.numpy.array(0.7)), slope, atol=1e-8)


@pytest.mark.slow
@needs_jax_interface
@pytest.mark.filterwarnings("ignore:Contains tensors of types")
def test_a_pulse_that_closes_over_a_changing_value_beside_a_trained_gate():
    rate = [1.0]
    hamiltonian = (lambda p, t: p * rate[0]) * qml.X(0)

    @qml.qnode(qml.device("adjoint.qubit", wires=1))
    def circuit(angle):
        qml.RX(angle, 0)
        qml.evolve(hamiltonian)([0.5], 1.0)
        return qml.expval(qml.Z(0))

    for rate[0] in 1.0, 2.0:
        assert jax.jit(lambda x: circuit(x))(0.5) == pytest.approx(np.cos(0.5 + rate[0]))
        assert qml.grad(circuit)(qml.numpy.array(0.5)) == pytest.approx(-np.sin(0.5 + rate[0]))


def test_hmax_limits_the_steps_of_a_pulse():
    def bump(t):
        return np.exp(-(((t - 1030) / 2) ** 2) / 2) / np.sqrt(8 * np.pi)

    def hidden(p, t):
        return p * jax.pure_callback(bump, jax.ShapeDtypeStruct((), t.dtype), t)

    @qml.qnode(qml.device("adjoint.qubit", wires=1))
    def circuit(area):
        qml.evolve(hidden * qml.X(0))([area], 2000.0, hmax=4.0)
        return qml.expval(qml.Z(0))

    assert circuit(jnp.array(0.3)) == pytest.approx(np.cos(0.6), abs=1e-6)
