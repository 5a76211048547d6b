"""Loops and branches. Small arrays are variables, and large ones stay where they are."""

from collections.abc import Sequence

from .arrays import Array, Buffer
from .code import Scalar
from .graph import Block, Node, Value
from .writer import Writer, rule

_MOST_UNROLLED = 48
"""A counted loop is written out if it has no more work than so many small arrays. The indices
that it computes are then constants, so the arrays that it writes can be in registers."""
_MOVING = "broadcast_in_dim", "concatenate", "constant", "dynamic_update_slice", "pad", "slice"


def _in_memory(writer: Writer, value: Value) -> bool:
    return value.size > writer.small or value.is_updated


def _variables(writer: Writer, like: Value, start: Array | None = None) -> Array:
    starts: Sequence[Scalar | None] = writer.scalars(start) if start else [None] * like.size
    variables = [writer.code.variable(like.dtype, x) for x in starts]
    return Array(like.shape, like.dtype, variables) if like.size else writer.blank(like)


def _hand_over(writer: Writer, block: Block, targets: list[Array | None]) -> None:
    """Moves a block's results to the `targets`. Where one is `None`, the result's own buffer
    becomes the target."""
    moves: list[tuple[Scalar, Scalar]] = []
    held: dict[int, Buffer] = {}
    for k, (value, target) in enumerate(zip(block.results, targets, strict=True)):
        array = writer[value]
        if target is not None and target.entries is not None:
            moves += zip(target.entries, writer.scalars(array), strict=False)
            continue
        is_free = value.root in block.owned and array.buffer not in held.values()
        if not (array.buffer and array.buffer.is_writable and is_free):
            array = writer.copy(array, writer.blank(array, in_memory=True))
        assert array.buffer is not None
        held[k], targets[k] = array.buffer, target or array
    writer.trade(list(held.values()), [x.buffer for x in targets if x and x.buffer])
    writer.code.assign(moves)


@rule
def _case(writer: Writer, node: Node, index: Array) -> list[Array]:
    """An index out of range chooses the last branch."""
    which, busy, last = writer.at(index), set(writer.busy), len(node.blocks) - 1
    branches = dict(enumerate(node.blocks))
    if which.value is not None:
        branches = {last: node.blocks[int(which.value) if 0 <= which.value < last else last]}
    targets = [None if _in_memory(writer, x) else _variables(writer, x) for x in node.outputs]
    for k, branch in branches.items():
        header = "else " * (k > 0 and len(branches) > 1) + "if ({} == {})" * (k < last)
        with writer.code.scope(header, *[which, k] * (k < last)):
            writer.run(branch)
            _hand_over(writer, branch, targets)
        writer.busy = set(busy)
    return [x for x in targets if x]


@rule
def _while(writer: Writer, node: Node, *starts: Array) -> list[Array]:
    (test, body), code = node.blocks, writer.code
    carried = list(starts)
    if _is_worth_unrolling(writer, node):
        # Variables of an outer loop are copied too, since the arguments are the body's to free.
        carried = [Array(x.shape, x.dtype, writer.scalars(x) or x.entries) for x in carried]
        while (goes_on := writer.at(writer.run(test, carried)[0])).value:
            busy = set(writer.busy)
            results = writer.run(body, carried)
            carried = [writer.copy(x, writer.blank(x)) for x in results]
            writer.busy = busy
        if goes_on.value is not None:
            return carried
    for k, (value, output) in enumerate(zip(node.inputs, node.outputs, strict=True)):
        if not _in_memory(writer, output):
            carried[k] = _variables(writer, output, carried[k])
        elif carried[k] is starts[k]:
            carried[k] = writer.writable(node, value, in_memory=True)
        else:
            carried[k] = writer.copy(carried[k], writer.blank(output, in_memory=True))
    busy = set(writer.busy)
    writer.loops += 1
    with code.scope("ROLLED for (;;)"):
        code.line("if (!{}) break;", writer.at(writer.run(test, carried)[0]))
        writer.run(body, carried)
        _hand_over(writer, body, list(carried))
    writer.loops -= 1
    writer.busy = busy
    return carried


def _is_worth_unrolling(writer: Writer, node: Node) -> bool:
    """Whether it counts from one constant to another by ones, and is short."""
    test, body = node.blocks
    if len(test.nodes) != 1 or test.nodes[0].name != "compare":
        return False
    if any(not 0 < x.size <= writer.small for x in node.inputs):
        return False
    outer = dict(zip(test.arguments, node.inputs, strict=True))
    ends = [writer.at(writer[outer.get(x.root, x)].reshaped(())) for x in test.nodes[0].inputs]
    if any(x.value is None or x.dtype.kind != "i" for x in ends):
        return False
    rounds = abs(int(ends[0].value) - int(ends[1].value))
    return rounds <= 16 and rounds * _work(body) <= _MOST_UNROLLED * writer.small


def _work(block: Block) -> int:
    return sum(
        4 * sum(map(_work, node.blocks)) + sum(min(x.size, 64) for x in node.outputs)
        for node in block.nodes
        if node.name not in _MOVING
    )
