"""Building open circuits, and what is refused."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from tests.circuits.random_inputs import all_nan, assert_close

from . import reference as dense
from .test_derivatives import slopes_of_bloch_vector

Z = qc.PauliSum([1.0], ["Z0"])
NOISY = qc.Circuit(2, [qc.RX(0.3, 0), qc.BitFlip(0.1, 0)])
DECAY = qc.Evolve([], 0.0, 1.0, dissipators=[(0.1, dense.LOWER, 0)])


def described(circuit):
    return [(gate.name, gate.wires, gate.conditions, *gate.parameters) for gate in circuit.gates]


def test_with_noise_puts_channels_after_gates_and_leaves_the_angles():
    def rule(gate):
        if gate.name == "RX":
            return qc.RZ(gate.parameters[0] / 2, gate.wires), qc.PauliError("Y", 0.25, gate.wires)
        return (
            qc.layer(qc.ResetError, [[0.1, 0.2]], wires=gate.wires) if gate.name == "RY" else None
        )

    ideal = qc.Circuit(2, [qc.RX(1.0, 0), qc.MidMeasure("a", 0), qc.When({"a": 1}, qc.RY(2.0, 1))])
    noisy = ideal.with_noise(rule)
    assert described(noisy) == [
        ("RX", (0,), {}, 1.0),
        ("RZ", (0,), {}, 0.5),
        ("PauliError", (0,), {}, "Y", 0.25),
        ("MidMeasure", (0,), {}, "a", None),
        ("RY", (1,), {"a": 1}, 2.0),
        ("ResetError", (1,), {"a": 1}, 0.1, 0.2),
    ]
    assert noisy.angles.tolist() == [1.0, 0.5, 2.0]
    assert noisy.matrices == []
    assert "PauliError(0.25):Y─" in str(noisy)
    assert "MidMeasure(a)" in str(noisy)
    assert "ResetError(0.1, 0.2)[if a=1]" in str(noisy)


def test_one_traced_rate_is_one_leaf_however_many_channels_use_it():
    def noisy(rates):
        first, second = rates
        ideal = qc.Circuit(2, [qc.CNOT([0, 1])] * 50)
        return ideal.with_noise(lambda _: [qc.BitFlip(first, 0), qc.ResetError(0.5, second, 1)])

    circuit = jax.jit(noisy)(jnp.array([0.125, 0.25]))
    assert len(jax.tree.leaves(circuit)) == 3
    assert [gate.parameters for gate in circuit.gates] == [(), (0.125,), (0.5, 0.25)] * 50


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_and_pickles_share_the_compiled_program(clone):
    steps = dense.random_steps(np.random.default_rng(0), 3, 60, 0.5, 0.3)
    wanted = qc.Probs([0], outcomes=["a"]), qc.Entropy([1]), qc.Purity(), qc.Fidelity([0.6, 0.8])
    original = dense.circuit_of(3, steps) + DECAY, wanted
    assert jax.tree.structure(clone(original)) == jax.tree.structure(original)
    assert_close(jax.tree.leaves(clone(original)), jax.tree.leaves(original), 0)


def leaves_replaced(circuit, value):
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, value), circuit)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: qc.BitFlip(1.5, 0), "BitFlip got p=1.5, but it must be from 0 to 1"),
        (lambda: qc.AmplitudeDamping(np.nan, 0), "gamma=nan"),
        (lambda: qc.layer(qc.PhaseFlip, [0.1, -0.2], wires=[0, 1]), "p=-0.2"),
        (lambda: qc.ResetError(0.6, 0.7, 0), "p1=0.7"),
        (lambda: qc.ThermalRelaxationError(0, 1.0, 2.5, 0.1, 0), "t2=2.5.*at most 2 t1"),
        (lambda: qc.DepolarizingChannel([0.1, 0.2], 0), "Use layer"),
        (lambda: qc.PhaseDamping(0.1j, 0), "complex gamma"),
        (lambda: qc.PauliError("XQ", 0.1, [0, 1]), "the word 'XQ'"),
        (lambda: qc.QubitChannel([dense.ZERO], 0), "do not preserve the trace"),
        (lambda: qc.QubitChannel([np.eye(2), np.eye(4)], 0), r"shapes \[\(2, 2\), \(4, 4\)\]"),
        (lambda: qc.QubitChannel([np.eye(64)], range(6)), "6 wires"),
        (lambda: qc.MidMeasure(0, 0), "Name it with a string"),
        (lambda: qc.MidMeasure("a", 0, postselect=2), "a 0 or a 1"),
        (lambda: qc.When({"a": 1}, [qc.MidMeasure("a", 0), qc.PauliX(0)]), "measures it again"),
        (lambda: qc.When({"a": 1}, qc.When({"a": 0}, qc.PauliX(0))), "both 0 and 1"),
        (
            lambda: qc.probs(NOISY + qc.When({"a": 1}, qc.PauliX(0))),
            r"\(gate 2\) needs the outcome",
        ),
        (lambda: qc.probs(qc.Circuit(1), outcomes="a"), "needs the outcome 'a'"),
        (lambda: qc.Probs(basis=Z, outcomes="a"), "not beside basis"),
        (lambda: qc.state(NOISY), "Use density_matrix"),
        (lambda: qc.state(qc.Circuit(2, qc.Reset(0))), "Use density_matrix"),
        (lambda: qc.overlap(NOISY, np.eye(4)[0]), "Use fidelity"),
        (lambda: qc.unitary(NOISY), "holds BitFlip, so it has no unitary"),
        (lambda: qc.geometric_tensor(NOISY), "holds BitFlip"),
        (lambda: qc.geometric_tensor(lambda x: NOISY + qc.RX(x, 0), 0.1), "holds BitFlip"),
        (lambda: qc.geometric_tensor(qc.Circuit(1), initial_state=dense.ONE), "from a density"),
        (NOISY.inverse, "BitFlip is not unitary, so it cannot be inverted"),
        (lambda: DECAY.controlled(1), "Evolve with dissipators is not unitary"),
        (
            lambda: qc.expval(NOISY, Z, mesh=jax.make_mesh((1,), ("x",))),
            "mesh= splits a statevector",
        ),
        (lambda: qc.expval(NOISY, Z, initial_state=np.eye(2) / 2), r"must have shape \(4, 4\)"),
        (lambda: qc.Evolve([], 0, 1, dissipators=[(-0.1, dense.LOWER, 0)]), "dissipator 0.* -0.1"),
        (lambda: qc.Evolve(Z, 1, 0, dissipators=[(0.1, dense.LOWER, 0)]), "increasing order"),
        (lambda: qc.Evolve(Z, 0, 1, dissipators=[(0.1, dense.LOWER)]), "triples"),
        (lambda: qc.Evolve(Z, 0, 1, dissipators=[(0.1, dense.LOWER, [0, 1])]), r"shape \(4, 4\)"),
        (
            lambda: qc.probs(jax.vmap(lambda p: qc.Circuit(1, qc.BitFlip(p, 0)))(jnp.zeros(2))),
            "stack",
        ),
        (lambda: NOISY.with_noise(qc.BitFlip(0.1, 0)), "Give a function"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        ([[0.5, 0.1], [0, 0.5]], "conjugate transpose by 0.1"),
        ([[0.5, 0], [0, 0.7]], "trace differs from 1 by 0.2"),
        ([[0.5, 0.6], [0.6, 0.5]], "eigenvalue -0.1"),
    ],
)
def test_a_matrix_that_is_no_state(matrix, cause):
    with pytest.raises(ValueError, match=cause):
        qc.expval(qc.Circuit(1), Z, initial_state=np.array(matrix))


def test_numbers_that_are_replaced_later_are_checked_too():
    with pytest.raises(ValueError, match=r"BitFlip \(gate 1\) got p=2,"):
        qc.expval(leaves_replaced(NOISY, 2), Z)
    assert all_nan(slopes_of_bloch_vector(jnp.array([0.7, 0.1, 0.1, 1.01, 0.1])))


@pytest.mark.parametrize("gates", [qc.BitFlip(0.1, 0), DECAY, [qc.Hadamard(0), qc.Reset(0)] * 40])
def test_a_density_matrix_that_cannot_fit_is_refused_before_it_is_compiled(gates, compilations):
    with pytest.raises(MemoryError, match="density matrices of 24 qubits"):
        jax.eval_shape(lambda: qc.expval(qc.Circuit(24, gates), Z))
    assert len(compilations) < 3
