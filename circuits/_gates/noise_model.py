"""Puts a noise model on some gates."""

from collections.abc import Callable, Sequence

import numpy as np

from .feedback import When
from .gate import Gate, Gates, join
from .parameters import Parameters

NoiseRule = Callable[[Gate], Gates | None]


def with_noise(gates: Gate, rule: NoiseRule) -> Gate:
    """The gates keep their own arrays of numbers, so that those need not be joined again."""
    if not callable(rule):
        raise TypeError(
            f"with_noise got {rule!r}. Give a function from a gate to the channels that follow it, "
            "such as lambda gate: [BitFlip(0.01, wires=w) for w in gate.wires]."
        )
    singles, noise = gates._split(), []
    for gate in singles:
        own = rule(gate)
        own = join(() if own is None else own)
        if own._operations and (name := gate._operations[0].outcome) in gate.conditions:
            raise ValueError(
                f"A measurement that is made only after an outcome of {name!r} overwrites that "
                "outcome, which its noise needs too. Give the new measurement another name."
            )
        noise.append(When(gate.conditions, own) if gate.conditions else own)
    pairs, added = list(zip(singles, noise, strict=True)), join(noise)

    def merged(numbers_of: Callable[[Gate], Parameters]) -> Parameters:
        sizes = [numbers_of(one).size for pair in pairs for one in pair]
        both = Parameters.join([numbers_of(gates), numbers_of(added).without_repeats()])
        return both.reordered(_interleaving(sizes))

    return Gate(
        [op for pair in pairs for one in pair for op in one._operations],
        merged(lambda one: one._angles),
        merged(lambda one: one._matrices),
        [payload for pair in pairs for one in pair for payload in one._payloads],
    )


def _interleaving(sizes: Sequence[int]) -> np.ndarray:
    """The positions that take runs of these sizes from two joined lists, in turn."""
    is_second = np.repeat(np.arange(len(sizes)) % 2, sizes)
    return np.argsort(np.argsort(is_second, kind="stable"))
