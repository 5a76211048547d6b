"""The functions that make noise channels, and the checks on their numbers."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._base.arrays import Array, Numbers, as_array, as_own_array, is_traced, take
from .._base.checks import (
    Fault,
    Wires,
    array_module,
    check_real,
    check_wires,
    tolerance,
    unitarity_error,
)
from .channel_table import CHANNELS
from .constructors import check_word, some_wires
from .gate import Gate, Operation
from .parameters import Parameters
from .table import GateType, Option, Rule, Takes

MAX_KRAUS_WIRES = 5


def _out_of_range(owner: str, row: GateType, rule: Rule, value: float) -> str:
    return f"{owner} got {row.rates[rule.place]}={value:.9g}, but it must be {rule.allowed}."


def check_known_rates(row: GateType, rates: Sequence[Array]) -> None:
    """Each has an entry for each of some channels. A traced one passes any rule."""
    known = [np.ones(x.shape) if is_traced(x) else np.asarray(x) for x in rates]
    for rule in row.rules:
        if not any(map(is_traced, rates[: rule.place + 1])):
            for value in known[rule.place][~np.asarray(rule.holds(*known))][:1]:
                raise ValueError(_out_of_range(row.name, row, rule, value))


def _channel(name: str, given: Sequence[ArrayLike], wires: Wires, option: Option = None) -> Gate:
    row = CHANNELS[name]
    rates = [check_real(name, *pair) for pair in zip(row.rates, given, strict=True)]
    for label, rate in zip(row.rates, rates, strict=True):
        if rate.shape != ():
            raise ValueError(
                f"{name} got {label} of shape {rate.shape}, but takes one number. "
                "Use layer() for a channel on each of many wires, and jax.vmap for a batch."
            )
    check_known_rates(row, rates)
    # Python's floats stay as they are, which is how `layer` recognises its own.
    pieces = [x if type(x) is float else rate for x, rate in zip(given, rates, strict=True)]
    operation = Operation(row, check_wires(name, wires, row.wires), option)
    return Gate([operation], matrices=Parameters(pieces))


def AmplitudeDamping(gamma: ArrayLike, wires: Wires) -> Gate:
    """Decay from 1 to 0, with probability `gamma`."""
    return _channel("AmplitudeDamping", [gamma], wires)


def GeneralizedAmplitudeDamping(gamma: ArrayLike, p: ArrayLike, wires: Wires) -> Gate:
    """Damping of strength `gamma`, toward a mixture in which 1 has the probability `p`."""
    return _channel("GeneralizedAmplitudeDamping", [gamma, p], wires)


def PhaseDamping(gamma: ArrayLike, wires: Wires) -> Gate:
    """Multiplies the wire's coherences by `sqrt(1 - gamma)`."""
    return _channel("PhaseDamping", [gamma], wires)


def DepolarizingChannel(p: ArrayLike, wires: Wires) -> Gate:
    """X, Y or Z, each with probability `p / 3`. At `p = 0.75` the wire is left fully mixed."""
    return _channel("DepolarizingChannel", [p], wires)


def BitFlip(p: ArrayLike, wires: Wires) -> Gate:
    """X, with probability `p`."""
    return _channel("BitFlip", [p], wires)


def PhaseFlip(p: ArrayLike, wires: Wires) -> Gate:
    """Z, with probability `p`."""
    return _channel("PhaseFlip", [p], wires)


def ResetError(p0: ArrayLike, p1: ArrayLike, wires: Wires) -> Gate:
    """Sets the wire to 0 with probability `p0`, and to 1 with probability `p1`."""
    return _channel("ResetError", [p0, p1], wires)


def ThermalRelaxationError(
    pe: ArrayLike, t1: ArrayLike, t2: ArrayLike, tg: ArrayLike, wires: Wires
) -> Gate:
    """Relaxation for a time `tg`, with the time constants `t1` and `t2`, toward a mixture in which
    1 has the probability `pe`. `t2` may be at most `2 t1`."""
    return _channel("ThermalRelaxationError", [pe, t1, t2, tg], wires)


def PauliError(operators: str, p: ArrayLike, wires: Wires) -> Gate:
    """A Pauli word with a letter for each wire, such as `"XIZ"`, applied with probability `p`."""
    wires = some_wires("PauliError", wires)
    return _channel("PauliError", [p], wires, check_word("PauliError", operators, len(wires)))


def QubitChannel(K_list: Numbers, wires: Wires) -> Gate:
    """The channel `rho -> sum of K rho K†`, on up to 5 wires. The Kraus matrices `K` may be
    trained, and the sum of their `K† K` must be the identity."""
    wires = check_wires("QubitChannel", wires)
    if not 1 <= len(wires) <= MAX_KRAUS_WIRES:
        raise ValueError(
            f"QubitChannel got {len(wires)} wires. Give it 1 to {MAX_KRAUS_WIRES}, and write a "
            "wider channel as gates and smaller channels."
        )
    side = 2 ** len(wires)
    if isinstance(K_list, Sequence):
        shapes = {as_array(one).shape for one in K_list}
    else:
        shapes = {as_array(K_list).shape[1:]}
    if shapes != {(side, side)}:
        raise ValueError(
            f"QubitChannel got Kraus matrices of the shapes {sorted(shapes)}. On {len(wires)} "
            f"wire{'s' * (len(wires) != 1)}, give a list of one or more of shape {(side, side)}."
        )
    stack = as_own_array(K_list)
    if not is_traced(stack):
        _trace_fault([None], np.asarray(stack)[None], tolerance(stack)).raise_if_known()
    operation = Operation(CHANNELS["QubitChannel"], wires, len(stack))
    return Gate([operation], matrices=Parameters([stack]))


def _trace_fault(gates: Sequence[int | None], stacks: Array, limit: float) -> Fault:
    """One channel's matrices, set one above another, must have orthonormal columns."""
    columns = array_module(stacks).reshape(stacks, (len(stacks), -1, stacks.shape[-1]))
    return Fault(unitarity_error(columns, False), limit, functools.partial(_loses_trace, gates))


def _loses_trace(gates: Sequence[int | None], index: int, error: float) -> str:
    place = "" if gates[index] is None else f" (gate {gates[index]})"
    return (
        f"The Kraus matrices of QubitChannel{place} do not preserve the trace: the sum of K†K "
        f"differs from the identity by {error:.2g}. Add the missing matrices, or normalise them."
    )


def _breaks_rule(row: GateType, gates: Sequence[int], index: int, value: float) -> str:
    rule, channel = divmod(index, len(gates))
    return _out_of_range(f"{row.name} (gate {gates[channel]})", row, row.rules[rule], value)


class _RangeFault(Fault):
    """It keeps the rates, to show the one that is out of its range."""

    values: Array

    def raise_if_known(self) -> None:
        if not is_traced(self.errors) and not is_traced(self.values):
            for index in np.flatnonzero(self.errors)[:1]:
                raise ValueError(self.describe(index, np.asarray(self.values).ravel()[index]))


def alike_channels(
    operations: Sequence[Operation],
) -> list[tuple[Operation, list[int], np.ndarray]]:
    """For each type and size of channel with numbers: one of them, the indices of all, and for
    each a row of where its numbers lie among the `matrices`."""
    groups: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    start = 0
    for index, op in enumerate(operations):
        if op.type.takes is Takes.RATES:
            groups[op.type].append((index, start))
        elif op.type.takes is Takes.KRAUS:
            groups[len(op.wires), op.option].append((index, start))
        start += op.matrix_size
    found = []
    for group in groups.values():
        (indices, starts), one = zip(*group, strict=True), operations[group[0][0]]
        found.append((one, list(indices), np.add.outer(starts, np.arange(one.matrix_size))))
    return found


def channel_faults(
    operations: Sequence[Operation], first_gate: int, numbers: jax.Array, limit: float
) -> list[Fault]:
    """The checks on the rates and Kraus matrices among these operations' `matrices`."""
    faults: list[Fault] = []
    for op, indices, positions in alike_channels(operations):
        gates, own = [first_gate + index for index in indices], take(numbers, positions)
        if op.type.takes is Takes.KRAUS:
            side = 2 ** len(op.wires)
            faults.append(_trace_fault(gates, own.reshape(len(own), -1, side, side), limit))
            continue
        rates, rules = list(own.real.T), op.type.rules
        errors = jnp.stack([~rule.holds(*rates) for rule in rules]).astype(np.int8)
        values = jnp.stack([rates[rule.place] for rule in rules])
        faults.append(
            _RangeFault(errors, 0, functools.partial(_breaks_rule, op.type, gates), values)
        )
    return faults
