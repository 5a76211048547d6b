"""What can be differentiated, to what order, and at what cost."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from adjoint import circuits as qc
from adjoint.circuits._run import segments as _program
from tests.circuits import random_inputs as rand
from tests.circuits import reference as ref
from tests.circuits.random_inputs import BACKENDS, assert_close

Z = qc.PauliSum([1.0], ["Z0"])
WORDS = ["Z0 X1", "Y1", "X0"]


def equations(jaxpr):
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_hessian_in_shared_angles_matrix_entries_and_coefficients(backend):
    rng = np.random.default_rng(0)
    unitary, diagonal = rand.random_unitary(rng, 1), np.exp([0.3j, 1j, 2j, -1j])
    start = rand.random_state(rng, 2)
    steps = rand.complex_normal(rng, 3, 4)

    def parts(p):
        """Each of `p[2:5]` moves an input straight off the unitary or normalised ones."""
        ops = [
            ref.Op("RY", (0,), [p[0]]),
            ref.Op("QubitUnitary", (1,), (), unitary + p[2] * steps[0].reshape(2, 2), True),
            ref.Op("IsingXX", (0, 1), [p[0] * p[1]]),
            ref.Op("DiagonalQubitUnitary", (1, 0), (), diagonal + p[3] * steps[1]),
            ref.Op("CRX", (1, 0), [p[1]]),
        ]
        return ops, start + p[4] * steps[2], [p[5], 0.5, p[5] ** 2]

    def library(p):
        ops, state, coefficients = parts(p)
        hamiltonian = qc.PauliSum(coefficients, WORDS)
        return qc.expval(rand.circuit_of(2, ops), hamiltonian, initial_state=state, backend=backend)

    def dense(p):
        ops, state, coefficients = parts(p)
        return ref.expval(ref.pauli_sum(coefficients, WORDS, 2), ref.run(2, ops, state))

    point = np.array([0.4, -0.7, 0, 0, 0, 0.8])
    both = jax.jit(lambda p: (jax.hessian(library)(p), jax.jacrev(jax.grad(library))(p)))
    expected = ref.hessian(dense, point)
    assert_close(both(point), (expected, expected), 1e-7)


def test_prepared_states_and_user_gates():
    rng = np.random.default_rng(1)

    def matrix(a, b, xp=jnp):
        turn = xp.cos(a) * ref.pauli("II") - 1j * xp.sin(a) * ref.pauli("XY")
        return turn @ xp.diag(xp.exp(1j * b * np.arange(4)))

    twist = qc.define_gate("Twist", matrix, wires=2)
    fixed = qc.define_gate("Fixed", lambda: ref.PAULI["Y"], wires=1)
    point = rand.random_state(rng, 2), rand.random_state(rng, 1), np.array([0.3, 0.8, -0.5])
    target = rand.random_state(rng, 4)

    def library(pair, single, x):
        gates = [
            qc.StatePrep(pair, wires=[3, 0]),
            qc.BasisState([1], wires=2),
            qc.StatePrep(single, wires=1),
            twist(x[0], x[1], wires=[2, 0]),
            fixed(wires=3),
            twist(b=x[0], a=x[2], wires=[1, 2]).inverse().controlled(3),
        ]
        return qc.overlap(qc.Circuit(4, gates), target).real

    def dense(pair, single, x):
        state = np.einsum("da,b,c->abcd", pair.reshape(2, 2), single, [0, 1]).ravel()
        state = ref.apply(ref.PAULI["Y"], [3], ref.apply(matrix(x[0], x[1], np), [2, 0], state))
        state = ref.apply(ref.controlled(matrix(x[2], x[0], np).conj().T), [3, 1, 2], state)
        return np.vdot(target, state).real

    expected = tuple(
        ref.gradient(lambda x, i=i: dense(*point[:i], x, *point[i + 1 :]), point[i])
        for i in range(3)
    )
    found = jax.jit(jax.value_and_grad(library, (0, 1, 2)))(*point)
    assert_close(found, (dense(*point), expected))


@pytest.mark.quick
def test_the_gradient_of_a_circuit_is_a_circuit():
    unitary = rand.random_unitary(np.random.default_rng(2), 1)
    ops = [ref.Op("Rot", (0,), np.array([0.1, 0.2, 0.3])), ref.Op("RX", (0,), np.array([0.4]))]
    circuit = qc.Circuit(1, [qc.QubitUnitary(unitary, 0), rand.circuit_of(1, ops)])

    def dense(unitary, angles):
        return ref.expval(ref.PAULI["Z"], ref.run(1, rand.with_angles(ops, angles), unitary[:, 0]))

    gradient = jax.grad(qc.expval)(circuit, Z)
    assert_close(gradient.angles, ref.gradient(lambda a: dense(unitary, a), circuit.angles))
    angles = np.asarray(circuit.angles)
    assert_close(gradient.matrices, [ref.gradient(lambda u: dense(u, angles), unitary)])


def test_a_gradient_step_keeps_a_matrix_hermitian():
    rng = np.random.default_rng(3)
    circuit = qc.Circuit(2, [qc.StatePrep(rand.random_state(rng, 2), wires=[0, 1])])
    gradient = jax.jit(jax.grad(lambda m: qc.var(circuit, qc.Hermitian(m, wires=1))))
    found = gradient(rand.random_hermitian(rng, 1))
    assert abs(found).max() > 0.01
    assert_close(found, found.conj().T)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_jacobian_in_chunks(backend, monkeypatch):
    monkeypatch.setattr(_program, "_COSTATE_BYTES", 0)
    rng = np.random.default_rng(4)
    words, angles = rand.random_words(rng, 3, 11), rng.normal(size=6)
    ops = [ref.Op(name, (w, (w + 1) % 3), [0.0]) for name in ("IsingXX", "CRY") for w in range(3)]

    def library(angles):
        observables = [qc.PauliSum([1.0], [word]) for word in words]
        circuit = rand.circuit_of(3, ops).with_angles(angles)
        return jnp.stack(qc.expval(circuit, observables, backend=backend))

    def dense(angles):
        state = ref.run(3, rand.with_angles(ops, angles))
        return np.array([ref.expval(ref.pauli_sum([1], [word], 3), state) for word in words])

    traced = jax.jit(jax.jacrev(library)).trace(angles)
    assert_close(traced.lower().compile()(angles), ref.gradient(dense, angles).T)
    values = [v.aval for eqn in equations(traced.jaxpr.jaxpr) for v in eqn.outvars]
    stacks = {v.shape[0] for v in values if v.shape[1:] == (2**3,) and v.dtype == complex}
    assert 3 in stacks
    assert max(stacks) < len(words)


def reverse_sweeps(fn, *arguments):
    program = jax.make_jaxpr(fn)(*arguments).jaxpr
    return [eqn for eqn in equations(program) if eqn.primitive.name == "adjoint_gates_reversed"]


def trained_by_each_sweep(fn, *arguments):
    """Which angles it trains, and whether it must go back to the first gate."""
    calls = [eqn.params["call"] for eqn in reverse_sweeps(fn, *arguments)]
    return [(list(call.gates.trained), call.to_start) for call in calls]


def test_constant_gates_are_not_trained():
    def z(x, data, scale):
        gates = [
            qc.layer(qc.RY, data, wires=[0, 1]),
            qc.RX(0.3, wires=0),
            qc.repeat(lambda a: [qc.RZ(a, wires=0), qc.RX(0.5, wires=0)], x),
        ]
        return qc.expval(qc.Circuit(2, gates), scale * Z)

    arguments = jnp.ones(2), jnp.ones(2), 2.0
    sweeps = trained_by_each_sweep(jax.grad(jax.jit(z)), *arguments)
    assert sweeps == [([0, 0, 0, 1, 0, 1, 0], False)]
    assert not reverse_sweeps(lambda scale: jax.grad(z, 2)(*arguments[:2], scale), 2.0)


def test_many_measurements_share_one_sweep_of_every_rebound_angle():
    circuit = qc.Circuit(2, [qc.RX(0.3, wires=0), qc.CRY(0.1, wires=[0, 1])])

    def loss(angles):
        wanted = {"a": [qc.Expval(Z), qc.Var(Z)], "b": (qc.Probs(), qc.State())}
        results = qc.measure(circuit.with_angles(angles), wanted)
        return sum(leaf.real.sum() for leaf in jax.tree.leaves(results))

    assert trained_by_each_sweep(jax.grad(loss), circuit.angles) == [([1, 1], False)]


def test_the_sweep_stops_at_the_earliest_trained_gate():
    constant = qc.hardware_efficient(np.ones((10, 6, 2)))

    def stages_undone(place):
        def z(x):
            gates = [constant, constant]
            gates.insert(place, qc.RX(x, wires=0))
            return qc.expval(qc.Circuit(6, gates), Z, backend="xla")

        (sweep,) = reverse_sweeps(jax.grad(z), 0.1)
        call, operands = sweep.params["call"], [x.aval for x in sweep.invars[1:]]
        undo = functools.partial(call.backend.on("cpu").backward, call.gates, call.to_start)
        loops = equations(jax.make_jaxpr(undo)(*operands).jaxpr)
        return sum(eqn.params["length"] for eqn in loops if eqn.primitive.name == "scan")

    first, middle, last = map(stages_undone, range(3))
    assert last < first / 5 < middle < 0.7 * first


def test_forward_mode_is_right_or_refused():
    def z(x):
        return qc.expval(qc.Circuit(1, [qc.RX(x, wires=0)]), Z)

    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(z, (0.3,), (1.0,))
