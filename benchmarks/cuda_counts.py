"""`python -m benchmarks.cuda_counts` counts from its plans what the CUDA kernel does.

Each row is a value and gradient in complex64. A transfer is one read or one write of a whole state.
Nothing is compiled or run.
"""

from typing import NamedTuple

import numpy as np

from adjoint.circuits._base.pauli_words import Word
from adjoint.circuits._plan.blocks import blocks_of
from adjoint.circuits.cuda._pauli import plan_words
from adjoint.circuits.cuda._steps import Renaming
from adjoint.circuits.cuda._tiling import plan_tiles
from adjoint.circuits.cuda.backend import CudaKernel

from . import workloads

# Memory moves this much at once, however little of it is wanted.
_BURST_BYTES = 64
H100_KERNEL = CudaKernel(shared_bytes=227 << 10)


class Counts(NamedTuple):
    gate_transfers: float
    hamiltonian_transfers: int
    stages: int
    steps: float
    """Trips through shared memory in one direction, each weighted by its share of the state."""

    @property
    def transfers(self) -> float:
        return self.gate_transfers + self.hamiltonian_transfers


def count(work: workloads.Workload, kernel: CudaKernel, from_zero: bool = True) -> Counts:
    geometry, size = kernel.geometry(np.dtype(np.complex64)), 2**work.qubits
    burst = (_BURST_BYTES // geometry.amplitude_bytes - 1) % size

    def read(bits: int) -> float:
        return 2 ** (bits | burst).bit_count() / size

    def written(bits: int) -> float:
        """A burst that is written in part is read first."""
        return read(bits) * (2 if burst & ~bits else 1)

    blocks = blocks_of(work.qubits, work.circuit()._gates._operations)
    stages = plan_tiles(blocks, geometry, from_zero, frozenset())
    gates = steps = 0.0
    for stage in stages:
        after = stage.inner | stage.outer
        before = after & ~stage.fresh
        gates += read(before) + written(after) + 2 * (read(after) + written(before))
        steps += (
            sum(not isinstance(step, Renaming) for step in stage.steps)
            * 2 ** after.bit_count()
            / size
        )
    gates += after != size - 1  # the state is cleared first

    bits = {wire: work.qubits - 1 - wire for wire in range(work.qubits)}
    words = tuple(Word.parse(word).moved(bits) for word in work.words)
    # Each pass reads the state and writes the costate. All but the first read the costate too.
    return Counts(gates, 3 * len(plan_words(words, work.qubits, geometry)) - 1, len(stages), steps)


def main() -> None:
    print("| Workload | Transfers | The Hamiltonian's | Stages | Steps | From a given state |")
    print("|---|---|---|---|---|---|")
    unstructured = workloads.unstructured(0, qubits=24)
    for work in workloads.layered(26), unstructured, workloads.qaoa(26), workloads.water():
        found, whole = (count(work, H100_KERNEL, from_zero) for from_zero in (True, False))
        print(
            f"| {work.name} | {found.transfers:.1f} | {found.hamiltonian_transfers} | "
            f"{found.stages} | {found.steps:.1f} | {whole.transfers:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
