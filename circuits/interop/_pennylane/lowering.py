"""Converts PennyLane's operators to a `Template` of our gates, and a list of their parameters."""

import functools
import operator
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pennylane as qml
from jax.experimental.sparse import BCSR
from pennylane.operation import Operator
from pennylane.typing import TensorLike

from ..._base.bits import bits_of
from ..._base.pauli_words import Word
from ..._gates import channels
from ..._gates import constructors as gates
from ..._gates.channel_table import CHANNELS
from ..._gates.feedback import MidMeasure, Reset, When
from ..._gates.gate import Gate, join
from ..._gates.table import GATES, Takes
from ..._measure.matrix_observables import Hermitian, Projector, SparseHamiltonian
from ..._measure.measurements import Measurement
from ..._measure.observable import Observable
from ..._measure.pauli_sum import PauliSum, _Words
from .._exponential import all_commute, pauli_exponential
from . import exponentials, pulses
from .feedback import settings_where_true
from .frameworks import as_known, is_opaque, is_trained, stack
from .template import Node, Template

Controls = tuple[tuple[int, int], ...]

# By class and not by name, since a user's operator may have any name.
SAME_GATES = {
    getattr(qml, name): getattr(gates, name)
    for name, row in GATES.items()
    if row.takes is Takes.NOTHING and name != "MultiControlledX"
}
_SAME_CHANNELS = {
    getattr(qml, name): getattr(channels, name) for name, row in CHANNELS.items() if row.rates
}
NOT_UNITARY = (
    qml.operation.Channel | qml.ops.MidMeasure | qml.ops.Conditional | qml.QubitDensityMatrix
)


def can_lower(op: Operator) -> bool:
    """Whether `Lowering` takes it as it is, with no help from PennyLane's preprocessing."""
    wrappers = qml.ops.Controlled | qml.ops.Adjoint | qml.ops.Pow | qml.ops.Exp
    return isinstance(op, wrappers | qml.BasisState | qml.StatePrep | NOT_UNITARY) or op.has_matrix


def is_noise(op: Operator) -> bool:
    op = op.base if isinstance(op, qml.ops.Conditional) else op
    return isinstance(op, qml.operation.Channel | qml.QubitDensityMatrix)


def _modified(gate: Gate, controls: Controls, inverted: bool) -> Gate:
    gate = gate.inverse() if inverted else gate
    return gate.controlled(*zip(*controls, strict=True)) if controls else gate


def _when(gate: Gate, conditions: tuple[tuple[str, int], ...]) -> Gate:
    return When(dict(conditions), gate)


def _pauli_error(p: TensorLike, word: str, wires: tuple[int, ...]) -> Gate:
    return channels.PauliError(word, p, wires)


def _rotations(words: tuple[Word, ...]) -> Gate:
    """A rotation about each word, with a placeholder for its angle."""

    def rotation(word: Word) -> Gate:
        wires = list(bits_of(word.support))
        letters = "".join(map(word.letter, wires))
        return gates.PauliRot(0.0, letters, wires) if wires else gates.GlobalPhase(0.0)

    return join(map(rotation, words))


def _sparse(
    data: TensorLike, indices: TensorLike, indptr: TensorLike, wires: tuple[int, ...]
) -> Observable:
    return SparseHamiltonian(BCSR((data, indices, indptr), shape=(2 ** len(wires),) * 2), wires)


def _sum(*terms: Observable) -> Observable:
    return functools.reduce(operator.add, terms)


def _product(*factors: Observable) -> Observable:
    return functools.reduce(operator.matmul, factors)


def _dense(array: TensorLike) -> TensorLike:
    return array.toarray() if hasattr(array, "toarray") else array


class Lowering:
    """Collects gates on wires numbered as in `labels`. A label that is not there is added."""

    def __init__(self, labels: Iterable[Hashable]) -> None:
        self.numbers = {label: number for number, label in enumerate(labels)}
        self.arrays: list[TensorLike] = []
        self.batched: set[int] = set()
        self._gates: list[Node[Gate]] = []
        self.angles: list[TensorLike] = []
        self._used: set[int] = set()
        self._has_functions = False
        self.outcomes: dict[Hashable, str] = {}
        """Our name for each measurement in mid-circuit, by its `meas_uid`."""
        self._rates: dict[int, tuple[TensorLike, int]] = {}
        self._start: tuple[int, tuple[int, ...]] | None = None

    def wires(self, labels: Iterable[Hashable]) -> tuple[int, ...]:
        return tuple(self.numbers.setdefault(label, len(self.numbers)) for label in labels)

    def slot(self, array: TensorLike, ndim: int | None = None) -> int:
        """Keep an array. If it has more axes than `ndim`, the first is a batch."""
        self.arrays.append(array if is_trained(array) else as_known(array))
        if ndim is not None and self.arrays[-1].ndim > ndim:
            self.batched.add(len(self.arrays) - 1)
        return len(self.arrays) - 1

    def template(
        self, measurements: Sequence[Node[Measurement]] = (), seed: int | None = None
    ) -> Template:
        """Finish. Angles are gathered into a few arrays, by whether they are trained or batched."""
        kinds: dict[tuple[bool, bool], list[int]] = {}
        for index, angle in enumerate(self.angles):
            kinds.setdefault((is_trained(angle), bool(np.shape(angle))), []).append(index)
        slots = [self.slot(stack([self.angles[i] for i in kind]), 1) for kind in kinds.values()]
        order = np.argsort([index for kind in kinds.values() for index in kind]).tolist()
        return Template(
            max(len(self.numbers), 1),
            tuple(self._gates),
            tuple(slots),
            tuple(order),
            tuple(measurements),
            seed,
            frozenset(self.batched),
            self._has_functions,
            self._start,
        )

    def add(self, op: Operator, controls: Controls = (), inverted: bool = False) -> None:
        """Append an operator as gates."""
        wires = self.wires(op.wires)
        if isinstance(op, NOT_UNITARY):
            if controls or inverted:
                raise qml.exceptions.DeviceError(
                    f"{op.name} is not unitary, so it cannot be controlled or inverted. Take it "
                    "out of qml.ctrl and qml.adjoint."
                )
            self._used.update(wires)
            return self._add_open(op, wires)
        if (node := self._gate(op, wires, plain=not controls and not inverted)) is None:
            if isinstance(op, qml.ops.Adjoint):
                return self.add(op.base, controls, not inverted)
            if isinstance(op, qml.ops.Controlled):
                added = zip(self.wires(op.control_wires), map(int, op.control_values), strict=True)
                return self.add(op.base, (*controls, *added), inverted)
            if (parts := _parts(op)) is not None:
                for part in reversed(parts) if inverted else parts:
                    self.add(part, controls, inverted)
                return None
            if not op.has_matrix:
                raise qml.exceptions.DeviceError(
                    f"{op.name} is not supported: it has neither a decomposition nor a matrix. "
                    "Give it one of those, or make it a Channel with Kraus matrices."
                )
            node = Node(gates.QubitUnitary, (self.slot(op.matrix(), 2),), (wires,))
        if controls or inverted:
            node = Node(_modified, (node,), (controls, inverted))
        self._gates.append(node)
        self._used.update(wires, (wire for wire, _ in controls))
        return None

    def _add_open(self, op: Operator, wires: tuple[int, ...]) -> None:
        if isinstance(op, qml.ops.Conditional):
            for setting in settings_where_true(op.meas_val, self.outcomes):
                first = len(self._gates)
                self.add(op.base)
                own = self._gates[first:]
                self._gates[first:] = [
                    Node(_when, (one,), (tuple(setting.items()),)) for one in own
                ]
        elif isinstance(op, qml.ops.MidMeasure):
            with qml.QueuingManager.stop_recording():
                for turn in op.diagonalizing_gates():
                    self.add(turn)
            name = self.outcomes.setdefault(op.meas_uid, f"m{len(self.outcomes)}")
            self._gates.append(Node(MidMeasure, (), (name, wires, op.postselect)))
            self._gates += [Node(Reset, (), (wires,))] * bool(op.reset)
        elif isinstance(op, qml.QubitDensityMatrix):
            if self._gates or self._start:
                raise qml.exceptions.DeviceError(
                    "QubitDensityMatrix sets the starting state. Use it once, before any gate."
                )
            self._start = self.slot(op.data[0], 2), wires
        elif type(op) is qml.PauliError:
            word = "".join(op.hyperparameters["operators"])
            self._gates.append(Node(_pauli_error, (self._rate(op.data[0]),), (word, wires)))
        elif make := _SAME_CHANNELS.get(type(op)):
            self._gates.append(Node(make, tuple(map(self._rate, op.data)), (wires,)))
        else:
            matrices = Node(pulses.listed, tuple(map(self.slot, op.kraus_matrices())))
            self._gates.append(Node(channels.QubitChannel, (matrices,), (wires,)))

    def _rate(self, value: TensorLike) -> int:
        """A noise model gives one rate to many channels, and they share its slot."""
        if id(value) not in self._rates:
            self._rates[id(value)] = value, self.slot(value * 1.0, 0)
        return self._rates[id(value)][1]

    def _gate(self, op: Operator, wires: tuple[int, ...], plain: bool) -> Node[Gate] | None:
        """Our one gate for this operator, if there is one."""
        if make := SAME_GATES.get(type(op)):
            self.angles += op.data
            option: tuple[str | int, ...] = ()
            if make is gates.PauliRot:
                option = (op.hyperparameters["pauli_word"],)
            elif make is gates.PCPhase:
                option = (op.hyperparameters["dimension"][0],)
            return Node(make, (), (*[0.0] * len(op.data), *option, wires))
        if type(op) is qml.QubitUnitary:
            return Node(gates.QubitUnitary, (self.slot(_dense(op.data[0]), 2),), (wires,))
        if type(op) is qml.DiagonalQubitUnitary:
            return Node(gates.DiagonalQubitUnitary, (self.slot(op.data[0], 1),), (wires,))
        if type(op) is qml.SpecialUnitary:
            return Node(exponentials.special_unitary, (self.slot(op.data[0] * 1.0, 1),), (wires,))
        if pulses.is_pulse(op):
            return self._pulse(op)
        if isinstance(op, qml.ops.Exp):
            return self._exponential(op, wires)
        if exponentials.is_fractional_power(op) and op.has_matrix:
            return self._fractional_power(op, wires)
        if not plain or self._used.intersection(wires):
            return None
        if isinstance(op, qml.BasisState):
            return Node(gates.BasisState, (self.slot(op.data[0], 1),), (wires,))
        if isinstance(op, qml.StatePrep):
            state = op.data[0].toarray().ravel() if op.is_sparse else op.data[0]
            return Node(gates.StatePrep, (self.slot(state, 1),), (wires,))
        return None

    def _exponential(self, op: qml.ops.Exp, wires: tuple[int, ...]) -> Node[Gate] | None:
        if not op.base.pauli_rep:
            if not op.has_matrix:
                return None
            inputs = self.slot(op.coeff, 0), self.slot(op.base.matrix(), 2)
            return Node(exponentials.dense_exponential, inputs, (wires,))
        words, weights = self._words(op.base.pauli_rep), exponentials.pauli_weights(op)
        if not all_commute(words):
            return Node(pauli_exponential, (self.slot(weights, 1),), (words,))
        self.angles += [
            weights[..., k] * (2 if word.support else 1) for k, word in enumerate(words)
        ]
        return Node(_rotations, (), (words,))

    def _pulse(self, op: qml.pulse.ParametrizedEvolution) -> Node[Gate]:
        def slots(values: Iterable[TensorLike]) -> Node[object]:
            return Node(pulses.listed, tuple(map(self.slot, values)))

        own, self._has_functions = op.H, True
        terms = Node(
            pulses.listed, tuple(map(self.observable, own.ops_fixed + own.ops_parametrized))
        )
        inputs = self.slot(op.t), terms, slots(own.coeffs_fixed), slots(op.data)
        tolerances = [
            op.odeint_kwargs[name] for name in ("rtol", "atol") if name in op.odeint_kwargs
        ]
        settings = tuple(own.coeffs_parametrized), getattr(own, "reorder_fn", None)
        controls = min(tolerances, default=None), op.odeint_kwargs.get("hmax")
        return Node(pulses.pulse, inputs, (*settings, *controls))

    def _fractional_power(self, op: qml.ops.Pow, wires: tuple[int, ...]) -> Node[Gate]:
        if not exponentials.is_trained_operator(op):
            return Node(gates.QubitUnitary, (self.slot(op.matrix(), 2),), (wires,))
        vectors, rates, angle = exponentials.spectrum(op.base)
        inputs = self.slot(vectors), self.slot(rates), self.slot(angle, 0), self.slot(op.z, 0)
        return Node(exponentials.principal_power, inputs, (wires,))

    def _words(self, sentence: qml.pauli.PauliSentence) -> tuple[Word, ...]:
        return tuple(
            exponentials.word_of({self.numbers[label]: letter for label, letter in word.items()})
            for word in sentence
        )

    def observable(self, op: Operator) -> Node[Observable]:
        wires = self.wires(op.wires)
        if (sentence := op.pauli_rep) is not None:
            words = _Words(self._words(sentence))
            return Node(PauliSum, (self.slot(stack(list(sentence.values())), 1),), (words,))
        if isinstance(op, qml.ops.Sum | qml.ops.Prod):
            combine = _sum if isinstance(op, qml.ops.Sum) else _product
            return Node(combine, tuple(map(self.observable, op.operands)))
        if isinstance(op, qml.ops.SProd):
            return Node(operator.mul, (self.observable(op.base), self.slot(op.scalar, 0)))
        if isinstance(op, qml.SparseHamiltonian):
            matrix = op.sparse_matrix().tocsr()
            parts = matrix.data * 1.0, matrix.indices, matrix.indptr
            return Node(_sparse, tuple(map(self.slot, parts)), (wires,))
        if isinstance(op, qml.Projector):
            if len(op.data[0]) == len(wires) and not is_opaque(op.data[0]):
                return Node(Projector, (), (tuple(as_known(op.data[0]).tolist()), wires))
            return Node(Projector, (self.slot(op.data[0]),), (wires,))
        if not op.has_matrix:
            raise qml.exceptions.DeviceError(
                f"The observable {op.name} is not supported: it has no matrix."
            )
        matrix = op.data[0] if type(op) is qml.Hermitian else op.matrix()
        return Node(Hermitian, (self.slot(matrix),), (wires,))


def _parts(op: Operator) -> list[Operator] | None:
    if not op.has_decomposition:
        is_power = isinstance(op, qml.ops.Pow) and not exponentials.is_fractional_power(op)
        if is_power and (exponentials.is_trained_operator(op) or not op.has_matrix):
            with qml.QueuingManager.stop_recording():
                return [op.base if op.z > 0 else qml.adjoint(op.base)] * abs(int(op.z))
        return None
    try:
        with qml.QueuingManager.stop_recording():
            return list(op.decomposition())
    except qml.exceptions.DecompositionUndefinedError:
        return None
