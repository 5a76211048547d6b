"""Finds which arrays need memory, and the last reader of each, which may write over it."""

import collections

from . import scalars
from .graph import Block, Node, Value

_VIEWS = {"broadcast_in_dim", "reverse", "slice", "transpose"}
_ENTRYWISE = {*scalars.NAMES, "compare"}
_READ_ONCE = {*_ENTRYWISE, "concatenate", "pad", "reduce", "reverse", "slice", "transpose"}


def find_lifetimes(main: Block) -> None:
    """Also drops the nodes whose results nothing reads."""
    _prune(main)
    _fuse(main)
    _mark(main, set())


def _roots(values: list[Value]) -> set[Value]:
    return {x.root for x in values}


def _prune(block: Block) -> set[Value]:
    """Returns what the block reads from outside."""
    needed, kept = _roots(block.results), []
    for node in reversed(block.nodes):
        if node.name == "spill" or not needed.isdisjoint(node.outputs):
            node.captured = set().union(*map(_prune, node.blocks))
            needed.difference_update(node.outputs)
            needed |= node.captured | _roots(node.inputs)
            kept.append(node)
    block.nodes = kept[::-1]
    return needed.difference(block.arguments)


def _fuse(block: Block) -> None:
    """An array need not be stored if that would save no arithmetic."""
    readers = collections.defaultdict[Value, list[str]](list)
    for x in _roots(block.results):
        readers[x].append("result")
    for node in block.nodes:
        for x in _roots(node.inputs) | node.captured:
            readers[x].append("block" if x in node.captured else node.name)
    fused: dict[Value, Node] = {}
    costly: set[Value] = set()
    for node in block.nodes:
        for inner in node.blocks:
            _fuse(inner)
        for source in (fused[x] for x in _roots(node.inputs) if x in fused):
            node.captured |= source.captured | _roots(source.inputs)
        if node.name not in _VIEWS and node.name not in _ENTRYWISE:
            continue
        (output,), is_view = node.outputs, node.name in _VIEWS
        names = set(readers[output])
        if is_view and costly.isdisjoint(_roots(node.inputs)):
            node.is_fused = names <= {*_READ_ONCE, "broadcast_in_dim", "dot_general"}
        else:
            node.is_fused = names <= _READ_ONCE and (
                len(readers[output]) == 1 or names == {"slice"}
            )
            costly.update([output] * node.is_fused)
        if node.is_fused:
            fused[output] = node


def _mark(block: Block, given: set[Value]) -> None:
    """The block owns what it makes, and what it is `given`."""
    block.owned = given.union(*(node.outputs for node in block.nodes))
    later = _roots(block.results)
    for node in reversed(block.nodes):
        reads = node.captured | _roots(node.inputs)
        node.frees = (reads.union(node.outputs) & block.owned) - later
        later |= reads
        for inner in node.blocks:
            if node.name == "case":
                _mark(inner, node.frees & node.captured)
            else:
                is_body = node.name == "while" and inner is node.blocks[1]
                _mark(inner, set(inner.arguments) if is_body else set())
