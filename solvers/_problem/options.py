"""What a caller may add to a solve: jumps, events and finer controls."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from adjoint._trees import PyTree

STATUS_COUNT = 64
"""Room for every `Status`, in a size that stored probes can keep."""

Times = ArrayLike | Sequence[ArrayLike]

Entries = tuple[int, bytes, bytes]
"""A square pattern's size, and the rows and the columns of its entries."""


class PerSample(eqx.Module):
    """With `batch=True`, marks a subtree of `args`, the times of `Jumps` or the `mass`, whose
    arrays lead with the batch axis. The functions see one sample's part of it, with no mark."""

    tree: PyTree


def is_per_sample(node: object) -> bool:
    return isinstance(node, PerSample)


def unmarked(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.tree if is_per_sample(x) else x, tree, is_leaf=is_per_sample)


def marked_leaves(tree: PyTree) -> PyTree:
    """For each leaf of `unmarked(tree)`, whether it is an array that was marked."""

    def flags(node: PyTree) -> PyTree:
        return jax.tree.map(eqx.is_array, node.tree) if is_per_sample(node) else False

    return jax.tree.map(flags, tree, is_leaf=is_per_sample)


def entries_of(sparsity: PyTree) -> PyTree:
    if sparsity is None or (isinstance(sparsity, tuple) and isinstance(sparsity[-1], bytes)):
        return sparsity
    if isinstance(sparsity, jax.core.Tracer):
        raise TypeError("sparsity is traced. Build it with NumPy or SciPy, outside jax.jit.")
    matrix = sparsity if scipy.sparse.issparse(sparsity) else np.asarray(sparsity)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"sparsity has the shape {matrix.shape}. Give a square boolean array or SciPy sparse "
            "matrix, true where an entry of f depends on one of the state."
        )
    rows, columns = (x.astype(np.int64).tobytes() for x in matrix.nonzero())
    return matrix.shape[0], rows, columns


class Jumps(eqx.Module):
    """Discontinuities at known times, in any order. No step crosses one, in either pass.

    At `times[i]` the state becomes `update(t, y, args, i)`. With no `update`, only the field is
    discontinuous there. Times outside the solve are ignored; those on its ends count.
    """

    times: Times | PerSample
    update: Callable[[jax.Array, PyTree, PyTree, jax.Array], PyTree] | None = None


class Event(eqx.Module):
    """Fires when the scalar `condition(t, y, args)` crosses zero.

    The state then becomes `update(t, y, args)`; with no `update`, the solve stops. `direction`
    is 1 to fire only as the condition rises along the solve, -1 as it falls, and 0 for both.
    """

    condition: Callable[[jax.Array, PyTree, PyTree], ArrayLike]
    update: Callable[[jax.Array, PyTree, PyTree], PyTree] | None = None
    direction: int = eqx.field(default=0, static=True)

    def __check_init__(self) -> None:
        if self.direction not in (-1, 0, 1):
            raise ValueError(f"An Event's direction is {self.direction!r}. Use -1, 0 or 1.")


class BackwardProbe(eqx.Module):
    """Carries a report out of the backward pass, which can return nothing but gradients.

    Give it as `Options(probe=...)` and differentiate with respect to it: its "gradient" is the
    report, in floats. `shape` is `(batch size,)` with `batch=True`.
    """

    _failures: jax.Array
    """A count for each status. The reports of solves that share a probe are added."""
    steps: jax.Array
    rejected: jax.Array
    evaluations: jax.Array
    replayed: jax.Array
    """Forward steps that were recomputed from checkpoints."""
    drift: jax.Array
    """The largest gap between the state solved backward and the forward one, in tolerances."""
    amplification: jax.Array
    """How many tolerances one step's error can grow to by the time it reaches the loss. In a
    chaotic system this grows until the gradient is refused."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        zero, self._failures = jnp.zeros(shape), jnp.zeros((*shape, STATUS_COUNT))
        self.steps = self.rejected = self.evaluations = zero
        self.replayed = self.drift = self.amplification = zero

    @property
    def status(self) -> jax.Array:
        """A `Status`. Of several solves that share the probe, that of one which failed."""
        return jnp.argmax(self._failures != 0, axis=-1).astype(self.steps.dtype)


def count_failures(status: jax.Array) -> jax.Array:
    return jax.nn.one_hot(jnp.where(status > 0, status, -1).astype(jnp.int32), STATUS_COUNT)


class SolverState(eqx.Module):
    """Where a solve ended. Give it as `Options(resume=...)` to go on with its step size."""

    t: jax.Array
    y: PyTree
    step: jax.Array
    jumped: jax.Array | bool = True
    """Whether the jumps at `t` have been made. An event that stops the solve comes before them."""
    pending: jax.Array | None = None
    """Which events were still to fire at `t` when another one stopped the solve."""


class Options(eqx.Module):
    """Finer controls of a solve. Those of the step size apply to both passes.

    Attributes:
        first_step: The size of the first trial step. Estimated by default.
        max_step: The largest step.
        fixed_step: Take steps of this size, with no error control. The gradient is then the
            exact derivative of those steps.
        safety, growth, shrink: The next step is `safety` times the one that would just meet
            the tolerance, but between `shrink` and `growth` times the last one.
        anchors: How many checkpoints, and how many recent steps, a gradient may keep. By default
            it goes by the size of the state. 0 is the classic constant-memory adjoint.
        max_events: The most events that may fire in one solve.
        dense: Keep every step, for `Solution.evaluate`: `True` for up to 4096, or a count.
        resume: The `state` of an earlier solution, to continue from.
        backward_method, backward_rtol, backward_atol, backward_max_steps: For the backward
            solve. Its tolerances are scalars, and `backward_atol` is relative to the size of
            the cotangent. They also govern tangents.
        seminorm: Leave the parameter integral out of the backward error control. This can be
            faster, and is silently wrong where that integral varies faster than the costate.
        switches: Whether to find the field's comparisons, signs, roundings and table searches,
            and end a step at each. If not, the gradient ignores how their times move,
            and does not check the field for other jumps.
        probe: A `BackwardProbe`.
        sparsity: For `method="stiff"`, the Jacobian's pattern over the flat state, as a boolean
            array or a SciPy sparse matrix.
        progress: Whether to show how far each pass has got, on standard error.
        backend: "auto" gives each sample of a small system a thread, in a generated kernel, where
            that is possible and pays. "native" raises an error where it is not possible, and "xla"
            never does it.
    """

    _: KW_ONLY
    first_step: ArrayLike | None = None
    max_step: ArrayLike | None = None
    fixed_step: ArrayLike | None = None
    safety: ArrayLike = 0.9
    growth: ArrayLike = 10.0
    shrink: ArrayLike = 0.2
    anchors: int | None = eqx.field(default=None, static=True)
    max_events: int = eqx.field(default=256, static=True)
    dense: bool | int = eqx.field(default=False, static=True)
    resume: SolverState | None = None
    backward_method: object = None
    backward_rtol: ArrayLike | None = None
    backward_atol: ArrayLike | None = None
    backward_max_steps: ArrayLike | None = None
    seminorm: bool = eqx.field(default=False, static=True)
    switches: bool = eqx.field(default=True, static=True)
    probe: BackwardProbe | None = None
    sparsity: Entries | None = eqx.field(default=None, static=True, converter=entries_of)
    progress: bool = eqx.field(default=False, static=True)
    backend: Literal["auto", "native", "xla"] = eqx.field(default="auto", static=True)
