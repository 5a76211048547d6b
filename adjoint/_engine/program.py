"""Flattens a segment and its initial state into the lists of arrays that JAX's rules take."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._tracing.batched_as import batched_as
from .._tracing.settings import JaxSettings
from .._trees import PyTree, cotangent_leaves
from .segment import Wanted

Sparse = Sequence[jax.Array | None]
"""Tangents or cotangents of some arrays, with `None` for each zero."""


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree less its arrays, which is all that may cross a `custom_vjp` untraced."""

    structure: Any
    constants: tuple[object, ...]

    def fill(self, arrays: Sequence[jax.Array]) -> PyTree:
        # JAX may hand a scalar constant back as a Python number, which would pass for static.
        remaining = (jnp.asarray(array) for array in arrays)
        return self.structure.unflatten(
            [next(remaining) if leaf is None else leaf for leaf in self.constants]
        )

    def spread(self, values: Sequence[object], elsewhere: object) -> PyTree:
        """The tree with `values` in place of its arrays, and `elsewhere` at other leaves."""
        remaining = iter(values)
        return self.structure.unflatten(
            [next(remaining) if leaf is None else elsewhere for leaf in self.constants]
        )


class Packed(eqx.Module):
    """Any pytree, as a pytree of arrays alone."""

    arrays: list[Any]
    skeleton: Skeleton = eqx.field(static=True)

    def unpack(self) -> PyTree:
        return self.skeleton.fill(self.arrays)


def pack(tree: PyTree) -> Packed:
    leaves, structure = jax.tree.flatten(tree)
    constants = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    return Packed([leaf for leaf in leaves if eqx.is_array(leaf)], Skeleton(structure, constants))


class Kept(eqx.Module):
    """What a backward pass needs of the forward one."""

    state_and_saved: Packed
    outputs: Skeleton = eqx.field(static=True)


@dataclasses.dataclass(frozen=True)
class Program:
    """Its inputs are the arrays of the segment and of the state. Its outputs are those of the
    last state and of what was observed."""

    skeleton: Skeleton
    settings: JaxSettings
    chunk: int | None

    def run(self, inputs: Sequence[jax.Array]) -> Packed:
        with self.settings.restored():
            segment, y0 = self.skeleton.fill(inputs)
            return pack(segment.run(y0))

    def forward(self, inputs: Sequence[jax.Array]) -> tuple[Packed, Kept]:
        with self.settings.restored():
            segment, y0 = self.skeleton.fill(inputs)
            y_out, observed, saved = segment.forward(y0)
        outputs = pack((y_out, observed))
        return outputs, Kept(pack((y_out, saved)), outputs.skeleton)

    def backward(
        self, trained: Sequence[bool], inputs: Sequence[jax.Array], kept: Kept, bars: Sparse
    ) -> Sparse:
        """The cotangent of each `trained` input."""
        flags, state_flags = self.skeleton.spread(trained, False)
        wanted = Wanted(flags, any(jax.tree.leaves(state_flags)))

        def backward(held: tuple[Sequence[jax.Array], Kept], bars: Sparse) -> Sparse:
            segment, _ = self.skeleton.fill(held[0])
            y_out, saved = held[1].state_and_saved.unpack()
            y_out_bar, observed_bar = kept.outputs.spread(bars, None)
            _, y0_bar, segment_bar = segment.backward(y_out, y_out_bar, observed_bar, saved, wanted)
            y0_bar = y0_bar if wanted.state else None
            found = cotangent_leaves((flags, state_flags), (segment_bar, y0_bar))
            own = [b for b, c in zip(found, self.skeleton.constants, strict=True) if c is None]
            return [bar if flag else None for bar, flag in zip(own, trained, strict=True)]

        size = sum(bar.size for bar in bars if bar is not None)
        with self.settings.restored():
            if self.chunk is None or size <= self.chunk:
                return backward((inputs, kept), bars)
            return batched_as(self.in_chunks, backward, (inputs, kept), bars)

    def in_chunks(self, fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`fn`, except that a `vmap` that leaves its first argument alone is a loop over chunks."""
        if (chunk := self.chunk) is None:
            return fn
        chunked = jax.custom_batching.custom_vmap(fn)

        @chunked.def_vmap
        def rule(size: int, batched: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
            mapped, fixed = eqx.partition(args, tuple(batched))

            def one(piece: PyTree) -> PyTree:
                return fn(*eqx.combine(piece, fixed))

            if size <= chunk or any(jax.tree.leaves(batched[0])):
                result = jax.vmap(one)(mapped)
            else:
                # Equal chunks, the last padded with copies: a remainder would be traced, and
                # given buffers, apart from the loop.
                count = -(-size // chunk)
                rows = jnp.arange(count * -(-size // count)).clip(max=size - 1).reshape(count, -1)
                result = jax.lax.map(
                    lambda row: jax.vmap(one)(jax.tree.map(lambda x: x[row], mapped)), rows
                )
                result = jax.tree.map(lambda x: x.reshape(rows.size, *x.shape[2:])[:size], result)
            return result, jax.tree.map(lambda _: True, result)

        return chunked
