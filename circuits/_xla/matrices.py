"""From blocks' entries to stages' matrices, for many stages at once, and their cotangents back."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.bits import mask_of, packed
from .._base.indexing import gather
from .._gates.parts import Kind
from .._plan.blocks import Block
from .layouts import LONGEST_WRITTEN_OUT, Layout

# In a template, an index into the block's entries, or one of these two.
_ZERO, _ONE = -2, -1


class Filling(NamedTuple):
    """How stages' blocks fill their matrices. Each table has a row for each stage."""

    templates: np.ndarray | jax.Array
    """Each block's template. Spare places take the first, which is the identity."""
    offsets: np.ndarray | jax.Array
    """Where each block's entries start among its stage's."""
    owners: np.ndarray | jax.Array
    """For each of a stage's entries, its place in a table by block and then by entry."""


class Templates(NamedTuple):
    """Each distinct way in which a block fills a stage's matrices, over some stages."""

    sources: np.ndarray | jax.Array
    """For each template, where each number of the matrices comes from."""
    uses: np.ndarray | jax.Array
    """For each template and entry, the numbers that it gives. Spare places hold -1."""


def numbers_per_stage(templates: Templates, filling: Filling) -> int:
    """In the largest array that `build` makes for one stage of one sample."""
    return filling.templates.shape[1] * max(math.prod(table.shape[1:]) for table in templates)


def tabulate(
    width: int, held: Sequence[list[int]], stages: Sequence[list[Block]]
) -> tuple[Templates, Filling, np.ndarray]:
    """Each stage's bits are `held`, from the highest. Its matrices act on the last `width`.

    The last result is where each stage's entries lie among all the entries, padded with -1.
    """
    index = np.arange(2 ** len(held[0])).reshape(-1, 2**width)
    longest = max((block.entry_count for own in stages for block in own), default=0)
    positions = np.full((len(stages), max(sum(b.entry_count for b in own) for own in stages)), -1)
    by_block = np.zeros((len(stages), max(map(len, stages))), np.int32)
    filling = Filling(by_block, by_block.copy(), np.zeros(positions.shape, np.int32))
    sources = [np.where(index[..., None] == index[:, None], _ONE, _ZERO)]
    known: dict[Hashable, int] = {}
    for row, (bits, own) in enumerate(zip(held, stages, strict=True)):
        offset, places = 0, bits[::-1]
        for column, block in enumerate(own):
            masks = block.level, block.controls, block.control_values
            level, needed, values = (mask and packed(mask, bits) for mask in masks)
            key = block.kind, tuple(map(places.index, block.bits)), level, needed, values
            if key not in known:
                known[key] = len(sources)
                sources.append(_template(index, *key))
            entries = np.arange(block.entry_count)
            end = offset + len(entries)
            filling.templates[row, column], filling.offsets[row, column] = known[key], offset
            filling.owners[row, offset:end] = entries + column * longest
            positions[row, offset:end] = entries + block.first_entry
            offset = end
    return Templates(np.array(sources, np.int32), _uses(sources, longest)), filling, positions


def _template(
    index: np.ndarray, kind: Kind, bits: tuple[int, ...], level: int, controls: int, values: int
) -> np.ndarray:
    active = index & controls == values
    own, targets = packed(index, bits), mask_of(bits)
    same = index[..., None] == index[:, None]
    if kind == Kind.DIAGONAL:
        block = np.where(same, own[..., None], _ZERO)
    else:
        coupled = (index[..., None] ^ index[:, None]) & ~targets == 0
        if kind != Kind.DENSE:
            own = np.where(index & targets == level, 0, 1)
            active &= np.isin(index & targets, [level, level ^ targets])
            coupled &= active[:, None]
        side = 2 ** len(bits) if kind == Kind.DENSE else 2
        block = np.where(coupled, own[..., None] * side + own[:, None], _ZERO)
    return np.where(active[..., None], block, np.where(same, _ONE, _ZERO))


def _uses(sources: Sequence[np.ndarray], longest: int) -> np.ndarray:
    """A template uses each of its entries equally often."""
    tables = [
        np.argsort(one.ravel(), kind="stable")[(one < 0).sum() :].reshape(one.max() + 1, -1)
        for one in sources[1:]
    ]
    most = max((table.shape[1] for table in tables), default=0)
    uses = np.full((len(sources), longest, most), -1, np.int32)
    for row, table in zip(uses[1:], tables, strict=True):
        row[: len(table), : table.shape[1]] = table
    return uses


def _in_turn(layout: Layout, factors: jax.Array) -> jax.Array:
    """The product along the first axis, with the first factor acting first."""
    factors = layout.arrange_matrices(factors)
    while len(factors) > 1:
        paired = len(factors) // 2 * 2
        factors = jnp.concatenate(
            [layout.product(factors[1:paired:2], factors[:paired:2]), factors[paired:]]
        )
    return factors[0]


def build(
    layout: Layout, templates: Templates, filling: Filling, entries: jax.Array
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """Each stage's matrices from its row of entries, and the function that pulls a cotangent back.

    That gathers each entry's uses. JAX would scatter them, which a GPU adds in no fixed order.
    """
    (stages, length, samples), depth = entries.shape, filling.templates.shape[1]
    which = filling.templates.T
    sources = gather(jnp.asarray(templates.sources), which)
    starts = filling.offsets.T + length * np.arange(stages, dtype=np.int32)[None]
    filled = gather(
        entries.reshape(-1, samples), jnp.maximum(sources, 0) + starts[..., None, None, None]
    )
    sources = sources[..., None]
    factors = jnp.where(sources < 0, (sources == _ONE).astype(entries.dtype), filled)
    matrices, to_factors = jax.vjp(functools.partial(_in_turn, layout), factors)

    def pull_back(matrices_bar: jax.Array) -> jax.Array:
        (factors_bar,) = to_factors(matrices_bar)
        uses = gather(jnp.asarray(templates.uses), filling.templates)
        blocks = np.arange(depth * stages, dtype=np.int32).reshape(depth, stages).T
        places = jnp.maximum(uses, 0) + sources[0, 0].size * blocks[..., None, None]
        found = gather(factors_bar.reshape(-1, samples), places)
        found = jnp.where(uses[..., None] < 0, 0, found)
        short = uses.shape[-1] <= 2 * LONGEST_WRITTEN_OUT
        by_block = (
            functools.reduce(jnp.add, jnp.unstack(found, axis=-2)) if short else found.sum(-2)
        )
        rows = depth * uses.shape[2] * np.arange(stages, dtype=np.int32)
        return gather(by_block.reshape(-1, samples), filling.owners + rows[:, None])

    return matrices, pull_back
