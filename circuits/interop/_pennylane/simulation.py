"""Runs one PennyLane tape, and shapes its results as PennyLane expects."""

import copy
import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
from jax.typing import ArrayLike
from pennylane.measurements import (
    ClassicalShadowMP,
    DensityMatrixMP,
    ExpectationMP,
    MeasurementProcess,
    MutualInfoMP,
    ProbabilityMP,
    PurityMP,
    ShadowExpvalMP,
    StateMP,
    VarianceMP,
    VnEntropyMP,
)
from pennylane.operation import Operator
from pennylane.tape import QuantumScript
from pennylane.typing import Result, TensorLike

from ..._base.arrays import is_traced
from ..._measure.measurements import DensityMatrix, Expval, Measurement, Probs, Sample, State, Var
from ..._measure.observable import Observable
from .feedback import OutcomeWire, on_outcome_wires
from .frameworks import as_known, is_trained, run
from .lowering import NOT_UNITARY, Lowering
from .seeds import Seeds
from .template import Node

SHADOWS = ClassicalShadowMP, ShadowExpvalMP
_OF_A_REDUCED_STATE = DensityMatrixMP, VnEntropyMP, PurityMP, MutualInfoMP


@dataclasses.dataclass
class _SharedBasis:
    """Measurements that can share their shots, and the gates that make them all diagonal."""

    members: list[int] = dataclasses.field(default_factory=list)
    gates: list[Operator] = dataclasses.field(default_factory=list)
    on_wire: dict[Hashable, list[Operator]] = dataclasses.field(default_factory=dict)

    def try_add(self, index: int, measurement: MeasurementProcess) -> bool:
        gates = _diagonalizing_gates(measurement)
        own = {wire: [g for g in gates if wire in g.wires] for wire in measurement.wires}
        if not all(_same(self.on_wire[wire], own[wire]) for wire in own.keys() & self.on_wire):
            return False
        self.members.append(index)
        self.gates += [gate for gate in gates if gate.wires[0] not in self.on_wire]
        self.on_wire |= own
        return True


def _same(first: list[Operator], second: list[Operator]) -> bool:
    """By their numbers. An operator's hash reads a printout, which is rounded and elided."""
    return len(first) == len(second) and all(
        qml.equal(a, b, rtol=0, atol=0) for a, b in zip(first, second, strict=True)
    )


def _diagonalizing_gates(measurement: MeasurementProcess) -> list[Operator]:
    return [gate for gate in measurement.diagonalizing_gates() if gate.wires]


def _with_own_spectrum(measurement: MeasurementProcess) -> MeasurementProcess:
    """PennyLane caches a sum's or product's spectrum by its hash, which misses matrix entries."""
    op = measurement.obs
    if not (isinstance(op, qml.ops.CompositeOp) and op.has_overlapping_wires):
        return measurement
    if not any(np.ndim(value) == 2 for value in op.data) or any(map(is_trained, op.data)):
        return measurement
    measurement = copy.copy(measurement)
    measurement.obs = qml.Hermitian(op.matrix(), op.wires)
    return measurement


def _estimate(observable: Observable, shots: tuple[int, ...]) -> Expval:
    return Expval(observable, shots=shots)


def _sample(wires: tuple[int, ...], outcomes: tuple[str, ...], shots: int) -> Sample:
    return Sample(wires, outcomes=outcomes, shots=shots)


def _outcome_probs(outcomes: tuple[str, ...]) -> Probs:
    return Probs(outcomes=outcomes)


def _whole_matrix(count: int) -> DensityMatrix:
    return DensityMatrix(range(count))


def _is_estimated_by_terms(op: Operator) -> bool:
    """A sum is not diagonalised whole: its matrix may be far too large."""
    parts = getattr(op, "operands", [op.base] if hasattr(op, "base") else [])
    whole = isinstance(op, qml.ops.Sum | qml.SparseHamiltonian)
    return whole or any(map(_is_estimated_by_terms, parts))


def _wire_order(tape: QuantumScript) -> list[Hashable]:
    """As on default.qubit: numbers in order if they run from 0, or else as they first appear."""
    acted_on = set().union(*(op.wires for op in tape.operations))
    numbered = all(labels == set(range(len(labels))) for labels in (acted_on, set(tape.wires)))
    return list(range(len(tape.wires)) if numbered else tape.wires)


class Simulation:
    def __init__(self, tape: QuantumScript, framework: str, double: bool, seeds: Seeds) -> None:
        self._tape, self._framework, self._double, self._seeds = tape, framework, double, seeds
        self._labels = _wire_order(tape)
        self._is_mixed = any(isinstance(op, NOT_UNITARY) for op in tape.operations)
        self._measurements = list(tape.measurements)
        if any(one.mv is not None for one in tape.measurements):
            names = self._lowered().outcomes
            self._measurements = [on_outcome_wires(one, names) for one in tape.measurements]

    @qml.QueuingManager.stop_recording()
    def results(self) -> Result:
        if not self._tape.shots:
            return _unless_single(self._exact())
        by_count = zip(*self._from_shots(), strict=True)
        return _unless_single([_unless_single(results) for results in by_count])

    def _lowered(self, rotations: Sequence[Operator] = ()) -> Lowering:
        lowering = Lowering(self._labels)
        for op in [*self._tape.operations, *rotations]:
            lowering.add(op)
        return lowering

    def _run(
        self, lowering: Lowering, nodes: Sequence[Node[Measurement]], draws: bool = False
    ) -> list[TensorLike]:
        seed = lowering.slot(self._seed()) if draws else None
        if not lowering.angles:
            lowering.add(qml.GlobalPhase(0.0))  # angles set the precision
        template = lowering.template(nodes, seed)
        return run(template, lowering.arrays, self._framework, self._double)

    def _seed(self) -> ArrayLike:
        seed = self._seeds.draw(self._tape.get_parameters(trainable_only=False))
        if is_traced(seed):
            self._framework = "jax"
        return seed

    def _exact(self) -> list[Result]:
        """All in one run, but for a measurement that needs the state in another basis."""
        measurements = self._measurements
        results: dict[int, Result] = {}
        shared = []
        for index, one in enumerate(measurements):
            one = one if _is_moment(one) else _with_own_spectrum(one)
            if not _is_moment(one) and (rotations := _diagonalizing_gates(one)):
                (results[index],) = self._exact_together([one], rotations)
            else:
                shared.append(index)
        if shared:
            together = self._exact_together([measurements[index] for index in shared], ())
            results.update(zip(shared, together, strict=True))
        return [results[index] for index in range(len(measurements))]

    def _exact_together(
        self, measurements: Sequence[MeasurementProcess], rotations: Sequence[Operator]
    ) -> list[Result]:
        lowering = self._lowered(rotations)
        nodes = [self._node(one, lowering) for one in measurements]
        found = self._run(lowering, nodes)
        return [
            _processed(one, node, value, lowering.numbers)
            for one, node, value in zip(measurements, nodes, found, strict=True)
        ]

    def _node(self, measurement: MeasurementProcess, lowering: Lowering) -> Node[Measurement]:
        if _is_moment(measurement):
            kind = Expval if type(measurement) is ExpectationMP else Var
            return Node(kind, (lowering.observable(measurement.obs),))
        if measurement.mv is not None:
            return Node(_outcome_probs, (), (tuple(wire.name for wire in measurement.wires),))
        if type(measurement) is ProbabilityMP:
            return Node(Probs, (), (lowering.wires(measurement.wires or self._labels),))
        if type(measurement) in _OF_A_REDUCED_STATE and measurement.wires:
            wires = lowering.wires(measurement.wires)
            others = tuple(sorted(set(lowering.numbers.values()) - set(wires)))
            # The two halves of a pure state have the same spectrum.
            is_spectral = type(measurement) in (VnEntropyMP, PurityMP)
            if is_spectral and not self._is_mixed and 0 < len(others) < len(wires):
                wires = others
            return Node(DensityMatrix, (), (wires,))
        if type(measurement) is StateMP and self._is_mixed:  # as on default.mixed
            return Node(DensityMatrix, (), (lowering.wires(measurement.wires or self._labels),))
        return self._whole_state(lowering)  # PennyLane works out the rest

    def _whole_state(self, lowering: Lowering) -> Node[Measurement]:
        return Node(_whole_matrix, (), (len(lowering.numbers),)) if self._is_mixed else Node(State)

    def _from_shots(self) -> list[Sequence[Result]]:
        """For each measurement, a result for each count in the shot vector."""
        measurements, shots = list(self._measurements), self._tape.shots
        results: dict[int, Sequence[Result]] = {}
        bases: list[_SharedBasis] = []
        for index, one in enumerate(measurements):
            if isinstance(one, SHADOWS):
                results[index] = self._shadows(one)
            elif type(one) is ExpectationMP and _is_moment(one) and _is_estimated_by_terms(one.obs):
                lowering = self._lowered()
                node: Node[Measurement] = Node(
                    _estimate, (lowering.observable(one.obs),), (tuple(shots),)
                )
                (results[index],) = self._run(lowering, [node], draws=True)
            else:
                one = measurements[index] = _with_own_spectrum(one)
                one = one if one.wires or one.obs is not None else qml.sample(wires=self._labels)
                if not any(basis.try_add(index, one) for basis in bases):
                    bases.append(_SharedBasis())
                    bases[-1].try_add(index, one)
        for basis in bases:
            lowering = self._lowered(basis.gates)
            wires = (wire for index in basis.members for wire in measurements[index].wires)
            outcomes = [wire for wire in dict.fromkeys(wires) if isinstance(wire, OutcomeWire)]
            names = tuple(wire.name for wire in outcomes)
            node = Node(_sample, (), (lowering.wires(self._labels), names, shots.total_shots))
            (bits,) = self._run(lowering, [node], draws=True)
            bits = bits if self._framework == "jax" else as_known(bits).astype(np.int64)
            order = qml.wires.Wires([*self._labels, *outcomes])
            for index in basis.members:
                process = measurements[index].process_samples
                results[index] = [process(bits[start:end], order) for start, end in shots.bins()]
        return [results[index] for index in range(len(measurements))]

    def _shadows(self, measurement: MeasurementProcess) -> list[Result]:
        lowering, seed, shots = self._lowered(), self._seed(), self._tape.shots
        (state,) = self._run(lowering, [self._whole_state(lowering)])
        order = qml.wires.Wires(list(lowering.numbers))

        def draw(state: TensorLike, seed: ArrayLike) -> list[Result]:
            axes = as_known(state).reshape([2] * len(order) * np.ndim(state))
            rng = np.random.default_rng(int(np.asarray(seed)))
            kind = "density_matrix" if self._is_mixed else "state"
            process = getattr(measurement, f"process_{kind}_with_shots")
            return [process(axes, order, n, rng=rng) for n in shots]

        if not is_traced(seed):
            return draw(state, seed)
        dtype = np.int8 if type(measurement) is ClassicalShadowMP else jnp.result_type(float)
        like = [jax.ShapeDtypeStruct(measurement.shape(n), dtype) for n in shots]
        return jax.pure_callback(
            lambda *known: [np.asarray(result, dtype) for result in draw(*known)],
            like,
            state,
            seed,
            vmap_method="sequential",
        )


def _is_moment(measurement: MeasurementProcess) -> bool:
    return type(measurement) in (ExpectationMP, VarianceMP) and measurement.obs is not None


def _processed(
    measurement: MeasurementProcess,
    node: Node[Measurement],
    value: TensorLike,
    numbers: dict[Hashable, int],
) -> Result:
    """PennyLane's result, from that of the measurement that `node` makes."""
    if node.make is State:
        return _from_state(measurement, value, numbers)
    if node.make is DensityMatrix:
        return _from_density_matrix(measurement, value, np.shape(value)[-1].bit_length() - 1)
    if node.make is _whole_matrix:
        order = qml.wires.Wires(range(len(numbers)))
        return measurement.map_wires(numbers).process_density_matrix(value, order)
    if node.make is not _outcome_probs or type(measurement) is ProbabilityMP:
        return value
    values = qml.math.cast_like(qml.math.convert_like(measurement.eigvals() * 1.0, value), value)
    mean = qml.math.dot(value, values)
    return qml.math.dot(value, values**2) - mean**2 if type(measurement) is VarianceMP else mean


def _from_density_matrix(measurement: MeasurementProcess, matrix: TensorLike, wires: int) -> Result:
    everything = list(range(wires))
    if type(measurement) is PurityMP:
        return qml.math.purity(matrix, everything)
    if type(measurement) is VnEntropyMP:
        return qml.math.vn_entropy(matrix, everything, base=measurement.log_base)
    if type(measurement) is MutualInfoMP:
        first, second = ([measurement.wires.index(w) for w in own] for own in measurement.raw_wires)
        return qml.math.mutual_info(matrix, first, second, base=measurement.log_base)
    return matrix


def _from_state(
    measurement: MeasurementProcess, state: TensorLike, numbers: dict[Hashable, int]
) -> Result:
    # Some measurements, such as an entropy, take their wires for axes and ignore `wire_order`.
    numbered, order = measurement.map_wires(numbers), qml.wires.Wires(range(len(numbers)))
    if type(numbered) is StateMP and (not numbered.wires or numbered.wires == order):
        return state
    return numbered.process_state(state, order)


def _unless_single(results: Sequence[Result]) -> Result:
    return results[0] if len(results) == 1 else tuple(results)
