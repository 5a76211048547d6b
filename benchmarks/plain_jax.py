"""What a user would write without this library: a gate at a time, in ordinary JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def ry(angle):
    c, s = jnp.cos(angle / 2), jnp.sin(angle / 2)
    return jnp.array([[c, -s], [s, c]]) + 0j


def rz(angle):
    return jnp.diag(jnp.exp(0.5j * angle * np.array([-1, 1], angle.dtype)))


def apply(matrix, wire, state):
    """Written out, which XLA fuses into one pass. That beats a contraction of length two."""
    pairs = state.reshape(2**wire, 2, -1)
    return (matrix[None, :, :1] * pairs[:, :1] + matrix[None, :, 1:] * pairs[:, 1:]).reshape(-1)


def contract(matrix, wire, state):
    pairs = state.reshape(2**wire, 2, -1)
    return jnp.einsum("ij,ajb->aib", matrix, pairs, precision="highest").reshape(-1)


def zero_state(qubits, angles):
    return (jnp.arange(2**qubits) == 0).astype(jnp.result_type(angles, 1j))


def _cnot(wire, state):
    """On `wire` and the next."""
    quads = state.reshape(2**wire, 2, 2, -1)
    return jnp.stack([quads[:, 0], quads[:, 1, ::-1]], axis=1).reshape(-1)


def _ising(qubits, state):
    index = jnp.arange(state.size)
    unlike = jax.lax.population_count((index ^ index >> 1) & 2 ** (qubits - 1) - 1)
    flips = sum(state.reshape(2**wire, 2, -1)[:, ::-1].reshape(-1) for wire in range(qubits))
    return (qubits - 1 - 2 * unlike).astype(state.dtype) * state + 0.7 * flips


def _layer(state, angles):
    for wire, (y, z) in enumerate(angles):
        state = apply(rz(z), wire, apply(ry(y), wire, state))
    for wire in range(len(angles) - 1):
        state = _cnot(wire, state)
    return state, None


def _layered_state(qubits, angles):
    return jax.lax.scan(_layer, zero_state(qubits, angles), angles.reshape(-1, qubits, 2))[0]


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.value_and_grad, argnums=1)
def layered_backpropagation(qubits, angles):
    state = _layered_state(qubits, angles)
    return jnp.sum(state.conj() * _ising(qubits, state)).real


@functools.partial(jax.jit, static_argnums=0)
def layered_gate_by_gate_adjoint(qubits, angles):
    """Lightning's algorithm: undo each gate on both vectors, and take its generator's overlap."""
    state = _layered_state(qubits, angles)
    image = _ising(qubits, state)
    generators = np.array([[[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], state.dtype)

    def undo_layer(pair, angles):
        for wire in reversed(range(qubits - 1)):
            pair = [_cnot(wire, vector) for vector in pair]
        slopes = []
        for wire in reversed(range(qubits)):
            for place, gate in (1, rz), (0, ry):
                turned = apply(generators[place], wire, pair[0])
                slopes.append(jnp.sum(pair[1].conj() * turned).imag)
                pair = [apply(gate(-angles[wire, place]), wire, vector) for vector in pair]
        return pair, jnp.stack(slopes[::-1])

    _, gradient = jax.lax.scan(
        undo_layer, [state, image], angles.reshape(-1, qubits, 2), reverse=True
    )
    return jnp.sum(state.conj() * image).real, gradient.reshape(-1)


def _contracted(superoperator, wire, qubits, rho):
    """A 4x4 matrix on one wire's row and column."""
    blocks = rho.reshape(2**wire, 2, 2 ** (qubits - 1), 2, -1)
    matrix = superoperator.reshape(2, 2, 2, 2)
    return jnp.einsum("ijkl,akblc->aibjc", matrix, blocks, precision="highest").reshape(-1)


def _written_out(superoperator, wire, qubits, rho):
    blocks, matrix = (
        rho.reshape(2**wire, 2, 2 ** (qubits - 1), 2, -1),
        superoperator.reshape(2, 2, 4),
    )
    terms = (
        matrix[None, :, None, :, k, None] * blocks[:, k // 2, None, :, k % 2, None]
        for k in range(4)
    )
    return sum(terms).reshape(-1)


CHANNEL_FORMS = {"contracted": _contracted, "written out": _written_out}


def noisy_energy(channel, qubits, angles, rates):
    """Each wire's rotations and damping are one superoperator, which takes one pass."""
    gamma, p = rates
    kept, flipped = jnp.sqrt(1 - gamma), 2 * p / 3
    damping = jnp.diag(jnp.array([1, kept, kept, 1 - gamma])).at[0, 3].set(gamma)
    identity = np.eye(2).ravel()
    depolarising = (1 - 2 * flipped) * np.eye(4) + flipped * np.outer(identity, identity)

    def layer(rho, angles):
        for wire, (y, z) in enumerate(angles):
            turn = rz(z) @ ry(y)
            rho = channel(damping @ jnp.kron(turn, turn.conj()), wire, qubits, rho)
        for wire in range(qubits - 1):
            rho = channel(depolarising, wire + 1, qubits, _cnot(wire + qubits, _cnot(wire, rho)))
        return rho, None

    rho = jax.lax.scan(layer, zero_state(2 * qubits, angles), angles.reshape(-1, qubits, 2))[0]
    matrix = jax.vmap(functools.partial(_ising, qubits))(jnp.eye(2**qubits))
    return jnp.sum(matrix.ravel() * rho.real)
