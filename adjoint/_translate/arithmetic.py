"""The operations that compare or combine entries."""

from collections.abc import Callable

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from . import scalars
from .arrays import Array, Place
from .code import INDEX, Index, Scalar, as_scalar, constant
from .graph import Node, Untranslatable, dense_array
from .writer import Writer, entrywise, rule

_LARGEST_MATRIX = 16


@rule
def _compare(writer: Writer, node: Node, a: Array, b: Array) -> Array:
    given = node.attributes
    direction = stablehlo.ComparisonDirectionAttr(given["comparison_direction"]).value
    kind = "compare_type" in given and stablehlo.ComparisonTypeAttr(given["compare_type"]).value

    def entry(a: Scalar, b: Scalar) -> Scalar:
        return scalars.compare(writer.code, direction, a, b, kind == "TOTALORDER")

    return entrywise(writer, node.outputs[0], [a, b], entry)


@rule
def _reduce_precision(writer: Writer, node: Node, x: Array) -> Array:
    """`jax.checkpoint` writes one that keeps every bit."""
    kept = (ir.IntegerAttr(node.attributes[f"{x}_bits"]).value for x in ("exponent", "mantissa"))
    if next(kept) < np.finfo(x.dtype).nexp or next(kept) < np.finfo(x.dtype).nmant:
        raise Untranslatable("has the operation reduce_precision")
    return writer.writable(node, node.inputs[0], in_memory=False)


def _merged(rank: int, axes: list[int], inner: Place, outer: Place) -> list[Index]:
    """A place that has `inner` on these axes, and `outer` on the others."""
    rest = iter(outer)
    return [inner[axes.index(a)] if a in axes else next(rest) for a in range(rank)]


@rule
def _reduce(writer: Writer, node: Node, *inputs: Array) -> list[Array]:
    count, axes, shape = len(node.outputs), sorted(node.numbers("dimensions")), inputs[0].shape

    def step(totals: list[Scalar], i: Place, inner: Place) -> list[Scalar]:
        place = _merged(len(shape), axes, inner, i)
        return writer.call(
            node.blocks[0], [*totals, *(writer.at(x, place) for x in inputs[:count])]
        )

    starts = [writer.at(x) for x in inputs[count:]]
    return writer.folded(node.outputs, starts, [shape[a] for a in axes], step)


@rule
def _reduce_window(writer: Writer, node: Node, *inputs: Array) -> list[Array]:
    count, shape, code = len(node.outputs), inputs[0].shape, writer.code
    names, ones = ("window_strides", "window_dilations", "base_dilations"), [1] * len(shape)
    strides, dilations, spread = (node.numbers(name, ones) for name in names)
    if spread != ones:
        raise Untranslatable("has the operation reduce_window on a dilated array")
    pads = dense_array(node.attributes["padding"], INDEX) if "padding" in node.attributes else [0]
    lows = np.resize(pads, (len(shape), 2))[:, 0].tolist()
    starts = [writer.at(x) for x in inputs[count:]]

    def step(totals: list[Scalar], i: Place, inner: Place) -> list[Scalar]:
        inside, place = constant(True, np.dtype(bool)), list[Index]()
        for a, length in enumerate(shape):
            j = i[a] * strides[a] + inner[a] * dilations[a] + -lows[a]
            if isinstance(j, int):
                place.append(min(max(j, 0), length - 1))
            else:
                place.append(code.let(INDEX, "clamped({}, {})", j, length - 1))
            is_inside = scalars.compare(code, "EQ", as_scalar(j), as_scalar(place[-1]))
            inside = scalars.apply(code, "and", inside.dtype, inside, is_inside)
        entries = [
            scalars.apply(code, "select", x.dtype, inside, writer.at(x, place), start)
            for x, start in zip(inputs, starts, strict=False)
        ]
        return writer.call(node.blocks[0], [*totals, *entries])

    return writer.folded(node.outputs, starts, node.numbers("window_dimensions"), step)


@rule
def _sort(writer: Writer, node: Node, *inputs: Array) -> list[Array]:
    """By insertion, which is stable."""
    shape, code = inputs[0].shape, writer.code
    axis = ir.IntegerAttr(node.attributes["dimension"]).value % len(shape)
    arrays = [writer.writable(node, x, in_memory=True) for x in node.inputs]

    def sort_line(i: Place) -> None:
        with code.counting(shape[axis], 1) as done, code.counting(done) as back:
            late = code.let(INDEX, "{} - {}", done, back)
            places = [_merged(len(shape), [axis], [j], i) for j in (late, late + -1)]
            pairs = [[writer.at(x, place) for place in places] for x in arrays]
            (goes_before,) = writer.call(node.blocks[0], [x for pair in pairs for x in pair])
            code.line("if (!{}) break;", goes_before)
            for x, pair in zip(arrays, pairs, strict=True):
                for place, entry in zip(places, pair[::-1], strict=True):
                    writer.put(x, place, entry)

    writer.each(shape[:axis] + shape[axis + 1 :], sort_line, rolled=True)
    return arrays


def _operations(writer: Writer, dtype: np.dtype) -> Callable[..., Scalar]:
    return lambda name, *operands: scalars.apply(writer.code, name, dtype, *operands)


@rule
def _dot_general(writer: Writer, node: Node, a: Array, b: Array) -> list[Array]:
    n = stablehlo.DotDimensionNumbers(node.attributes["dot_dimension_numbers"])
    left = n.lhs_batching_dimensions + n.lhs_contracting_dimensions
    right = n.rhs_batching_dimensions + n.rhs_contracting_dimensions
    batch, dtype = len(n.lhs_batching_dimensions), node.outputs[0].dtype
    split, do = batch + len(a.shape) - len(left), _operations(writer, dtype)

    def step(totals: list[Scalar], i: Place, inner: Place) -> list[Scalar]:
        shared = [*i[:batch], *inner]
        x = writer.at(a, _merged(len(a.shape), left, shared, i[batch:split]))
        y = writer.at(b, _merged(len(b.shape), right, shared, i[split:]))
        return [do("add", totals[0], do("multiply", do("convert", x), do("convert", y)))]

    summed = [a.shape[axis] for axis in n.lhs_contracting_dimensions]
    return writer.folded(node.outputs, [constant(0, dtype)], summed, step)


def _flag(node: Node, name: str) -> bool:
    return name in node.attributes and ir.BoolAttr(node.attributes[name]).value


def _order(matrix: Array) -> int:
    if matrix.shape[-1] > _LARGEST_MATRIX:
        raise Untranslatable(f"solves with a matrix of more than {_LARGEST_MATRIX} rows")
    return matrix.shape[-1]


@rule
def _triangular_solve(writer: Writer, node: Node, a: Array, b: Array) -> Array:
    """x A = b is solved as the transpose of A times the transpose of x."""
    size, on_left, do = _order(a), _flag(node, "left_side"), _operations(writer, a.dtype)
    transpose = stablehlo.TransposeAttr(node.attributes["transpose_a"]).value
    is_turned, result = (transpose != "NO_TRANSPOSE") == on_left, writer.blank(b)
    rows = list(range(size))[:: 1 if _flag(node, "lower") != is_turned else -1]

    def solve(i: Place) -> None:
        def entry(row: int, column: int) -> Scalar:
            x = writer.at(a, [*i[:-1], *((column, row) if is_turned else (row, column))])
            is_conjugate = transpose == "ADJOINT" and x.dtype.kind == "c"
            return writer.code.let(x.dtype, "conjugate({})", x) if is_conjugate else x

        found: dict[int, Scalar] = {}
        for row in rows:
            place = [*i[:-1], *((row, i[-1]) if on_left else (i[-1], row))]
            x = writer.at(b, place)
            for column, known in found.items():
                x = do("subtract", x, do("multiply", entry(row, column), known))
            found[row] = x if _flag(node, "unit_diagonal") else do("divide", x, entry(row, row))
            writer.put(result, place, found[row])

    lines = [*b.shape[:-2], b.shape[-1 if on_left else -2]]
    writer.each(lines, solve, rolled=result.buffer is not None)
    return result


@rule
def _cholesky(writer: Writer, node: Node, a: Array) -> Array:
    """A matrix that is not positive definite gives NaN throughout."""
    if a.dtype.kind == "c":
        raise Untranslatable(f"has the operation cholesky on {a.dtype}")
    size, do, way = _order(a), _operations(writer, a.dtype), 1 if _flag(node, "lower") else -1
    zero, nan, result = constant(0, a.dtype), constant(np.nan, a.dtype), writer.blank(a)

    def factor(i: Place) -> None:
        found: dict[tuple[int, ...], Scalar] = {}
        for row in range(size):
            for column in range(row + 1):
                x = writer.at(a, [*i, *(row, column)[::way]])
                for k in range(column):
                    x = do("subtract", x, do("multiply", found[row, k], found[column, k]))
                is_pivot = row == column
                found[row, column] = (
                    do("sqrt", x) if is_pivot else do("divide", x, found[column, column])
                )
        # Any pivot that fails spoils the last.
        holds = scalars.compare(writer.code, "GT", found[size - 1, size - 1], zero)
        for place in np.ndindex(size, size):
            writer.put(
                result, [*i, *place[::way]], do("select", holds, found.get(place, zero), nan)
            )

    if size:
        writer.each(a.shape[:-2], factor, rolled=result.buffer is not None)
    return result
