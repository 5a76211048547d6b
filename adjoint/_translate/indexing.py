"""The operations that make, move and pick entries."""

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from . import scalars
from .arrays import Array, Place
from .code import INDEX, Index, Scalar, as_scalar, constant
from .graph import Node
from .writer import Writer, rule


@rule
def _constant(writer: Writer, node: Node) -> Array:
    (like,) = node.outputs
    entries = [constant(x, like.dtype) for x in node.attributes["value"]]
    return Array(like.shape, like.dtype, entries)


@rule
def _iota(writer: Writer, node: Node) -> Array:
    (like,), axis = node.outputs, ir.IntegerAttr(node.attributes["iota_dimension"]).value
    return writer.made(
        like, lambda i: scalars.apply(writer.code, "convert", like.dtype, as_scalar(i[axis]))
    )


@rule
def _spill(writer: Writer, node: Node, x: Array) -> list[Array]:
    if x.entries is not None and len(x.entries) > 1:
        writer.code.array(x.dtype, x.entries)
    return []


@rule
def _broadcast_in_dim(writer: Writer, node: Node, x: Array) -> Array:
    (like,), axes = node.outputs, node.numbers("broadcast_dimensions")
    if x.size == 1 or (x.entries is not None and len(x.entries) == 1):
        return Array(like.shape, like.dtype, [writer.at(x, [0] * len(x.shape))])
    pairs = list(zip(axes, x.shape, strict=True))
    return writer.made(like, lambda i: writer.at(x, [i[a] if n > 1 else 0 for a, n in pairs]))


@rule
def _transpose(writer: Writer, node: Node, x: Array) -> Array:
    inverse = np.argsort(node.numbers("permutation"))
    return writer.made(node.outputs[0], lambda i: writer.at(x, [i[a] for a in inverse]))


@rule
def _reverse(writer: Writer, node: Node, x: Array) -> Array:
    axes = node.numbers("dimensions")

    def entry(i: Place) -> Scalar:
        return writer.at(x, [x.shape[a] - 1 - j if a in axes else j for a, j in enumerate(i)])

    return writer.made(x, entry)


@rule
def _slice(writer: Writer, node: Node, x: Array) -> Array:
    starts, strides = node.numbers("start_indices"), node.numbers("strides")

    def entry(i: Place) -> Scalar:
        return writer.at(x, [j * n + a for j, n, a in zip(i, strides, starts, strict=True)])

    return writer.made(node.outputs[0], entry)


def _paste(writer: Writer, target: Array, corner: Place, part: Array) -> None:
    def put(i: Place) -> None:
        writer.put(target, [a + j for a, j in zip(corner, i, strict=True)], writer.at(part, i))

    writer.each(part.shape, put)


@rule
def _concatenate(writer: Writer, node: Node, *parts: Array) -> Array:
    axis, whole = ir.IntegerAttr(node.attributes["dimension"]).value, writer.blank(node.outputs[0])
    corner = [0] * len(whole.shape)
    for part in parts:
        _paste(writer, whole, corner, part)
        corner[axis] += part.shape[axis]
    return whole


@rule
def _pad(writer: Writer, node: Node, x: Array, padding: Array) -> Array:
    """A negative padding cuts entries off."""
    filler, lows = writer.at(padding), node.numbers("edge_padding_low")
    whole = writer.made(node.outputs[0], lambda _: filler)
    strides = [gap + 1 for gap in node.numbers("interior_padding")]
    kept = [
        range(max(0, -(low // stride)), min(length, -((low - room) // stride)))
        for low, stride, length, room in zip(lows, strides, x.shape, whole.shape, strict=True)
    ]

    def put(i: Place) -> None:
        source = [j + own.start for j, own in zip(i, kept, strict=True)]
        target = [j * n + low for j, n, low in zip(source, strides, lows, strict=True)]
        writer.put(whole, target, writer.at(x, source))

    writer.each([len(own) for own in kept], put)
    return whole


def _clamped(writer: Writer, start: Scalar, most: int) -> Index:
    if start.value is not None or most == 0:
        return min(max(int(start.value or 0), 0), most)
    return writer.code.let(INDEX, "clamped({}, {})", start, most)


def _corner(writer: Writer, x: Array, shape: tuple[int, ...], starts: tuple[Array, ...]) -> Place:
    rows = zip(starts, x.shape, shape, strict=True)
    return [_clamped(writer, writer.at(start), whole - part) for start, whole, part in rows]


@rule
def _dynamic_slice(writer: Writer, node: Node, x: Array, *starts: Array) -> Array:
    corner = _corner(writer, x, node.outputs[0].shape, starts)
    return writer.made(
        node.outputs[0], lambda i: writer.at(x, [a + j for a, j in zip(corner, i, strict=True)])
    )


@rule
def _dynamic_update_slice(
    writer: Writer, node: Node, x: Array, part: Array, *starts: Array
) -> Array:
    corner = _corner(writer, x, part.shape, starts)
    whole = writer.writable(node, node.inputs[0], any(isinstance(a, Scalar) for a in corner))
    _paste(writer, whole, corner, part)
    return whole


class _Windows:
    """Where a gather reads, or a scatter writes. The specification of StableHLO has the terms."""

    def __init__(self, indices: Array, rank: int, vector_axis: int, *axes: list[int]) -> None:
        self.indices, self.rank, self.vector_axis = indices, rank, vector_axis
        self.window, self.collapsed, self.indexed, self.batching, self.paired = axes

    def spanned(self) -> list[int]:
        """The operand's axes that the window has."""
        return [a for a in range(self.rank) if a not in self.collapsed + self.batching]

    def locate(self, writer: Writer, i: Place) -> tuple[dict[int, Scalar], list[Index]]:
        """For an entry of the result or the updates: the starts by axis, and the place beyond."""
        batch, vector = [j for a, j in enumerate(i) if a not in self.window], self.vector_axis
        within: list[Index] = [0] * self.rank
        for axis, own in zip(self.spanned(), self.window, strict=True):
            within[axis] = i[own]
        for axis, own in zip(self.batching, self.paired, strict=True):
            within[axis] = batch[own - (own > vector)]
        has_vector = vector < len(self.indices.shape)
        starts = {
            axis: writer.at(self.indices, [*batch[:vector], *[k] * has_vector, *batch[vector:]])
            for k, axis in enumerate(self.indexed)
        }
        return starts, within


@rule
def _gather(writer: Writer, node: Node, x: Array, indices: Array) -> Array:
    n = stablehlo.GatherDimensionNumbers(node.attributes["dimension_numbers"])
    axes = n.offset_dims, n.collapsed_slice_dims, n.start_index_map
    batching = n.operand_batching_dims, n.start_indices_batching_dims
    windows = _Windows(indices, len(x.shape), n.index_vector_dim, *axes, *batching)
    sizes = node.numbers("slice_sizes")

    def entry(i: Place) -> Scalar:
        starts, place = windows.locate(writer, i)
        for axis, start in starts.items():
            place[axis] += _clamped(writer, start, x.shape[axis] - sizes[axis])
        return writer.at(x, place)

    return writer.made(node.outputs[0], entry)


@rule
def _scatter(writer: Writer, node: Node, *inputs: Array) -> list[Array]:
    """As in XLA, a window that is partly out of bounds is left out whole."""
    count, code = len(node.outputs), writer.code
    indices, updates, shape = inputs[count], inputs[count + 1 :], inputs[0].shape
    n = stablehlo.ScatterDimensionNumbers(node.attributes["scatter_dimension_numbers"])
    axes = n.update_window_dims, n.inserted_window_dims, n.scattered_dims_to_operand_dims
    batching = n.input_batching_dims, n.scatter_indices_batching_dims
    windows = _Windows(indices, len(shape), n.index_vector_dim, *axes, *batching)
    lengths = [updates[0].shape[a] for a in windows.window]
    sizes = dict(zip(windows.spanned(), lengths, strict=True))
    is_fixed = indices.entries is not None and all(x.value is not None for x in indices.entries)
    in_memory = not is_fixed or updates[0].size > min(16, writer.small)
    wholes = [writer.writable(node, x, in_memory) for x in node.inputs[:count]]

    def update(i: Place, place: Place) -> None:
        given = [*(writer.at(x, place) for x in wholes), *(writer.at(x, i) for x in updates)]
        for whole, x in zip(wholes, writer.call(node.blocks[0], given), strict=True):
            writer.put(whole, place, x)

    def visit(i: Place) -> None:
        (starts, place), unknown = windows.locate(writer, i), []
        for axis, start in starts.items():
            most = shape[axis] - sizes.get(axis, 1)
            if most < 0 or (start.value is not None and not 0 <= start.value <= most):
                return
            place[axis] += _clamped(writer, start, most)
            unknown += [start, most] * (start.value is None)
        if not unknown:
            return update(i, place)
        tests = " && ".join(["u64({}) <= {}"] * (len(unknown) // 2))
        with code.scope(f"if ({tests})", *unknown):
            update(i, place)

    writer.each(updates[0].shape, visit, rolled=in_memory and updates[0].size > 4)
    return wholes
