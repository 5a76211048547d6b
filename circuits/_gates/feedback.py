"""The functions that measure in mid-circuit, reset a wire, and make gates depend on outcomes."""

from collections.abc import Mapping

from .._base.checks import Wires, check_bits, check_outcome_names, check_wires
from .channel_table import MID_MEASURE, RESET
from .gate import Gate, Gates, Operation, join


def Reset(wires: Wires) -> Gate:
    """Puts one wire in 0, whatever it held."""
    return Gate([Operation(RESET, check_wires("Reset", wires, 1))])


def MidMeasure(outcome: str, wires: Wires, postselect: int | None = None) -> Gate:
    """Measures one wire, and keeps the result under the name `outcome`, for `When` and `Probs`.

    Nothing is drawn at random: results are averaged over the outcomes. With `postselect=0` or `1`,
    they are conditioned on that outcome. A later measurement may reuse the name.
    """
    (name,) = check_outcome_names("MidMeasure", [outcome])
    if postselect is not None:
        (postselect,) = check_bits("The values of postselect", postselect, 1)
    return Gate([Operation(MID_MEASURE, check_wires("MidMeasure", wires, 1), (name, postselect))])


def When(outcomes: Mapping[str, int], gates: Gates) -> Gate:
    """Gates, channels or measurements that act only if all the named outcomes had the given
    values, as in `When({"a": 1}, PauliX(wires=2))`.

    A measurement that is skipped leaves its outcome as it was, or 0 if it had no value.
    """
    if not isinstance(outcomes, Mapping):
        raise TypeError(
            f'When got {outcomes!r}. Give a dict from outcomes to bits, such as {{"a": 1}}.'
        )
    names = check_outcome_names("When", list(outcomes))
    values = check_bits("The values of When", list(outcomes.values()), len(names))
    run, tested = join(gates), dict(zip(names, values, strict=True))
    run._refuse_preparations("made conditional")
    operations = []
    for index, op in enumerate(run._operations, 1):
        if op.outcome in tested and index < len(run._operations):
            raise ValueError(
                f"When tests {op.outcome!r}, and measures it again before its last gate. Give the "
                "new measurement another name."
            )
        for name, value in op.conditions:
            if tested.get(name, value) != value:
                raise ValueError(
                    f"{op.type.name} would act only when {name!r} is both 0 and 1. Leave it out."
                )
        operations.append(op._replace(conditions=tuple((tested | dict(op.conditions)).items())))
    return Gate(operations, run._angles, run._matrices, run._payloads)
