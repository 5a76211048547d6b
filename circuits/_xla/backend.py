"""Plain JAX as a back end. It serves every platform, and gives the others their derivatives."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import over_samples
from .._base.indexing import HIGHEST, qubits_of
from .._base.pauli_words import Word
from .._kernel.interface import GateSpec, Kernel, PaddedPlan
from . import padded_gates, padded_pauli, pauli
from .gates import backward, forward
from .stages import plan_runs
from .tuning import Tuning


@dataclasses.dataclass(frozen=True)
class XlaKernel(Kernel):
    tuning: Tuning

    name = "xla"
    in_place = False
    carries_tangents = True
    undoes_channels = True

    def _takes_data(self, qubits: int) -> bool:
        """A padded plan's masks have 32 bits."""
        return qubits < 32 and self.tuning(qubits, 1).padded_width is not None

    def plan_gates(self, gates: GateSpec, room: int) -> PaddedPlan | None:
        if not self._takes_data(qubits := gates.blocks.qubits):
            return None
        return padded_gates.plan(gates, room, self.tuning(qubits, 1))

    def plan_choices(self, runs: Sequence[GateSpec]) -> Sequence[PaddedPlan | None]:
        if (qubits := runs[0].blocks.qubits) >= 32:
            return super().plan_choices(runs)
        sizes = self.tuning(qubits, 1)
        # Even where a plan as data is slower, it is better than a branch for each run.
        return padded_gates.plan_alike(runs, sizes._replace(padded_width=sizes.padded_width or 4))

    def plan_words(
        self, words: Sequence[Word], qubits: int, dtype: np.dtype, room: int
    ) -> PaddedPlan | None:
        return padded_pauli.plan(words, room) if self._takes_data(qubits) else None

    def forward(
        self, gates: GateSpec | PaddedPlan, entries: jax.Array, state: jax.Array | None = None
    ) -> jax.Array:
        if isinstance(gates, PaddedPlan):
            sizes = self.tuning(padded_gates.qubits_in(gates), len(entries))
            return padded_gates.forward(gates, sizes, entries, state)
        blocks = gates.blocks
        plan = plan_runs(blocks, state is None, self.tuning(blocks.qubits, len(entries)))
        return forward(plan, entries, state)

    def backward(
        self,
        gates: GateSpec | PaddedPlan,
        to_start: bool,
        entries: jax.Array,
        state: jax.Array,
        costates: jax.Array,
    ) -> Sequence[jax.Array]:
        sizes = self.tuning(qubits_of(state[0]), len(state))
        if isinstance(gates, PaddedPlan):
            undo = functools.partial(padded_gates.backward, gates, sizes, to_start, entries, state)
        else:
            plan = plan_runs(gates.blocks, gates.from_zero, sizes)
            undo = functools.partial(backward, plan, gates.trained, to_start, entries, state)
        if costates.shape == state.shape:
            state, costates, bars = undo(costates)
            return [state, costates, bars[:, None]]
        each = jax.vmap(undo, in_axes=1, out_axes=(None, 1, 1))
        state, undone, bars = each(costates.reshape(len(state), -1, state.shape[1]))
        return [state, undone.reshape(costates.shape), bars]

    def apply_words(
        self,
        words: Sequence[Word] | PaddedPlan,
        conjugate: bool,
        weights: jax.Array,
        state: jax.Array,
    ) -> Sequence[jax.Array]:
        if isinstance(words, PaddedPlan):
            apply = functools.partial(padded_pauli.apply, words)
        else:
            flips = self.tuning(qubits_of(state[0]), len(state)).flips_in_a_pass
            apply = functools.partial(pauli.apply, words, flips)
        image = over_samples(apply, weights, state)
        image = image.conj() if conjugate else image
        energy = jnp.einsum("...i,...i", image, state, precision=HIGHEST)
        return [image, energy.real[:, None]]

    def overlap_words(
        self, words: Sequence[Word] | PaddedPlan, conjugate: bool, left: jax.Array, right: jax.Array
    ) -> jax.Array:
        if isinstance(words, PaddedPlan):
            overlap = functools.partial(padded_pauli.overlap, words, not conjugate)
        else:
            flips = self.tuning(qubits_of(right[0]), len(right)).flips_in_a_pass
            overlap = functools.partial(pauli.overlap, words, flips, not conjugate)
        return over_samples(overlap, left, right)
