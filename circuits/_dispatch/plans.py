"""Packs a kernel's plan into one integer array, so that it can be an operand of a primitive.

A program that takes its plan as an operand can run another circuit without compiling again.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._base.arrays import Array
from .._base.pauli_words import Word
from .._kernel.interface import GateSpec, Kernel, PaddedPlan
from .backend import XLA

NO_PLAN = np.zeros(0, np.int32)
"""The operand of a primitive that holds its gates or words as a parameter."""


class _Entry(NamedTuple):
    kernel: Kernel
    static: Hashable
    structure: jax.tree_util.PyTreeDef
    types: tuple[tuple[tuple[int, ...], np.dtype], ...]


@dataclasses.dataclass(frozen=True)
class PlanIndex:
    """Whose plans an operand holds, and the shapes of their arrays."""

    entries: tuple[_Entry, ...]
    room: int

    def read(self, kernel: Kernel, data: jax.Array) -> PaddedPlan:
        start = 0
        for entry in self.entries:
            arrays = []
            for shape, dtype in entry.types:
                arrays.append(data[start : (start := start + math.prod(shape))])
                arrays[-1] = arrays[-1].reshape(shape).astype(dtype)
            if entry.kernel == kernel:
                return PaddedPlan(jax.tree.unflatten(entry.structure, arrays), entry.static)
        raise ValueError(
            "This circuit was run outside jax.jit, and its derivative cannot move to another "
            "platform. Put the whole function under jax.jit."
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedPlans:
    data: Array
    index: PlanIndex = dataclasses.field(metadata={"static": True})


def _pack(plans: Sequence[tuple[Kernel, PaddedPlan]], room: int) -> PackedPlans:
    entries, rows = [], [NO_PLAN]
    for kernel, plan in plans:
        arrays, structure = jax.tree.flatten(plan.arrays)
        types = tuple((x.shape, x.dtype) for x in arrays)
        entries.append(_Entry(kernel, plan.static, structure, types))
        rows += [x.ravel() for x in arrays]
    return PackedPlans(np.concatenate(rows, dtype=np.int32), PlanIndex(tuple(entries), room))


def for_tangents(kernel: Kernel) -> Kernel:
    return kernel if kernel.carries_tangents else XLA


@functools.lru_cache(maxsize=64)
def pack_gates(kernel: Kernel, gates: GateSpec, room: int) -> PackedPlans | None:
    """A tangent may be asked for long after the call, so the plan for that is made too."""
    plans = []
    for own in dict.fromkeys([kernel, for_tangents(kernel)]):
        if (plan := own.plan_gates(gates, room)) is None:
            return None
        plans.append((own, plan))
    return _pack(plans, room)


@functools.lru_cache(maxsize=16)
def pack_words(
    kernel: Kernel, masks: bytes, qubits: int, dtype: np.dtype, room: int
) -> PackedPlans | None:
    """`masks` holds each word's two masks as 64-bit integers. Bytes are quick to hash."""
    words = tuple(map(Word, *np.frombuffer(masks, np.int64).reshape(-1, 2).T.tolist()))
    plan = kernel.plan_words(words, qubits, dtype, room)
    return None if plan is None else _pack([(kernel, plan)], room)
