"""Common parametrised circuits."""

import itertools
from collections.abc import Iterable, Sequence, Sized

import jax
import numpy as np
from jax.typing import ArrayLike

from .._base.arrays import Numbers, mixed_dtypes, to_leaf
from .._base.checks import check_angles, is_integer, listed
from .circuit import Circuit
from .constructors import (
    CNOT,
    RX,
    RY,
    RZ,
    BasisState,
    DoubleExcitation,
    Hadamard,
    IsingZZ,
    SingleExcitation,
)
from .gate import Gate, Gates
from .layers import layer, repeat

Edge = tuple[int, int] | tuple[int, int, ArrayLike] | Sequence[int]


def hardware_efficient(angles: Numbers) -> Circuit:
    """A layered circuit: RY and then RZ on every wire, and a CNOT from each wire to the next.

    `angles` has the shape `(layers, wires, 2)`.
    """
    angles = check_angles("hardware_efficient", angles)
    if angles.ndim != 3 or angles.shape[2] != 2:
        raise ValueError(
            f"hardware_efficient got angles of shape {angles.shape}. Give (layers, wires, 2)."
        )
    wires = range(angles.shape[1])
    gates: list[Gates] = [
        *([RY(0.0, wires=wire), RZ(0.0, wires=wire)] for wire in wires),
        layer(CNOT, wires=itertools.pairwise(wires)),
    ]
    return Circuit(len(wires), gates * len(angles)).with_angles(angles.reshape(-1))


@mixed_dtypes()
def qaoa(
    graph: Iterable[Edge],
    gammas: Numbers,
    betas: Numbers,
    *,
    num_wires: int | None = None,
) -> Circuit:
    """The QAOA circuit for MaxCut on a graph, with a round for each of `gammas` and `betas`.

    It starts with a Hadamard on every wire. Each round applies `IsingZZ(2 * gamma * weight)` to
    every edge, and then `RX(2 * beta)` to every wire.

    `graph` is a list of edges `(a, b)` or `(a, b, weight)`, or a NetworkX graph on the nodes 0, 1,
    2 and so on. `num_wires` defaults to one more than the highest node.
    """
    nodes = list(getattr(graph, "nodes", ()))
    edges = listed(graph.edges(data="weight", default=1.0) if hasattr(graph, "edges") else graph)
    if not edges or not all(isinstance(edge, Sized) and len(edge) in (2, 3) for edge in edges):
        raise ValueError(f"qaoa got the edges {edges}. Give a list of (a, b) or (a, b, weight).")
    pairs = [tuple(edge[:2]) for edge in edges]
    nodes += [node for pair in pairs for node in pair]
    if not all(map(is_integer, nodes)):
        label = next(node for node in nodes if not is_integer(node))
        raise TypeError(f"qaoa got the node {label!r}. Number the nodes from 0.")
    gammas, betas = (to_leaf(check_angles("qaoa", angles)) for angles in (gammas, betas))
    if gammas.ndim != 1 or gammas.shape != betas.shape:
        raise ValueError(
            f"qaoa got gammas of shape {gammas.shape} and betas of shape {betas.shape}. "
            "Give one of each for every round."
        )
    weights = to_leaf(check_angles("An edge of qaoa", [(*edge, 1.0)[2] for edge in edges]))
    wires = range(int(max(nodes)) + 1 if num_wires is None else num_wires)

    def one_round(angles: tuple[jax.Array, jax.Array]) -> list[Gate]:
        gamma, beta = angles
        return [layer(IsingZZ, 2 * gamma * weights, wires=pairs), layer(RX, 2 * beta, wires=wires)]

    return Circuit(len(wires), [layer(Hadamard, wires=wires), repeat(one_round, (gammas, betas))])


def singles_doubles(electrons: int, orbitals: int) -> Circuit:
    """The Hartree-Fock state, then all spin-conserving double and then single excitations.

    There is a wire for each spin orbital, with the two spins alternating. The angles are all
    zero: set them with `with_angles`.
    """
    if not (is_integer(electrons) and is_integer(orbitals) and 0 < electrons < orbitals):
        raise ValueError(
            f"singles_doubles got {electrons!r} electrons in {orbitals!r} spin orbitals. "
            "Give integers, with at least one electron and one empty orbital."
        )

    def excitations(rank: int) -> list[tuple[int, ...]]:
        return [
            filled + empty
            for filled in itertools.combinations(range(electrons), rank)
            for empty in itertools.combinations(range(electrons, orbitals), rank)
            if sum(wire % 2 for wire in filled) == sum(wire % 2 for wire in empty)
        ]

    return Circuit(
        orbitals,
        [
            BasisState(np.arange(orbitals) < electrons, wires=range(orbitals)),
            layer(DoubleExcitation, 0.0, wires=excitations(2)),
            layer(SingleExcitation, 0.0, wires=excitations(1)),
        ],
    )
