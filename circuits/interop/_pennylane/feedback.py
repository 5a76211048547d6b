"""PennyLane's measurement values: the conditions that they set, and their statistics."""

import copy
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping

import pennylane as qml
from pennylane.measurements import MeasurementProcess
from pennylane.ops import MeasurementValue

from .._feedback import Assumed, Outcome, assumed_bit, cases

Names = Mapping[Hashable, str]
"""Our name for the outcome of each measurement, by its `meas_uid`."""


@dataclasses.dataclass(frozen=True)
class OutcomeWire:
    """A wire label that stands for an outcome, so that PennyLane can process its samples."""

    name: str


def _name(names: Names, measurement: qml.ops.MidMeasure) -> str:
    if measurement.meas_uid not in names:
        raise qml.exceptions.DeviceError(
            f"The value of {measurement} is used, but that measurement is not earlier in this "
            "circuit. Make it inside the same QNode."
        )
    return names[measurement.meas_uid]


def settings_where_true(value: MeasurementValue, names: Names) -> Iterator[dict[str, int]]:
    outcomes = [Outcome(_name(names, one)) for one in value.measurements]

    def holds(assumed: Assumed) -> bool:
        return bool(value.processing_fn(*map(functools.partial(assumed_bit, assumed), outcomes)))

    for assumed, is_true in cases(holds, {}):
        if is_true:
            yield {outcome.name: bit for outcome, bit in assumed.items()}


@qml.QueuingManager.stop_recording()
def on_outcome_wires(measurement: MeasurementProcess, names: Names) -> MeasurementProcess:
    """Any measurement values in it are moved to an `OutcomeWire` each."""

    def moved(value: MeasurementValue) -> MeasurementValue:
        own = [
            qml.ops.MidMeasure([OutcomeWire(_name(names, one))], meas_uid=one.meas_uid)
            for one in value.measurements
        ]
        return MeasurementValue(own, value.processing_fn if value.has_processing else None)

    if (values := measurement.mv) is None:
        return measurement
    measurement = copy.copy(measurement)
    measurement.mv = (
        moved(values) if isinstance(values, MeasurementValue) else [*map(moved, values)]
    )
    return measurement
