"""Large arrays that a field only looks things up in.

A smooth piece reads a few entries of such a table, so its gradient is taken in those entries alone.
The whole table's would cost its length at every stage, and so the square of its length in all.
"""

from collections import defaultdict

import jax
import jax.numpy as jnp

from .graph import Node, array_type, numbers
from .locked import LOOKUPS
from .rules import TableSearch
from .search import Switch, Switches, Varies

_LEAST_LENGTH, _MOST_READ = 128, 64


def find_tables(switches: Switches) -> dict[int, list[Node]]:
    """Each table's number in the graph, with the nodes that read it."""
    readers: dict[int, list[Node]] = defaultdict(list)
    others = set(numbers(switches.graph.outputs))
    for node in switches.graph.nodes:
        is_lookup = _is_lookup(switches, node)
        others.update(numbers(node.inputs[is_lookup:]))
        if is_lookup:
            readers[node.sources[0]].append(node)
    return {
        table: nodes
        for table, nodes in readers.items()
        if table not in others and any(node.name != "slice" for node in nodes)
    }


def read_shape(node: Node) -> tuple[int, ...]:
    shape = array_type(node.eqn.outvars[0]).shape
    return shape if node.name in LOOKUPS else (*shape, 2)


def _is_lookup(switches: Switches, node: Node) -> bool:
    switch = switches.found.get(node)
    searches = isinstance(switch, Switch) and isinstance(switch.rule, TableSearch)
    if not (searches or node.name in LOOKUPS) or not isinstance(node.inputs[0], int):
        return False
    table, indices = array_type(node.eqn.invars[0]), () if searches else node.inputs[1:]
    return (
        switches.of(node.inputs[0]).varies == Varies.NEVER
        and all(switches.of(index).varies <= Varies.BY_PIECE for index in indices)
        and jax.dtypes.issubdtype(table.dtype, jnp.inexact)
        and table.size >= _LEAST_LENGTH
        and array_type(node.eqn.outvars[0]).size <= _MOST_READ
    )
