"""A contract case for each segment of the circuits, against dense matrices in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from adjoint import circuits as qc
from adjoint.circuits._dispatch.backend import choose_backend
from adjoint.circuits._plan.blocks import blocks_of
from adjoint.circuits._run.gate_run import GateRun
from adjoint.circuits._run.gate_segments import gate_segments
from adjoint.circuits._run.postselection import Postselect
from adjoint.circuits._state.mixed_register import MixedRegister
from adjoint.circuits._state.register import Register
from tests.circuits import reference as ref
from tests.circuits.noise.reference import random_density_matrix
from tests.circuits.random_inputs import random_state
from tests.engine.contract import Case


def _turn(angle, letters, state):
    return jnp.cos(angle / 2) * state - 1j * jnp.sin(angle / 2) * (ref.pauli(letters) @ state)


def _gate_run(backend):
    def unitary(angle):
        return _turn(angle, "Y", jnp.diag(jnp.array([1, 1j])))

    def build(p):
        gates = [
            qc.RX(p[0], wires=2),
            qc.CNOT(wires=[2, 0]),
            qc.QubitUnitary(unitary(p[1]), wires=1),
            qc.IsingZZ(p[2], wires=[0, 1]),
        ]
        run = qc.Circuit(3, gates)._gates
        settings = blocks_of(3, run._operations), np.dtype(complex), choose_backend(backend), False
        return GateRun(run._angles, run._matrices, 0, 0, *settings)

    def reference(p, y):
        y = ref.embed(ref.controlled(ref.PAULI["X"]), [2, 0], 3) @ _turn(p[0], "IIX", y)
        y = jnp.einsum("ij,ajb->aib", unitary(p[1]), y.reshape(2, 2, 2)).reshape(-1)
        return _turn(p[2], "ZZI", y)

    y0 = jnp.asarray(random_state(np.random.default_rng(0), 3))
    return Case(build, reference, jnp.array([0.7, -0.4, 1.3]), y0)


def gates_on_the_kernel():
    return _gate_run("native")


def gates_on_xla():
    return _gate_run("xla")


def pulse():
    y0 = jnp.asarray(random_state(np.random.default_rng(0), 2))

    def build(p):
        drive, captured, t0, t1 = p
        terms = [(lambda t, a: a * t + captured, qc.PauliSum([0.5], ["X0 Y1"]))]
        gate = qc.Evolve(terms, t0, t1, drive, rtol=1e-11)
        register = Register((0, 1), choose_backend("auto"))
        like = jax.ShapeDtypeStruct(y0.shape, y0.dtype)
        return gate._payloads[0].segment(gate._operations[0], register, like)[0]

    def reference(p, y):
        drive, captured, t0, t1 = p
        return _turn(drive * (t1**2 - t0**2) / 2 + captured * (t1 - t0), "XY", y)

    return Case(build, reference, tuple(jnp.array([0.7, 0.4, 0.25, 1.5])), y0, 1e-8)


def series():
    y0 = jnp.asarray(random_state(np.random.default_rng(0), 2))

    def build(p):
        gate = qc.Evolve(
            [(qc.Piecewise(p[:2]), qc.PauliSum([0.5], ["X0 Y1"]))], 0.0, p[2], rtol=1e-14
        )
        register = Register((0, 1), choose_backend("auto"))
        like = jax.ShapeDtypeStruct(y0.shape, y0.dtype)
        return gate._payloads[0].segment(gate._operations[0], register, like)[0]

    def reference(p, y):
        return _turn(p[:2].mean() * p[2], "XY", y)

    return Case(build, reference, jnp.array([0.7, -0.4, 1.3]), y0)


def _mixed(build_gates, reference, parameters, tolerance=1e-10, rebuilds=False):
    register = MixedRegister.of(1, 0, choose_backend("auto"))
    y0 = jnp.asarray(random_density_matrix(np.random.default_rng(0), 1).ravel())

    def build(p):
        like = jax.ShapeDtypeStruct(y0.shape, y0.dtype)
        return gate_segments(register, qc.Circuit(1, build_gates(p))._gates, like, False)[0][0]

    def flat_reference(p, y):
        return reference(p, y.reshape(2, 2)).ravel()

    return Case(build, flat_reference, parameters, y0, tolerance, rebuilds)


def _turned(angle, rho):
    turn = _turn(angle, "X", jnp.eye(2))
    return turn @ rho @ turn.conj().T


def _damped(gamma, rho):
    kept, lost = jnp.sqrt(1 - gamma), gamma * rho[1, 1]
    return jnp.array([[rho[0, 0] + lost, kept * rho[0, 1]], [kept * rho[1, 0], rho[1, 1] - lost]])


def channels():
    return _mixed(
        lambda p: [qc.AmplitudeDamping(p[0], 0), qc.RX(p[1], 0), qc.AmplitudeDamping(p[2], 0)],
        lambda p, rho: _damped(p[2], _turned(p[1], _damped(p[0], rho))),
        jnp.array([0.99999, -0.4, 0.3]),
    )


def series_on_a_density_matrix():
    return _mixed(
        lambda p: qc.Evolve([(p, qc.PauliSum([0.5], ["X0"]))], 0.0, 1.0, rtol=1e-14),
        _turned,
        jnp.array(0.7),
        rebuilds=True,
    )


def dissipation():
    return _mixed(
        lambda p: qc.Evolve([], 0.0, p[1], dissipators=[(p[0], [[0, 1], [0, 0]], 0)], rtol=1e-11),
        lambda p, rho: _damped(-jnp.expm1(-p[0] * p[1]), rho),
        jnp.array([0.7, 1.3]),
        1e-8,
    )


def postselection():
    def reference(_, y):
        chance = jnp.sum(abs(y[1::2]) ** 2)
        return y.at[::2].set(0) / jnp.sqrt(chance), -jax.lax.stop_gradient(chance)[None]

    segment = Postselect(Register((0, 1), choose_backend("auto")), ((1, 1),))
    start = jnp.asarray(random_state(np.random.default_rng(0), 2))
    return Case(lambda _: segment, reference, jnp.zeros(()), start, rebuilds=False)


MIXED_CASES = [channels, series_on_a_density_matrix, dissipation, postselection]
CASES = [gates_on_the_kernel, gates_on_xla, pulse, series]
