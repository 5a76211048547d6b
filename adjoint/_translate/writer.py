"""Writes a block's nodes in turn, and keeps track of whose memory is whose."""

from collections.abc import Callable, Sequence

from . import scalars
from .arrays import Array, Arrays
from .code import Scalar
from .graph import Block, Node, Untranslatable, Value

Rule = Callable[..., Array | Sequence[Array]]
"""`(writer, node, *inputs) -> outputs`."""
RULES: dict[str, Rule] = {}


class TooLong(Untranslatable):
    pass


def rule(fn: Rule) -> Rule:
    """For the operation that the function is named after."""
    RULES[fn.__name__.strip("_")] = fn
    return fn


class Writer(Arrays):
    def __init__(self, small: int, longest: int) -> None:
        super().__init__(small)
        self._longest = longest
        self._known: dict[Value, Array] = {}

    def __getitem__(self, value: Value) -> Array:
        return self._known[value.root].reshaped(value.shape)

    def run(self, block: Block, arguments: Sequence[Array] = ()) -> list[Array]:
        self._known.update(zip(block.arguments, arguments, strict=True))
        for node in block.nodes:
            if node.name not in RULES and node.name not in scalars.NAMES:
                raise Untranslatable(f"has the operation {node.name}")
            self.may_fuse = node.is_fused
            found = RULES.get(node.name, _elementwise)(
                self, node, *map(self.__getitem__, node.inputs)
            )
            outputs = [found] if isinstance(found, Array) else found
            freed = {self._known[x].buffer for x in node.frees if x not in node.outputs}
            self._known.update(zip(node.outputs, outputs, strict=True))
            self.busy -= freed | {x.buffer for x in outputs}
            pairs = zip(node.outputs, outputs, strict=True)
            self.busy |= {x.buffer for value, x in pairs if x.buffer and value not in node.frees}
            if self.code.length > self._longest:
                raise TooLong(f"is too long to compile quickly: over {self._longest} operations")
        return [self[x] for x in block.results]

    def call(self, block: Block, arguments: Sequence[Scalar]) -> list[Scalar]:
        """A block from scalars to scalars, such as that of a reduction."""
        return [self.at(x) for x in self.run(block, [Array((), x.dtype, [x]) for x in arguments])]

    def writable(self, node: Node, value: Value, in_memory: bool) -> Array:
        """An input of the node to write into: its own memory, if nothing else will read that."""
        array, root = self[value], value.root
        is_alone = root not in node.captured and sum(x.root is root for x in node.inputs) == 1
        if array.buffer and array.buffer.is_writable and root in node.frees and is_alone:
            return array
        return self.copy(array, self.blank(array, in_memory))


def _elementwise(writer: Writer, node: Node, *inputs: Array) -> Array:
    (output,) = node.outputs
    if node.name == "bitcast_convert" and inputs[0].shape != output.shape:
        raise Untranslatable(f"reads the bits of {inputs[0].dtype} as {output.dtype}")
    return entrywise(
        writer, output, inputs, lambda *x: scalars.apply(writer.code, node.name, output.dtype, *x)
    )


def entrywise(
    writer: Writer, like: Value, inputs: Sequence[Array], fn: Callable[..., Scalar]
) -> Array:
    """An input may be a scalar."""
    if all(x.entries is not None and len(x.entries) == 1 for x in inputs):
        return Array(like.shape, like.dtype, [fn(*(x.entries[0] for x in inputs if x.entries))])
    return writer.made(like, lambda i: fn(*(writer.at(x, i if x.shape else ()) for x in inputs)))
