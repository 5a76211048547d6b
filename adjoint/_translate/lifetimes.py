"""Finds the last reader of each array, which may write over it."""

from .graph import Block, Value


def find_lifetimes(main: Block) -> None:
    """Also drops the nodes whose results nothing reads."""
    _prune(main)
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
