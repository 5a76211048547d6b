"""The sizes that suit a CPU, and those that suit a GPU. Any of them gives the same results."""

import functools
from collections.abc import Callable
from typing import NamedTuple


class Sizes(NamedTuple):
    width: int
    """The bits that a stage's matrices act on."""
    selectors: int
    """The bits that it may only read, which select one of its matrices."""
    column_bits: int
    """Each product takes at most this many other bits."""
    built_at_once: int
    """A bound on the numbers in the blocks' matrices that one sample holds at a time."""
    branches: bool
    """Whether a branch is cheap enough to skip the cotangent of a stage of constant gates."""
    flips_in_a_pass: int
    """A Pauli sum gathers the state this many times in a pass. Only a GPU fuses the gathers."""
    spare_states: int
    """A bound on the vectors that indices and a Pauli sum's products take, for each sample."""
    workspace_bytes: int
    """A bound on what the library that multiplies matrices takes for itself."""
    samples_last: bool = False
    """Whether a batch lies along the last axis, as long as no gate needs a wide stage."""
    padded_width: int | None = None
    """The `width` of a plan that is given as data, and must suit any batch. `None` has each
    circuit compiled: such a plan makes more passes over the state, which are slow on a CPU."""


Tuning = Callable[[int, int], Sizes]
"""Takes the qubits, and the number of samples that have matrices of their own."""


def for_cpu(qubits: int, samples: int) -> Sizes:
    """Wider stages make fewer passes over the state, but their matrices cost more to build."""
    sizes = functools.partial(Sizes, flips_in_a_pass=1, spare_states=2, workspace_bytes=0)
    if samples >= 8 and qubits <= 10:
        column_bits = (255 // samples).bit_length()
        return sizes(1, 1, column_bits, 2**18 // samples, samples_last=True, branches=False)
    width = 2 if qubits <= 9 else 3 if qubits <= 14 else 4
    return sizes(width, 0 if qubits <= 16 else 2, 64, 2**14 // samples, branches=True)


def for_gpu(qubits: int, samples: int) -> Sizes:
    """An H100 does 20 operations for each byte that it moves, and a product on five bits takes 16.

    While launches take longer than products, six bits are better. A batch builds matrices for
    each sample, so it takes narrower stages, until building them costs no more than running them.
    """
    if samples << qubits <= 2**18 and samples <= 4:
        width, selectors = 6, 0
    else:
        width = max(2, min(5, (qubits - 2) // 2))
        selectors = max(0, min(3, qubits - 2 * width - 6))
    built_at_once = max(3 * 2**19, 2**qubits // 16) // samples
    return Sizes(
        width,
        selectors,
        11,
        built_at_once,
        branches=False,
        flips_in_a_pass=14,
        spare_states=1,
        workspace_bytes=64 << 20,
        padded_width=4 if qubits < 12 else 5,
    )
