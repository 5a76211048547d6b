"""Channels and measurements in mid-circuit on the device, against PennyLane's own."""

import numpy as np
import pytest

from adjoint.circuits.interop import from_pennylane, to_pennylane
from tests.circuits.noise import reference as dense

qml = pytest.importorskip("pennylane")

from .cases import INTERFACES, assert_close, gradient  # noqa: E402

POINT = np.array([0.7, -1.2, 0.15, 0.3])
KRAUS = dense.random_kraus(np.random.default_rng(0), 2, 3)


def noisy(x):
    qml.RY(x[0], "a"), qml.CRX(x[1], ["a", "b"]), qml.Hadamard("c")
    qml.AmplitudeDamping(x[2], "a"), qml.DepolarizingChannel(x[3], "b")
    qml.CNOT(["c", "a"]), qml.PauliError("YX", x[3], ["c", "b"])
    qml.ThermalRelaxationError(0.2, 1.0, 0.7, 0.3, "c"), qml.QubitChannel(list(KRAUS), ["b", "a"])


def feedback(x):
    qml.RY(x[0], 0), qml.RX(x[1], 1), qml.CNOT([0, 2])
    first = qml.measure(0, reset=True)
    qml.cond(first, qml.RY, qml.RX)(x[2], 1)
    qml.RY(x[3], 0), qml.CNOT([1, 0])
    second, _ = qml.measure(0), qml.measure(1, postselect=1)
    qml.cond(first + second == 1, qml.Hadamard)(2)
    return first, second


def on(device, circuit, **options):
    return qml.QNode(circuit, qml.device(device, **options))


@pytest.mark.slow
def test_noisy_measurements_are_those_of_default_mixed():
    start = dense.random_density_matrix(np.random.default_rng(1), 2)

    def circuit():
        qml.QubitDensityMatrix(start, ["c", "a"]), noisy(POINT)
        return (
            *(qml.expval(qml.X("a") @ qml.Z("b")), qml.var(qml.Y("c")), qml.probs(["b", "a"])),
            *(qml.state(), qml.density_matrix("b"), qml.purity(["a", "b"])),
            *(qml.vn_entropy(["c", "b"]), qml.probs(op=qml.X("c"))),
        )

    found, expected = (
        on(name, circuit, wires=["c", "a", "b"])() for name in ("adjoint.qubit", "default.mixed")
    )
    assert_close(found[:-1], expected[:-1])
    in_x = (
        qml.Hadamard.compute_matrix()
        @ dense.reduced(expected[3], [0])
        @ qml.Hadamard.compute_matrix()
    )
    assert_close(found[-1], np.diag(in_x).real)


@pytest.mark.slow
@pytest.mark.parametrize("interface", INTERFACES)
def test_gradients_in_angles_and_rates(interface):
    def circuit(x):
        noisy(x)
        return qml.expval(qml.X("a") @ qml.Z("b") + qml.Y("c"))

    expected = qml.grad(
        qml.QNode(
            circuit,
            qml.device("default.mixed"),
            diff_method="finite-diff",
            gradient_kwargs={"strategy": "center", "approx_order": 2, "h": 1e-5},
        )
    )(qml.numpy.array(POINT))
    assert_close(gradient(interface, on("adjoint.qubit", circuit), POINT)[0], expected, 1e-8)


@pytest.mark.slow
def test_feedback_and_its_gradient_are_those_of_default_qubit():
    def circuit(x):
        first, second = feedback(x)
        statistics = qml.expval(2 * first - second), qml.var(second), qml.probs(op=[second, first])
        return *statistics, qml.expval(qml.X(2)), qml.probs([0, 2])

    def loss(device):
        return lambda x: sum(qml.math.sum(result**2) for result in on(device, circuit)(x))

    assert_close(on("adjoint.qubit", circuit, wires=3)(POINT), on("default.qubit", circuit)(POINT))
    assert_close(
        *(gradient("autograd", loss(name), POINT) for name in ("adjoint.qubit", "default.qubit"))
    )


@pytest.mark.slow
def test_outcomes_and_wires_share_their_shots():
    def circuit():
        qml.RY(1.0, 0), qml.CNOT([0, 1])
        outcome = qml.measure(0, reset=True)
        qml.cond(outcome, qml.BitFlip)(1.0, 2)
        return qml.sample(outcome), qml.sample(wires=[1, 2, 0]), qml.counts(2 * outcome)

    outcomes, bits, counts = qml.set_shots(on("adjoint.qubit", circuit, seed=0), 4000)()
    np.testing.assert_array_equal(bits, np.outer(outcomes, [1, 1, 0]))
    assert counts == {0: 4000 - outcomes.sum(), 2: outcomes.sum()}
    assert abs(outcomes.mean() - np.sin(0.5) ** 2) < 0.03


@pytest.mark.parametrize("seed", range(3))
def test_channels_and_feedback_go_out_and_come_back(seed):
    steps = dense.random_steps(np.random.default_rng(seed), 3, 30, 1.0, 0.3 * (seed > 0))
    steps = [s._replace(when=()) if s.what in ("MidMeasure", "Reset") else s for s in steps]
    tape, expected = to_pennylane(dense.circuit_of(3, steps)), dense.run(3, steps)
    assert_close(dense.run(3, dense.steps_of(from_pennylane(tape))), expected)
    if not seed:
        (found,) = qml.execute([tape.copy(measurements=[qml.state()])], qml.device("default.mixed"))
        assert_close(found, expected)


@pytest.mark.parametrize(
    "name", [name for name in dense.KRAUS if name not in ("QubitChannel", "Reset")]
)
@pytest.mark.parametrize("t2", [0.6, 1.7])
def test_the_reference_has_pennylanes_kraus_matrices(name, t2):
    arguments = {"ThermalRelaxationError": (0.2, 1.0, t2, 0.4), "PauliError": ("YZ", 0.2)}
    own = arguments.get(name, (0.2, 0.3)[: getattr(qml, name).num_params])
    theirs = getattr(qml, name)(*own, wires=range(1 + (name == "PauliError"))).kraus_matrices()
    assert_close(
        *(sum(np.kron(k, k.conj()) for k in ks) for ks in (dense.KRAUS[name](*own), theirs))
    )
