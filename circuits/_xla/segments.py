"""The steps of a run of gates on XLA, as segments of the engine.

A stage is one gather, which brings the stage's bits together, and one matrix product. The state
then stays in that order of bits until the next stage, which halves the gathers. The orders are
data, so a loop over stages holds no branch for them, and does not grow with depth.

Neither a gather nor a product can work in place, so a state takes two buffers, and a state with its
costate four. XLA would take more wherever it merged neighbouring steps into one kernel, since all
of that kernel's operands and results are held at once. Barriers keep those steps apart.
"""

import dataclasses
import functools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from adjoint._engine.combinators import Scan
from adjoint._engine.segment import Segment, Wanted
from adjoint._trees import PyTree

from .._base.indexing import index_dtype, spread_bits
from .._plan.blocks import Undo
from .layouts import Layout, Shape
from .matrices import Filling, Templates, build
from .stages import Order


class Reorder(Segment):
    there: jax.Array
    back: jax.Array
    """Where each bit of the index comes from, in either direction."""
    layout: Layout = eqx.field(static=True)

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        return self.layout.permute(y, spread_bits(self.there)), None, None

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        sources = spread_bits(self.back)
        return self.layout.permute(y_out, sources), self.layout.permute(y_out_bar, sources), None


class Wake(Segment):
    """Adds wires in |0> as the highest bits. Backward, the rest of the costate plays no part."""

    count: int = eqx.field(static=True)
    axis: int = eqx.field(static=True)

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        added = np.zeros((2, 2), int)
        added[self.axis, 1] = y.shape[self.axis] * (2**self.count - 1)
        # Without the barrier, |0...0> would be stored in the program as a constant.
        return jnp.pad(optimization_barrier(y), added), None, None

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        size = y_out.shape[self.axis] >> self.count
        y, y_bar = (jax.lax.slice_in_dim(x, 0, size, axis=self.axis) for x in (y_out, y_out_bar))
        return y, y_bar, None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _inverse(layout: Layout, unitaries: jax.Array) -> jax.Array:
    """The conjugate transposes, with the derivative of the true inverses.

    The two differ along directions that leave the unitary matrices, which second derivatives in
    a matrix's entries do take.
    """
    return layout.transpose(unitaries.conj())


@_inverse.defjvp
def _inverse_jvp(
    layout: Layout, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(layout, primals[0])
    return inverse, -layout.product(layout.product(inverse, tangents[0]), inverse)


class _Stage(Segment):
    """Brings the state into its own order of bits, and multiplies it there."""

    matrices: jax.Array
    there: tuple[jax.Array, jax.Array]
    back: tuple[jax.Array, jax.Array]
    """Each index's source, as `spread_bits` gives it."""
    control: jax.Array | None
    trained: jax.Array | None
    """Given if it pays to skip the cotangent of a stage that holds only constant gates."""
    shape: Shape = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    undo: Undo = eqx.field(static=True)

    def _before(self, y_out: jax.Array) -> jax.Array:
        if self.undo is Undo.RESTORED:
            return y_out
        if self.undo is Undo.INVERSE:
            return self._apply(self.layout.inverse(self.matrices), y_out)
        return self._apply(_inverse(self.layout, self.matrices), y_out)

    def _where_active(self, state: jax.Array, elsewhere: jax.Array | int) -> jax.Array:
        if self.control is None:
            return state
        index = jax.lax.broadcasted_iota(self.control.dtype, state.shape, self.layout.amplitudes)
        return jnp.where(index & self.control[0] == self.control[1], state, elsewhere)

    def _apply(self, matrices: jax.Array, state: jax.Array) -> jax.Array:
        return self._where_active(self.layout.apply(matrices, state, self.shape), state)

    def _finished(self, *arrays: PyTree) -> PyTree:
        """A mask would be merged with the steps around it. A library's product never is."""
        return arrays if self.control is None else optimization_barrier(arrays)

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        (y,) = self._finished(self.layout.permute(y, self.there))
        return self._apply(self.matrices, y), None, None

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        layout = self.layout
        y, y_out_bar = self._finished(self._before(y_out), y_out_bar)

        def matrices_bar() -> jax.Array:
            return layout.outer(self._where_active(y_out_bar, 0), y, self.shape)

        self_bar = jax.tree.map(lambda _: None, self)
        if wanted.any_parameter:
            if self.trained is None:
                bar = matrices_bar()
            else:
                bar = jax.lax.cond(
                    self.trained, matrices_bar, lambda: jnp.zeros_like(self.matrices)
                )
            y, y_out_bar, bar = self._finished(y, y_out_bar, bar)
            self_bar = dataclasses.replace(self_bar, matrices=bar)
        y, y_bar = self._finished(y, self._apply(layout.transpose(self.matrices), y_out_bar))
        return layout.permute(y, self.back), layout.permute(y_bar, self.back), self_bar


class Stages(Segment):
    """As many stages as can have their matrices built at once. Arrays have a row for each."""

    entries: jax.Array
    filling: Filling
    there: jax.Array
    back: jax.Array
    """Where each bit of the index comes from, in either direction."""
    control: jax.Array | None
    trained: jax.Array | None
    templates: Templates
    """The one field that has no rows. It serves all stages."""
    shape: Shape = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    undo: Undo = eqx.field(static=True)
    rebuilds: bool = eqx.field(static=True, default=False)
    """Whether the backward pass must build the matrices anew, and be done with them before it goes
    on. Otherwise XLA may keep those of the forward pass, which saves launches and costs memory."""

    def _loop(self, matrices: jax.Array) -> Scan:
        there, back = map(jax.vmap(spread_bits), (self.there, self.back))
        settings = self.shape, self.layout, self.undo
        return Scan.over(_Stage(matrices, there, back, self.control, self.trained, *settings))

    def forward(self, y: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        matrices, _ = build(self.layout, self.templates, self.filling, self.entries)
        # XLA takes a lone stage out of its loop, where it could merge with its neighbours.
        y, _ = self._loop(matrices).run(optimization_barrier(y))
        return optimization_barrier(y), None, None

    def backward(
        self, y_out: PyTree, y_out_bar: PyTree, observed_bar: PyTree, saved: PyTree, wanted: Wanted
    ) -> tuple[PyTree, PyTree, PyTree]:
        entries, after = self.entries, optimization_barrier((y_out, y_out_bar))
        if self.rebuilds:
            entries, after = optimization_barrier((entries, after))
        matrices, pull_back = build(self.layout, self.templates, self.filling, entries)
        *before, loop_bar = go_back(self._loop(matrices), wanted.any_parameter, *after)
        before = optimization_barrier(before)
        bar = pull_back(loop_bar.stacked.matrices) if wanted.any_parameter else None
        if self.rebuilds:
            bar, before = optimization_barrier((bar, before))
        y, y_bar = before
        return y, y_bar, dataclasses.replace(jax.tree.map(lambda _: None, self), entries=bar)


def go_back(
    segment: Segment, trained: bool, y: jax.Array, y_bar: jax.Array
) -> tuple[PyTree, PyTree, PyTree]:
    flags = jax.tree.map(lambda leaf: trained and eqx.is_inexact_array(leaf), segment)
    return segment.backward(y, y_bar, None, None, Wanted(flags, True))


def source_places(old: Order, new: Order) -> np.ndarray:
    """Each bit's place in the old order, counted from the lowest."""
    return np.array([len(old) - 1 - old.index(bit) for bit in new], index_dtype(len(old)))
