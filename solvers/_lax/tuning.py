"""The sizes at which the solver changes how it writes a computation, to suit XLA.

They change speed and rounding only. No tolerance and no choice of steps depends on one.
"""

from typing import NamedTuple

import jax


class Tuning(NamedTuple):
    written_out: int = 8
    """XLA:CPU gives each reduction a kernel, and allocates for it at every call. Up to this many
    entries are combined one by one instead."""
    small_array: int = 4096
    """Up to this size, joining arrays costs less than a kernel for each."""
    most_joined: int = 8
    """XLA:CPU does not fuse a concatenation of more arrays than this."""
    one_kernel: int = 16
    """A pass whose arrays are no larger is compiled as one kernel."""
    thread: int = 32
    """A sample whose arrays are no larger gets a thread of its own."""
    threads_tape_bytes: int = 2**28
    """What the tapes of a batch of such samples may take by default."""
    largest_reduction: int = 2048
    """XLA hands larger ones to a library, which it cannot call from such a kernel."""
    own_lu: int = 16
    """Up to this size a matrix is factorised by our own loop, since LAPACK would split a kernel."""
    fused_stages: float = 4096
    """The stages of a larger state are summed by a matrix product. Written out, XLA:CPU would give
    each term a buffer, or fuse it into a loop that it cannot vectorise."""
    unrolled_stage: int = 0
    """The loop over stages is written out if its body has no more equations than this. On a GPU
    each result is a launch, and the loop's counter costs several."""
    few_jumps: int = 256
    """With more, the parameters of the update are pulled back for all the jumps at once."""


CPU, GPU = Tuning(), Tuning(fused_stages=float("inf"), unrolled_stage=300, threads_tape_bytes=2**31)


def tuning() -> Tuning:
    return CPU if jax.default_backend() == "cpu" else GPU
