"""What the plans promise of speed and size, by count. Nothing here is compiled."""

import numpy as np
import pytest

from adjoint.circuits._base.pauli_words import Word
from adjoint.circuits._kernel.interface import GateSpec
from adjoint.circuits._plan.blocks import blocks_of
from adjoint.circuits.cuda._encoding import encode_backward
from adjoint.circuits.cuda._geometry import Cells
from adjoint.circuits.cuda._pauli import encode_overlaps, plan_words
from adjoint.circuits.cuda.backend import CudaKernel
from benchmarks import cuda_counts, workloads

KERNEL = cuda_counts.H100_KERNEL
SINGLE, DOUBLE = (KERNEL.geometry(dtype) for dtype in (np.complex64, np.complex128))


def gates_of(work, dtype=np.complex64):
    blocks = blocks_of(work.qubits, work.circuit()._gates._operations)
    return GateSpec(blocks, np.dtype(dtype), True, b"\1" * blocks.angle_count)


def test_a_layered_gradient_moves_the_state_few_times():
    counts = cuda_counts.count(workloads.layered(26), KERNEL)
    # Each vector must at least be written once and read once.
    assert 4 <= counts.transfers <= 20
    # With no light cone, a stage reads and writes one whole vector forward, and two backward.
    whole = cuda_counts.count(workloads.layered(26), KERNEL, from_zero=False)
    assert whole.gate_transfers == 6 * whole.stages


@pytest.mark.parametrize("geometry", [SINGLE, DOUBLE])
def test_a_row_of_threads_reaches_every_bank_whichever_bits_are_in_registers(geometry):
    rng, held = np.random.default_rng(0), geometry.register_bits
    cells = Cells(geometry, geometry.tile_bits)
    for _ in range(50):
        threads = cells.across_banks(rng.permutation(geometry.tile_bits)[held:].tolist())[:held]
        indices = [
            sum(1 << bit for i, bit in enumerate(threads) if n >> i & 1) for n in range(2**held)
        ]
        assert len({cells.vector(index) % 128 for index in indices}) == 2**held


@pytest.mark.parametrize(("kibibytes", "widest"), [(64, 11), (99, 12), (163, 13), (227, 13)])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_every_launch_fits_the_cards_shared_memory(kibibytes, widest, dtype):
    """With as many sums as a stage can have, and with a tile that holds the widest matrix."""
    kernel, words = CudaKernel(kibibytes << 10), [Word(0, z) for z in range(1100)]
    widest -= dtype == np.complex128
    assert kernel.widest_matrix(dtype) == widest
    deep = gates_of(workloads.layered(13, layers=22), dtype)
    for geometry in {kernel.geometry(dtype), kernel.geometry(dtype).widened(widest)}:
        overlaps = encode_overlaps(words, 13, geometry)[0]
        for encoded, tiles in (encode_backward(deep, geometry, 1024), 2), (overlaps, 1):
            needs = [
                (128 * tiles + one.sum_count * geometry.amplitude_bytes / 64) * 2**one.thread_bits
                for one in encoded.sizes.launches
            ]
            assert 32 << 10 < max(needs) <= kernel.shared_bytes


def test_scratch_space_is_small_beside_a_large_state():
    plan = encode_backward(gates_of(workloads.layered(26)), SINGLE)
    assert plan.scratch_size(1, KERNEL.most_blocks) * 4 < (8 << 26) / 100


def test_padded_plans_of_different_circuits_have_the_same_sizes():
    works = workloads.layered(20, layers=1), workloads.qaoa(20), workloads.unstructured(0, 20)
    plans = [KERNEL.plan_gates(gates_of(work), 4096) for work in works]
    assert len({(plan.static, *map(np.shape, plan.arrays)) for plan in plans}) == 1
    assert len({plan.arrays[0].tobytes() for plan in plans}) == 3


def test_words_share_a_pass_however_many_wires_they_flip():
    flips = np.random.default_rng(0).integers(2**30, size=9).tolist()
    words = tuple(Word(a ^ b, a) for a in flips for b in flips)
    (one,) = plan_words(words, 30, SINGLE)
    assert sorted(one.members) == list(range(81))
