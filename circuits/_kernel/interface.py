"""`Kernel`: all that the library asks of a back end."""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint._trees import PyTree

from .._base.pauli_words import Word
from .._plan.blocks import BlockList
from .series import WordSum, series_by_words
from .sparse import multiply_sparse

Arrays = Sequence[jax.Array]


class GateSpec(NamedTuple):
    """A run of gates that is yet to be planned."""

    blocks: BlockList
    dtype: np.dtype
    from_zero: bool
    """Whether the run starts from |0...0>."""
    trained: bytes = b""
    """A 1 for each of the blocks' inputs that is being differentiated."""
    to_start: bool = False
    """Whether the backward pass may have to undo every gate."""


class PaddedPlan(NamedTuple):
    """Gates or Pauli words in a kernel's own encoding, as data. All plans with the same shapes and
    the same `static` share one compiled program, so both should take few values."""

    arrays: PyTree
    """Booleans, or integers that fit 32 bits. They are traced when the kernel gets them back."""
    static: Hashable = None


class Kernel(abc.ABC):
    """A back end. It is hashable, and its operations are called while a program is lowered.

    Arrays have a row for each sample. A single row serves all samples, except that the gates'
    states and costates always have one each. Words are over the bits of a state's index.

    Inside `jit`, an operation gets the gates or words themselves, and plans them. Outside, it gets
    the `PaddedPlan` that this kernel made of them, if it made one.
    """

    name: str
    """The hardware that it was built for."""
    in_place: ClassVar[bool]
    """Whether gates overwrite a state, with no second copy."""
    carries_tangents: ClassVar[bool] = False
    """Whether `forward_tangents` and `backward_tangents` work. If not, XLA takes the tangents."""
    undoes_channels: ClassVar[bool] = False
    """Whether it takes blocks that are not unitary. If not, XLA runs density matrices."""

    @abc.abstractmethod
    def forward(
        self, gates: GateSpec | PaddedPlan, entries: jax.Array, state: jax.Array | None = None
    ) -> jax.Array:
        """The states after the gates. `None` stands for |0...0>."""

    @abc.abstractmethod
    def backward(
        self,
        gates: GateSpec | PaddedPlan,
        to_start: bool,
        entries: jax.Array,
        state: jax.Array,
        costates: jax.Array,
    ) -> Arrays:
        """The state and costates before the gates, and the entries' cotangent for each costate.

        A sample's costates lie end to end in one row: XLA copies a buffer whose rank changes.
        Unless asked `to_start`, the first two results may hold anything.
        """

    @abc.abstractmethod
    def apply_words(
        self,
        words: Sequence[Word] | PaddedPlan,
        conjugate: bool,
        weights: jax.Array,
        state: jax.Array,
    ) -> Arrays:
        """`C(sum of weight * word(state))`, where `C` is conjugation if asked for.

        Then a column of energies, which is read only with `conjugate`: `Re sum(image * state)`.
        """

    @abc.abstractmethod
    def overlap_words(
        self, words: Sequence[Word] | PaddedPlan, conjugate: bool, left: jax.Array, right: jax.Array
    ) -> jax.Array:
        """`Re <left | C word(right)>`, with a column for each word."""

    def plan_gates(self, gates: GateSpec, room: int) -> PaddedPlan | None:
        """One plan for both directions, or `None` to have these gates compiled.

        The entries will be padded to `room` columns. Their cotangent is zero in the padding.
        """
        return None

    def plan_choices(self, runs: Sequence[GateSpec]) -> Sequence[PaddedPlan | None]:
        """Plans for runs of which a loop picks one in each round, or `None` to have one compiled.

        They have as many entries each. Those whose plans have the same shapes share their code.
        """
        return [None] * len(runs)

    def plan_words(
        self, words: Sequence[Word], qubits: int, dtype: np.dtype, room: int
    ) -> PaddedPlan | None:
        """One plan for sums and overlaps, or `None` to have these words compiled.

        Weights and overlaps have `room` columns, and are zero after the last word's.
        """
        return None

    def forward_tangents(
        self, gates: GateSpec | PaddedPlan, entries: Arrays, states: Arrays
    ) -> Arrays:
        """`forward`, on jets. A jet is a list: one array, or a jet followed by its tangent.

        There are no `states` for |0...0>. In a jet of two arrays, each row of the tangent may hold
        several directions, end to end. The default differentiates `forward` as plain JAX.
        """

        def run(*jets: Arrays) -> Arrays:
            return _on_jets(lambda *x: [self.forward(gates, *x)], jets)[0]

        jets = [entries, states] if states else [entries]
        if entries[-1].shape[1] == entries[0].shape[1]:
            return run(*jets)
        apart = [[value, dots.reshape(len(dots), -1, value.shape[1])] for value, dots in jets]
        state, dots = jax.vmap(run, ([None, 1],) * len(jets), [None, 1])(*apart)
        return [state, dots.reshape(len(dots), -1)]

    def backward_tangents(
        self,
        gates: GateSpec | PaddedPlan,
        to_start: bool,
        entries: Arrays,
        states: Arrays,
        costates: Arrays,
    ) -> Arrays:
        """`backward`, on jets. It returns the three results' jets, one after another."""
        undo = functools.partial(self.backward, gates, to_start)
        return [x for jet in _on_jets(undo, [entries, states, costates]) for x in jet]

    def series(
        self,
        word_sum: WordSum,
        trained: bool,
        weights: jax.Array,
        schedule: jax.Array,
        *vectors: jax.Array,
    ) -> Arrays:
        """A state after all the slices of a pulse. Or a state and a costate before them, and if
        `trained` the weights' cotangent. Each row has its slices' weights, or schedule, end to end.
        """
        return series_by_words(word_sum, trained, weights, schedule, *vectors)

    def apply_sparse(self, transposed: bool, *operands: jax.Array) -> jax.Array:
        """A CSR matrix on a state's leading wires: of its values, their columns, where each of its
        rows starts, and the state."""
        return multiply_sparse(transposed, *operands)


def _on_jets(fn: Callable[..., Arrays], jets: Sequence[Arrays]) -> list[Arrays]:
    jets = [list(jnp.broadcast_arrays(*jet)) for jet in jets]
    if (half := len(jets[0]) // 2) == 0:
        return [[result] for result in fn(*(jet[0] for jet in jets))]
    values, dots = [jet[:half] for jet in jets], [jet[half:] for jet in jets]
    found = jax.jvp(functools.partial(_on_jets, fn), [values], [dots])
    return [[*value, *dot] for value, dot in zip(*found, strict=True)]
