"""A StableHLO module as nested blocks of nodes, with its calls inlined."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

_DTYPES = {
    "i1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (32, 64)},
    **{f"complex<f{bits}>": np.dtype(f"complex{2 * bits}") for bits in (32, 64)},
}
_INDEXED = "dynamic_slice", "gather"


class Untranslatable(Exception):
    """Its message completes "The program ..."."""


class Value:
    """An array. Reshaping one gives another with the same `root`, which stands for the entries."""

    def __init__(
        self, shape: Sequence[int], dtype: np.dtype, depth: int, root: "Value | None" = None
    ) -> None:
        self.shape, self.dtype, self.depth = tuple(shape), dtype, depth
        self.size, self.root = math.prod(shape), root or self
        self.is_true = False
        """Whether every entry is known to be."""
        self.is_updated = False
        """Whether it comes from writing into part of another array."""


@dataclasses.dataclass(eq=False)
class Block:
    is_loop: bool = False
    arguments: list[Value] = dataclasses.field(default_factory=list)
    nodes: list["Node"] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    owned: set[Value] = dataclasses.field(default_factory=set)
    """The roots that nothing needs once it has ended, but for its results."""


@dataclasses.dataclass(eq=False)
class Node:
    name: str
    attributes: Any
    inputs: list[Value]
    outputs: list[Value]
    blocks: list[Block] = dataclasses.field(default_factory=list)
    captured: set[Value] = dataclasses.field(default_factory=set)
    """The roots that it reads besides its inputs: through its blocks, or through a fused input."""
    is_fused: bool = False
    """Whether its entries can wait to be computed where they are read."""
    frees: set[Value] = dataclasses.field(default_factory=set)
    """The roots that no later node reads."""

    def numbers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        try:
            return list(self.attributes[name])
        except KeyError:
            return list(default)


def dense_array(attribute: ir.Attribute, dtype: np.dtype) -> np.ndarray:
    """The entries of a constant, flattened. There is only one if they are all alike."""
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise Untranslatable("has a constant that is stored apart from it")
    if not len(attribute):
        return np.zeros(1, dtype)
    if dtype.kind == "b":
        given = ir.DenseIntElementsAttr(attribute)
        return np.array([given[i] for i in range(1 if attribute.is_splat else len(given))], bool)
    entries = np.asarray(attribute).astype(dtype)
    return entries.flat[:1] if attribute.is_splat else entries.ravel()


def _entries_of(constant: ir.Operation, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "c":
        return dense_array(constant.attributes["value"], dtype)
    # MLIR's bindings give these only as text, which is in hexadecimal where digits would round.
    printed, real = str(constant.get_asm(use_local_scope=True)), np.finfo(dtype).dtype
    text = printed.partition("dense<")[2].partition(">")[0]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text.strip('"')[2:]), dtype)
    words = text.translate(str.maketrans("[](),", 5 * " ")).split() or ["0", "0"]
    parts = [
        np.array(int(word, 16), f"u{real.itemsize}").view(real) if "x" in word else real.type(word)
        for word in words
    ]
    return np.array(parts, real).view(dtype)


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def read_module(module: ir.Module) -> Block:
    """Its main function. Special functions are first expanded in place, as XLA expands them."""
    _register_passes()
    with module.context:
        expand = passmanager.PassManager.parse(
            "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        )
        expand.run(module.operation)
    return _Reader(module).main


class _Reader:
    def __init__(self, module: ir.Module) -> None:
        self.functions = {
            ir.StringAttr(op.attributes["sym_name"]).value: op.regions[0].blocks[0]
            for op in module.body.operations
            if op.operation.name == "func.func"
        }
        self.types: dict[ir.Type, tuple[Sequence[int], np.dtype]] = {}
        self.main, source = Block(), self.functions["main"]
        self.open = [self.main]
        self.main.arguments = [self._value(x, 0) for x in source.arguments]
        self.main.results = self._read(source, self.main.arguments, {})

    def _value(self, like: ir.Value, depth: int, root: Value | None = None) -> Value:
        if (kind := like.type) not in self.types:
            element = str(getattr(kind, "element_type", kind))
            if element not in _DTYPES:
                raise Untranslatable(f"computes in {element}")
            self.types[kind] = ir.RankedTensorType(kind).shape, _DTYPES[element]
        return Value(*self.types[kind], depth, root)

    def _read(self, source: ir.Block, arguments: list[Value], known: dict) -> list[Value]:
        known.update(zip(source.arguments, arguments, strict=True))
        *operations, last = (view.operation for view in source.operations)
        for op in operations:
            outputs = self._outputs(op, [known[x] for x in op.operands], known)
            known.update(zip(op.results, outputs, strict=True))
        return [known[x] for x in last.operands]

    def _outputs(self, op: ir.Operation, inputs: list[Value], known: dict) -> list[Value]:
        name = op.name.removeprefix("stablehlo.")
        if name == "func.call":
            callee = ir.FlatSymbolRefAttr(op.attributes["callee"]).value
            return self._read(self.functions[callee], inputs, {})
        if name == "optimization_barrier":
            return inputs
        if name == "select" and inputs[0].is_true:
            return inputs[1:2]
        if name == "reshape":
            return [self._value(op.results[0], inputs[0].depth, inputs[0].root)]
        if name == "while":
            return self._loop(op, inputs, known)
        if name == "custom_call":
            raise Untranslatable(f"calls {op.attributes['call_target_name']}")
        if name in _INDEXED:
            # So that a table which a loop reads is put in memory once, ahead of it.
            self.open[self._depth_for(inputs[:1])].nodes.append(Node("spill", {}, inputs[:1], []))
        blocks = [self._block(region.blocks[0], {}, known) for region in op.regions]
        depth = len(self.open) - 1 if blocks else self._depth_for(inputs)
        node = Node(
            name, op.attributes, inputs, [self._value(x, depth) for x in op.results], blocks
        )
        if name == "constant":
            node.attributes = {"value": _entries_of(op, node.outputs[0].dtype)}
        self.open[depth].nodes.append(node)
        _note_facts(node)
        return node.outputs

    def _depth_for(self, inputs: list[Value]) -> int:
        """What does not change in a loop is computed before it."""
        deepest = max((x.depth for x in inputs), default=0)
        loops = (k for k in range(deepest + 1, len(self.open)) if self.open[k].is_loop)
        return next(loops, len(self.open)) - 1

    def _block(
        self, source: ir.Block, fixed: dict[int, Value], known: dict, is_loop: bool = False
    ) -> Block:
        """Its arguments and results are those whose places are not `fixed`."""
        self.open.append(block := Block(is_loop))
        given = [
            fixed.get(k) or self._value(x, len(self.open) - 1)
            for k, x in enumerate(source.arguments)
        ]
        block.arguments = [x for k, x in enumerate(given) if k not in fixed]
        block.results = self._read(source, given, known)
        return self.open.pop()

    def _loop(self, op: ir.Operation, inputs: list[Value], known: dict) -> list[Value]:
        test, body = (region.blocks[0] for region in op.regions)
        returned = body.operations[len(body.operations) - 1].operands
        fixed = {k: inputs[k] for k, x in enumerate(body.arguments) if returned[k] == x}
        moving = [k for k in range(len(inputs)) if k not in fixed]
        blocks = [self._block(source, fixed, known, True) for source in (test, body)]
        blocks[1].results = [blocks[1].results[k] for k in moving]
        outputs = {k: self._value(op.results[k], len(self.open) - 1) for k in moving}
        node = Node("while", {}, [inputs[k] for k in moving], list(outputs.values()), blocks)
        self.open[-1].nodes.append(node)
        _note_facts(node)
        return [fixed.get(k) or outputs[k] for k in range(len(inputs))]


def _note_facts(node: Node) -> None:
    if node.name in ("while", "case"):
        for block in node.blocks[node.name == "while" :]:
            for output, result in zip(node.outputs, block.results, strict=True):
                output.is_updated |= result.root.is_updated
    elif node.name == "dynamic_update_slice":
        node.outputs[0].is_updated = True
    elif node.name == "broadcast_in_dim":
        node.outputs[0].is_true = node.inputs[0].is_true
    elif node.name == "constant" and (output := node.outputs[0]).dtype == bool:
        output.is_true = bool(node.attributes["value"].all())
