"""Measurements on a state that is split over devices, from inside `shard_map`.

No device ever holds more than a few shards. An operator that mixes shards is applied block by
block: each device adds its contribution to a running total that is passed from partner to partner.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._base.arrays import take
from .._base.bits import mask_of, packed, submasks
from .._base.devices import Devices
from .._base.indexing import leading, reorder
from .._base.pauli_words import Word
from .._dispatch.pauli import Words, apply_words, quadratic_form, word_overlaps
from .._kernel.sparse import Csr, csr_rows
from .register import Register, draw_bits


@dataclasses.dataclass(frozen=True)
class _WordGroup:
    """Words that connect each device with the same partner, and differ there only by a sign."""

    flip: int
    phase: complex
    places: np.ndarray
    local_words: tuple[Word, ...]
    signs: np.ndarray
    """For each device that receives, and each word."""


@dataclasses.dataclass(frozen=True)
class ShardedRegister(Register):
    """States are shards. The first wires index the devices, and results are the same on all."""

    devices: Devices

    @functools.cached_property
    def local(self) -> Register:
        return Register(self.wires[self.devices.bits :], self.backend)

    def leads_with_device_wires(self, wires: Sequence[int]) -> bool:
        """Whether a result over these wires stays split, as the state is."""
        return tuple(wires[: self.devices.bits]) == self.wires[: self.devices.bits]

    def _split(self, wires: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
        """Their bits in a device's index, the local wires, and the order that lists them so."""
        shared = [wire for wire in wires if wire not in self.local.places]
        local = [wire for wire in wires if wire in self.local.places]
        order = [len(wires) - 1 - wires.index(wire) for wire in shared + local]
        return [bit - len(self.local.wires) for bit in self.bits(shared)], local, order

    def _blocked(self, wires: Sequence[int], vector: jax.Array) -> jax.Array:
        """A vector over the wires, with a row for each setting of the device wires among them."""
        shared, _, order = self._split(wires)
        return reorder(vector, leading((), len(wires)), order).reshape(2 ** len(shared), -1)

    def _collect(
        self,
        flips: Sequence[int],
        parts: Sequence[Callable[[jax.Array], jax.Array]],
        like: jax.Array,
    ) -> jax.Array:
        """On each device, the sum of `part(that device's index)` as computed by each partner."""

        def step(
            part: Callable[[jax.Array], jax.Array], flip: int, following: int, total: jax.Array
        ) -> jax.Array:
            return self.devices.trade(total + part(self.devices.index() ^ flip), flip ^ following)

        steps = zip(parts, flips, [*flips[1:], 0], strict=True)
        return self.devices.fold([functools.partial(step, *s) for s in steps], jnp.zeros_like(like))

    def _collect_blocks(
        self,
        shared: Sequence[int],
        block: Callable[[jax.Array, jax.Array], jax.Array],
        like: jax.Array,
    ) -> jax.Array:
        """The sum over columns of `block(row, column)`, which are settings of the `shared` bits."""
        flips = submasks(mask_of(shared))

        def part(receiver: jax.Array) -> jax.Array:
            return block(packed(receiver, shared), packed(self.devices.index(), shared))

        return self._collect(flips, [part] * len(flips), like)

    def _grouped(self, words: Words) -> list[_WordGroup]:
        assert isinstance(words, Sequence)
        count = len(self.local.wires)
        placed, low = self.placed(words), (1 << count) - 1
        outer = [Word(word.x >> count, word.z >> count) for word in placed]
        members: dict[tuple[int, int], list[int]] = defaultdict(list)
        for place, word in enumerate(outer):
            members[word.x, word.y_count % 2].append(place)
        devices = np.arange(self.devices.count)[:, None]
        groups = []
        for (flip, odd), places in members.items():
            z, half_turns = np.array([(outer[i].z, outer[i].y_count // 2) for i in places]).T
            signs = 1 - 2 * ((np.bitwise_count(devices & z) + half_turns) % 2)
            local = tuple(Word(placed[i].x & low, placed[i].z & low) for i in places)
            groups.append(_WordGroup(flip, -1j if odd else 1, np.array(places), local, signs))
        return groups

    def inner(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return self.devices.sum(self.local.inner(left, right))

    def apply_words(self, words: Words, weights: jax.Array, state: jax.Array) -> jax.Array:
        def part(group: _WordGroup, receiver: jax.Array) -> jax.Array:
            signed = take(weights, group.places) * jnp.asarray(group.signs, weights.dtype)[receiver]
            return group.phase * apply_words(self.backend, group.local_words, signed, state)

        groups = self._grouped(words)
        parts = [functools.partial(part, group) for group in groups]
        return self._collect([group.flip for group in groups], parts, state)

    def expect_words(self, words: Words, state: jax.Array) -> jax.Array:
        return quadratic_form(functools.partial(self._overlaps, words), state)

    def _overlaps(self, words: Words, left: jax.Array, right: jax.Array) -> jax.Array:
        def step(group: _WordGroup, found: jax.Array) -> jax.Array:
            visitor = group.phase.conjugate() * self.devices.trade(left, group.flip)
            signs = jnp.asarray(group.signs, found.dtype)[self.devices.index() ^ group.flip]
            own = word_overlaps(self.backend, group.local_words, visitor, right)
            return found.at[group.places].add(signs * own)

        assert isinstance(words, Sequence), "A call on a mesh is never padded."
        steps = [functools.partial(step, group) for group in self._grouped(words)]
        return self.devices.sum(self.devices.fold(steps, jnp.zeros(len(words), left.real.dtype)))

    def apply_matrix(self, matrix: jax.Array, wires: Sequence[int], state: jax.Array) -> jax.Array:
        shared, local, _ = self._split(wires)
        blocked = functools.partial(self._blocked, wires)
        blocks = jax.vmap(jax.vmap(blocked))(jax.vmap(blocked, 1, 2)(matrix))

        def block(row: jax.Array, column: jax.Array) -> jax.Array:
            return self.local.apply_matrix(blocks[row, :, column, :], local, state)

        return self._collect_blocks(shared, block, state)

    def apply_sparse(self, matrix: Csr, wires: Sequence[int], state: jax.Array) -> jax.Array:
        shared, local, order = self._split(wires)
        values, indices = matrix[0].astype(state.dtype), (csr_rows(matrix), matrix[1])
        outer_rows, outer_columns = (packed(index, order[: len(shared)]) for index in indices)
        rows, columns = (packed(index, order[len(shared) :]) for index in indices)
        stored = indices[0] < 2 ** len(wires)

        def block(row: jax.Array, column: jax.Array) -> jax.Array:
            own = jnp.where(stored & (outer_rows == row) & (outer_columns == column), values, 0)
            return self.local.apply_entries(own, rows, columns, local, state)

        return self._collect_blocks(shared, block, state)

    def _own_part(self, vector: jax.Array, wires: Sequence[int]) -> jax.Array:
        return self._blocked(wires, vector)[packed(self.devices.index(), self._split(wires)[0])]

    def project(self, vector: jax.Array, wires: Sequence[int], state: jax.Array) -> jax.Array:
        shared, local, _ = self._split(wires)
        own = self._own_part(vector.astype(state.dtype), wires)
        overlaps = self.local.contract(own, local, state)
        for bit in shared:
            overlaps += self.devices.trade(overlaps, 1 << bit)
        return self.local.expand(own, local, overlaps)

    def prepare(self, vector: jax.Array, wires: Sequence[int]) -> jax.Array:
        shared, local, _ = self._split(wires)
        others_are_zero = self.devices.index() & ~mask_of(shared) == 0
        return self.local.prepare(
            jnp.where(others_are_zero, self._own_part(vector, wires), 0), local
        )

    def select(self, wires: Sequence[int], values: Sequence[int], state: jax.Array) -> jax.Array:
        shared, local, _ = self._split(wires)
        value_of = dict(zip(wires, values, strict=True))
        selected = self.local.select(local, [value_of.pop(wire) for wire in local], state)
        wanted = sum(value << place for place, value in enumerate(reversed(value_of.values())))
        return jnp.where(packed(self.devices.index(), shared) == wanted, selected, 0)

    def probabilities(self, wires: Sequence[int], state: jax.Array) -> jax.Array:
        shared, local, order = self._split(wires)
        own = self.local.probabilities(local, state)
        if self.leads_with_device_wires(wires):
            return own
        is_own = jnp.arange(2 ** len(shared))[:, None] == packed(self.devices.index(), shared)
        total = self.devices.sum(jnp.where(is_own, own[None], 0))
        return reorder(total.reshape(-1), order, leading((), len(wires)))

    def density_matrix(self, wires: Sequence[int], state: jax.Array) -> jax.Array:
        shared, local, order = self._split(wires)
        own, count, side = self.devices.index(), len(wires), 2 ** len(local)

        def step(flip: int, blocks: jax.Array) -> jax.Array:
            block = self.local._traced_out(local, state, self.devices.trade(state, flip))
            return blocks.at[packed(own, shared), :, packed(own ^ flip, shared)].set(block)

        steps = [functools.partial(step, flip) for flip in submasks(mask_of(shared))]
        blank = jnp.zeros((2 ** len(shared), side) * 2, state.dtype)
        total = self.devices.sum(self.devices.fold(steps, blank))
        both = [bit + count for bit in order] + order
        return reorder(total.ravel(), both, leading((), 2 * count)).reshape(2**count, -1)

    def sample(self, key: jax.Array, shots: int, state: jax.Array) -> jax.Array:
        """All devices agree on which one each shot falls to, and that one draws the rest."""
        own = self.devices.index()
        shared_key, local_key = jax.random.split(key)
        weight = self.local.inner(state, state).real
        weights = self.devices.sum(jnp.where(jnp.arange(self.devices.count) == own, weight, 0))
        device_bits = draw_bits(shared_key, shots, weights)
        local_bits = self.local.sample(jax.random.fold_in(local_key, own), shots, state)
        is_own = (device_bits == own >> jnp.arange(self.devices.bits)[None, ::-1] & 1).all(axis=1)
        chosen = self.devices.sum(jnp.where(is_own[:, None], local_bits, 0))
        return jnp.concatenate([device_bits, chosen], axis=1)
