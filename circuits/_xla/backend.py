"""Plain JAX as a back end. It serves every platform, and gives the others their derivatives."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .._base.arrays import over_samples
from .._base.indexing import HIGHEST, qubits_of
from .._base.pauli_words import Word
from .._kernel.interface import GateSpec, Kernel, PaddedPlan
from . import pauli
from .gates import backward, forward
from .stages import plan_runs
from .tuning import Tuning


@dataclasses.dataclass(frozen=True)
class XlaKernel(Kernel):
    tuning: Tuning

    name = "xla"
    in_place = False
    carries_tangents = True

    def forward(
        self, gates: GateSpec | PaddedPlan, entries: jax.Array, state: jax.Array | None = None
    ) -> jax.Array:
        assert isinstance(gates, GateSpec)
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
        assert isinstance(gates, GateSpec)
        blocks, _, from_zero, trained, _ = gates
        plan = plan_runs(blocks, from_zero, self.tuning(blocks.qubits, len(state)))
        undo = functools.partial(backward, plan, trained, to_start, entries, state)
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
        assert not isinstance(words, PaddedPlan)
        flips = self.tuning(qubits_of(state[0]), len(state)).flips_in_a_pass
        image = over_samples(functools.partial(pauli.apply, words, flips), weights, state)
        image = image.conj() if conjugate else image
        energy = jnp.einsum("...i,...i", image, state, precision=HIGHEST)
        return [image, energy.real[:, None]]

    def overlap_words(
        self, words: Sequence[Word] | PaddedPlan, conjugate: bool, left: jax.Array, right: jax.Array
    ) -> jax.Array:
        assert not isinstance(words, PaddedPlan)
        flips = self.tuning(qubits_of(right[0]), len(right)).flips_in_a_pass
        overlap = functools.partial(pauli.overlap, words, flips, not conjugate)
        return over_samples(overlap, left, right)
