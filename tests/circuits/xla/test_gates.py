"""The shapes that stages take on large states, in batches and on GPUs, run small on the CPU."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint.circuits._dispatch import backend
from adjoint.circuits._plan.blocks import blocks_of
from adjoint.circuits._xla import stages, tuning
from adjoint.circuits._xla.backend import XlaKernel
from tests.circuits import random_inputs as rand
from tests.circuits import reference as ref
from tests.circuits.native.test_kernel import check_against_reference, rotation_layers

# A GPU's sizes for 26 qubits, with tiles and groups of stages cut down to suit 11.
LARGE_GPU = tuning.for_gpu(26, 1)._replace(column_bits=2, built_at_once=2**19)
SIZES = {
    "large GPU": LARGE_GPU,
    "small GPU": tuning.for_gpu(11, 1),
    "large CPU": tuning.for_cpu(26, 1),
}


@pytest.fixture
def use_sizes(monkeypatch):
    def use(sizes):
        monkeypatch.setattr(backend, "_XLA_ON_CPU", XlaKernel(lambda *_: sizes))
        monkeypatch.setattr(stages, "LARGE_FROM_QUBITS", 1)
        jax.clear_caches()

    yield use
    stages.plan_runs.cache_clear()
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES)
def test_light_cones_and_blocks_wider_than_a_stage(name, use_sizes):
    use_sizes(SIZES[name])
    rng = np.random.default_rng(len(name))
    wide = [
        rand.random_op(rng, "QubitUnitary", [8, 0, 3, 5, 1, 2, 9]),
        rand.random_op(rng, "DiagonalQubitUnitary", [8, 0, 3, 5, 1, 2, 10, 4, 7]),
        rand.random_op(rng, "RY", [4])._replace(
            controls=(0, 1, 2, 3, 5, 7, 8, 9, 10), values=(1, 0, 0, 1, 1, 1, 0, 1, 0)
        ),
    ]
    for ops in rotation_layers(rng, 11), rand.random_ops(rng, 11) + wide:
        check_against_reference(rng, 11, ops, np.float64, backend="xla")


@pytest.mark.slow
def test_second_derivatives_through_tiles_and_selectors(use_sizes):
    use_sizes(LARGE_GPU._replace(width=2, selectors=2, column_bits=1, built_at_once=2**11))
    rng = np.random.default_rng(0)
    ops, words = rotation_layers(rng, 6), rand.random_words(rng, 6, 5)
    circuit, weights = rand.circuit_of(6, ops), rng.normal(size=5)

    def dense(angles):
        state = ref.run(6, rand.with_angles(ops, angles))
        return ref.expval(lambda s: ref.apply_pauli_sum(weights, words, s), state)

    def ours(angles):
        return qc.expval(circuit.with_angles(angles), qc.PauliSum(weights, words), backend="xla")

    angles = np.asarray(circuit.angles)
    u, v = rng.normal(size=(2, len(angles))) / 10
    expected = ref.slope(lambda a: ref.slope(dense, a, u), angles, v)
    found = jax.jit(jax.grad(lambda a: jax.grad(ours)(a) @ u))(angles) @ v
    rand.assert_close(found, expected, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("own_angles", [True, False])
def test_a_batch_of_jacobians(own_angles):
    """Samples with matrices of their own take stages on one wire."""
    rng = np.random.default_rng(1)
    names = ["RX", "CNOT", "Rot", "CRY", "CZ", "RY", "Toffoli", "RZ"] * 2
    ops = [
        rand.random_op(rng, name, rng.permutation(4)[: ref.FIXED_WIDTH[name][0]].tolist())
        for name in names
    ]
    circuit = rand.circuit_of(4, ops)
    starts = np.stack([rand.random_state(rng, 4) for _ in range(9)])
    angles = np.asarray(circuit.angles) + own_angles * rng.normal(size=(9, circuit.angles.size))

    def ours(angles, start):
        return qc.probs(circuit.with_angles(angles), [2, 0], initial_state=start, backend="xla")

    batched = jax.vmap(jax.jacrev(ours), (0 if own_angles else None, 0))
    found = jax.jit(batched)(angles if own_angles else angles[0], starts)
    direction = rng.normal(size=angles.shape[1])
    for jacobian, point, start in zip(found, np.asarray(angles), starts, strict=True):

        def dense(angles, start=start):
            return ref.probs([2, 0], ref.run(4, rand.with_angles(ops, angles), start))

        rand.assert_close(jacobian @ direction, ref.slope(dense, point, direction), 1e-8)


def test_controls_and_diagonals_take_no_room_among_the_moved_bits():
    gates = [qc.CNOT([control, target]) for control in range(3) for target in range(3, 8)]
    gates += [qc.IsingZZ(0.1, [0, 1]), qc.RZ(0.2, 2)]
    blocks = blocks_of(26, qc.Circuit(26, gates)._gates._operations)
    (run,) = stages.plan_runs(blocks, False, tuning.for_gpu(26, 1)).runs
    assert len(run.orders) == 1
    assert run.shape == (2**7, 2**3, 2**5, 2**11)


def test_neither_the_program_nor_its_matrices_grow_with_depth():
    def lowered(layers):
        def energy(angles):
            circuit = qc.hardware_efficient(angles)
            return qc.expval(circuit, qc.PauliSum([1.0], ["Z0"]), backend="xla")

        return jax.jit(jax.grad(energy)).lower(jnp.zeros((layers, 12, 2))).as_text()

    def most_matrices(text):
        stacks = re.findall(r"tensor<([\dx]+)x8x8xcomplex", text)
        return max(math.prod(map(int, stack.split("x"))) for stack in stacks)

    shallow, deep = lowered(20), lowered(200)
    assert deep.count("\n") < 1.1 * shallow.count("\n")
    assert most_matrices(deep) <= 2 * most_matrices(shallow)
