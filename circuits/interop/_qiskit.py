"""Qiskit's circuits and Pauli operators, as ours. Qubit `k` becomes wire `k`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from jax.typing import ArrayLike
from qiskit import circuit as qk
from qiskit.circuit import library
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import Operator, SparseObservable, SparsePauliOp

from adjoint._extras import require

from .._base.arrays import Numbers, as_array, to_leaf, unstacked
from .._base.pauli_words import Word
from .._gates import constructors as gates
from .._gates.channels import QubitChannel
from .._gates.circuit import Circuit
from .._gates.gate import Gate, join
from .._measure.pauli_sum import PauliSum
from ._exponential import all_commute, pauli_exponential
from ._feedback import (
    NOTHING_ASSUMED,
    Assumed,
    Outcomes,
    assumed_bit,
    bit_name,
    cases,
    circuit_from,
    collapse,
    conditional,
)
from ._qiskit_conditions import chosen_block

GivenValues: TypeAlias = Numbers | Mapping[qk.Parameter | qk.ParameterVector | str, Numbers] | None
Values = Mapping[qk.Parameter, ArrayLike]
Controls = tuple[tuple[int, int], ...]

MAX_POWER = 100_000


def u2(phi: ArrayLike, lam: ArrayLike, wires: Sequence[int]) -> Gate:
    return gates.U3(math.pi / 2, phi, lam, wires=wires)


def cu(
    theta: ArrayLike, phi: ArrayLike, lam: ArrayLike, gamma: ArrayLike, wires: Sequence[int]
) -> Gate:
    rotation = gates.U3(theta, phi, lam, wires=wires[1]).controlled(wires[0])
    return join([rotation, gates.PhaseShift(gamma, wires=wires[0])])


# By class and not by name, since a user's gate may have any name.
_SAME_GATES: dict[type, Callable[..., Gate]] = {
    library.IGate: gates.Identity,
    library.XGate: gates.PauliX,
    library.YGate: gates.PauliY,
    library.ZGate: gates.PauliZ,
    library.HGate: gates.Hadamard,
    library.SGate: gates.S,
    library.TGate: gates.T,
    library.SXGate: gates.SX,
    library.SdgGate: lambda wires: gates.S(wires=wires).inverse(),
    library.TdgGate: lambda wires: gates.T(wires=wires).inverse(),
    library.SXdgGate: lambda wires: gates.SX(wires=wires).inverse(),
    library.RXGate: gates.RX,
    library.RYGate: gates.RY,
    library.RZGate: gates.RZ,
    library.PhaseGate: gates.PhaseShift,
    library.U1Gate: gates.PhaseShift,
    library.U2Gate: u2,
    library.U3Gate: gates.U3,
    library.UGate: gates.U3,
    library.CXGate: gates.CNOT,
    library.CYGate: gates.CY,
    library.CZGate: gates.CZ,
    library.CCXGate: gates.Toffoli,
    library.CUGate: cu,
    library.SwapGate: gates.SWAP,
    library.iSwapGate: gates.ISWAP,
    library.ECRGate: gates.ECR,
    library.RXXGate: gates.IsingXX,
    library.RYYGate: gates.IsingYY,
    library.RZZGate: gates.IsingZZ,
    library.RZXGate: lambda theta, wires: gates.PauliRot(theta, "ZX", wires),
    library.GlobalPhaseGate: lambda phase, wires: gates.GlobalPhase(-phase),
}
_STANDARD_GATES = {gate.base_class for gate in library.get_standard_gate_name_mapping().values()}


class _Instruction(NamedTuple):
    operation: qk.Operation
    wires: tuple[int, ...]
    controls: Controls = ()
    inverted: bool = False
    bits: tuple[str, ...] = ()
    names: Mapping[qk.Clbit, str] = MappingProxyType({})
    """The names of its own classical bits, and of all those of the circuit that it is in."""
    assumed: Assumed = NOTHING_ASSUMED
    """The outcomes of the branch that it is in."""


def convert(
    source: qk.QuantumCircuit | SparsePauliOp, parameters: GivenValues
) -> Circuit | PauliSum:
    if isinstance(source, qk.QuantumCircuit):
        values = _values(list(source.parameters), parameters)
        return convert_circuit(source, values, "Instruction {}".format)
    if isinstance(source, SparsePauliOp):
        return _convert_operator(source, _values(list(source.parameters), parameters))
    raise TypeError(
        f"from_qiskit takes a QuantumCircuit or a SparsePauliOp, but got a {type(source).__name__}."
    )


def _values(symbols: list[qk.Parameter], given: GivenValues) -> Values:
    """A value for each of Qiskit's free parameters."""
    if isinstance(given, Mapping):
        named: dict[str, ArrayLike] = {}
        for key, value in given.items():
            is_vector = isinstance(key, qk.ParameterVector)
            pairs = zip(key, cast(Iterable, value), strict=True) if is_vector else [(key, value)]
            for one, number in pairs:
                if str(one) in named:
                    raise ValueError(f"from_qiskit got two values named {one}. Give one.")
                named[str(one)] = cast(ArrayLike, number)
        if set(named) != set(map(str, symbols)):
            raise ValueError(
                f"from_qiskit got values for {sorted(named)}, but the free parameters are "
                f"{list(map(str, symbols))}. Give one value for each."
            )
        return {symbol: named[str(symbol)] for symbol in symbols}
    flat = as_array([] if given is None else given)
    if flat.shape != (len(symbols),):
        raise ValueError(
            f"There are {len(symbols)} free parameters, but from_qiskit got "
            f"{'none' if given is None else f'values of shape {flat.shape}'}. Pass parameters= "
            "with one number for each, in the order of the source's .parameters."
        )
    return dict(zip(symbols, unstacked(flat), strict=True))


def _evaluate(expression: qk.ParameterExpression | complex, values: Values) -> ArrayLike:
    """A number, or a JAX function of the parameters' values."""
    if not isinstance(expression, qk.ParameterExpression):
        return expression
    if unknown := [symbol.name for symbol in expression.parameters if symbol not in values]:
        raise ValueError(
            f"a gate's definition holds {unknown[0]}, which is not among the circuit's parameters. "
            "Pass the values to from_qiskit, in place of assign_parameters."
        )
    if isinstance(expression, qk.Parameter):
        return values[expression]
    if not expression.parameters:
        return expression.numeric()
    sympy = require("sympy", "qiskit", "An expression of Qiskit parameters")
    formula = expression.sympify()
    by_name = {symbol.name: values[symbol] for symbol in expression.parameters}
    symbols = list(formula.free_symbols)
    return sympy.lambdify(symbols, formula, "jax")(*(by_name[one.name] for one in symbols))


def _words(operator: SparsePauliOp, wires: Sequence[int]) -> tuple[Word, ...]:
    return tuple(
        Word(*(sum(1 << wires[qubit] for qubit in np.flatnonzero(mask).tolist()) for mask in masks))
        for masks in zip(operator.paulis.x, operator.paulis.z, strict=True)
    )


def _convert_operator(operator: SparsePauliOp, values: Values) -> PauliSum:
    words = list(map(str, _words(operator, range(operator.num_qubits))))
    coefficients = as_array([_evaluate(coefficient, values) for coefficient in operator.coeffs])
    is_real = isinstance(coefficients, np.ndarray) and not coefficients.imag.any()
    return PauliSum(coefficients.real if is_real else coefficients, words)


def convert_circuit(
    circuit: qk.QuantumCircuit, values: Values, place_of: Callable[[int], str]
) -> Circuit:
    """`place_of` words an instruction's index for an error."""
    converted, outcomes = list[Gate](), Outcomes()

    def name_of(bit: qk.Clbit) -> str:
        index, registers = circuit.find_bit(bit)
        register, place = registers[0] if registers else (None, 0)
        return bit_name(register.name, place, register.size) if register else f"clbit {index}"

    def add(one: _Instruction) -> None:
        conditions = outcomes.conditions(one.assumed)
        if isinstance(one.operation, qk.Measure | qk.Reset):
            gate = collapse(outcomes.measured(one.bits[0]).name if one.bits else None, one.wires[0])
        else:
            gate = _gate(one.operation, one.wires, values)
        gate = gate.inverse() if one.inverted else gate
        gate = gate.controlled(*zip(*one.controls, strict=True)) if one.controls else gate
        converted.append(conditional(conditions, gate))

    names = map(name_of, circuit.clbits)
    for index, instruction in enumerate(_body(circuit, range(circuit.num_qubits), names)):
        try:
            for part in _expanded(instruction, outcomes):
                add(part)
        except (ValueError, ArithmeticError, QiskitError) as error:
            raise ValueError(f"{place_of(index)}: {getattr(error, 'message', error)}") from None
    return circuit_from(circuit.num_qubits, converted)


def _body(
    circuit: qk.QuantumCircuit, wires: Sequence[int], bits: Iterable[str]
) -> Iterator[_Instruction]:
    wire_of = dict(zip(circuit.qubits, wires, strict=True))
    name_of = dict(zip(circuit.clbits, bits, strict=True))
    for one in circuit.data:
        own = tuple(wire_of[qubit] for qubit in one.qubits)
        yield _Instruction(
            one.operation, own, bits=tuple(name_of[bit] for bit in one.clbits), names=name_of
        )
    if circuit.global_phase != 0:
        yield _Instruction(library.GlobalPhaseGate(circuit.global_phase), ())


def _expanded(instruction: _Instruction, outcomes: Outcomes) -> Iterator[_Instruction]:
    """Operations with no parts. A stack and not recursion, as definitions may nest deeply."""
    stack = [instruction]
    while stack:
        whole = stack.pop()
        if isinstance(whole.operation, qk.IfElseOp | qk.SwitchCaseOp):
            stack += reversed(list(_branches(whole, outcomes)))
        elif (parts := _parts(whole.operation, whole.wires, whole.bits)) is None:
            yield whole
        else:
            stack += [
                part._replace(
                    controls=whole.controls + part.controls,
                    inverted=whole.inverted != part.inverted,
                    assumed=whole.assumed,
                )
                for part in (parts if whole.inverted else parts[::-1])
            ]


def _branches(whole: _Instruction, outcomes: Outcomes) -> Iterator[_Instruction]:
    """The instructions of its blocks, once for each case in which they run."""

    def choose(assumed: Assumed) -> int | None:
        def read(bit: qk.Clbit) -> int:
            outcome = outcomes.latest.get(whole.names[bit])
            return 0 if outcome is None else assumed_bit(assumed, outcome)

        return chosen_block(whole.operation, read)

    for assumed, chosen in cases(choose, whole.assumed):
        if chosen is not None:
            for part in _body(whole.operation.blocks[chosen], whole.wires, whole.bits):
                yield part._replace(assumed=assumed)


def _parts(
    operation: qk.Operation, wires: tuple[int, ...], bits: tuple[str, ...]
) -> list[_Instruction] | None:
    """What it is made of, in order, or `None` if it becomes a gate as it is."""
    if _same_gate(operation) or isinstance(operation, library.UnitaryGate):
        return None
    if isinstance(operation, qk.Barrier | qk.Delay):
        return []
    if isinstance(operation, qk.ControlFlowOp):
        raise ValueError(
            f"{operation.name} is not read: of classical control flow, only if_test and switch "
            "are. Unroll loops, and take gates out of boxes."
        )
    if isinstance(operation, qk.AnnotatedOperation):
        return _without_last_modifier(operation, wires)
    if isinstance(operation, library.PauliEvolutionGate):
        # Its definition is a product formula. The plainest is exact if the terms commute.
        if not all_commute(_words(_hamiltonian(operation), wires)):
            return None
        operation = library.PauliEvolutionGate(operation.operator, operation.time)
    elif (base := _controlled_base(operation)) is not None:
        return [_under_controls(base, wires, operation)]
    definition = getattr(operation, "definition", None)
    return None if definition is None else list(_body(definition, wires, bits))


def _under_controls(
    base: qk.Operation, wires: tuple[int, ...], control: qk.ControlledGate | qk.ControlModifier
) -> _Instruction:
    count = control.num_ctrl_qubits
    controls = tuple((wires[bit], control.ctrl_state >> bit & 1) for bit in range(count))
    return _Instruction(base, wires[count:], controls)


def _without_last_modifier(
    operation: qk.AnnotatedOperation, wires: tuple[int, ...]
) -> list[_Instruction] | None:
    if not operation.modifiers:
        return [_Instruction(operation.base_op, wires)]
    *others, last = operation.modifiers
    base = qk.AnnotatedOperation(operation.base_op, others)
    if isinstance(last, qk.ControlModifier):
        return [_under_controls(base, wires, last)]
    power = -1 if isinstance(last, qk.InverseModifier) else last.power
    is_symbolic = any(getattr(value, "parameters", None) for value in operation.params)
    if abs(power) != 1 and not is_symbolic and len(wires) <= gates.MAX_MATRIX_WIRES:
        return None
    if power % 1 or abs(power) > MAX_POWER:
        raise ValueError(
            f"{operation.base_op.name} is raised to the power {power}. With free parameters or on "
            f"over {gates.MAX_MATRIX_WIRES} qubits, that must be an integer up to {MAX_POWER:,}. "
            "Scale the gate's angle instead."
        )
    return [_Instruction(base, wires, inverted=power < 0)] * abs(int(power))


def _hamiltonian(evolution: library.PauliEvolutionGate) -> SparsePauliOp:
    terms = evolution.operator if isinstance(evolution.operator, list) else [evolution.operator]
    return SparsePauliOp.sum(
        [
            SparsePauliOp.from_sparse_observable(term)
            if isinstance(term, SparseObservable)
            else term
            for term in terms
        ]
    )


def _same_gate(operation: qk.Operation) -> Callable[..., Gate] | None:
    if isinstance(operation, qk.ControlledGate) and (
        operation.ctrl_state != 2**operation.num_ctrl_qubits - 1
    ):
        return None
    return _SAME_GATES.get(getattr(operation, "base_class", type(operation)))


def _controlled_base(operation: qk.Operation) -> qk.Gate | None:
    """The gate that it applies under its controls, where that is all that it does."""
    if not isinstance(operation, qk.ControlledGate):
        return None
    base = operation.base_gate
    if operation.num_qubits != operation.num_ctrl_qubits + base.num_qubits:
        return None  # it has ancillas, or several targets
    if isinstance(base, library.UGate) and len(operation.params) == 4:
        return None  # CU's fourth angle
    if not base.params or isinstance(base, library.UnitaryGate):
        return base
    # Assigning parameters updates the base's `params`, but leaves its definition as it was.
    return base.base_class(*base.params) if base.base_class in _STANDARD_GATES else None


def _gate(operation: qk.Operation, wires: tuple[int, ...], values: Values) -> Gate:
    if make := _same_gate(operation):
        return make(*(_evaluate(angle, values) for angle in operation.params), wires=wires)
    if operation.name == "kraus" and type(operation) is qk.Instruction:
        return QubitChannel(operation.params, wires[::-1])
    if isinstance(operation, library.PauliEvolutionGate):
        hamiltonian = _hamiltonian(operation)
        weights = to_leaf(as_array(hamiltonian.coeffs.real.tolist()))
        time = _evaluate(operation.time, values)
        return pauli_exponential(time * weights, _words(hamiltonian, wires))
    if len(wires) > gates.MAX_MATRIX_WIRES:
        raise ValueError(
            f"{operation.name} has no definition, and acts on more than the "
            f"{gates.MAX_MATRIX_WIRES} qubits that a matrix may. Transpile it to smaller gates."
        )
    try:
        matrix = Operator(operation).data
    except (QiskitError, TypeError):
        raise ValueError(
            f"{operation.name} is opaque: it has neither a definition nor a matrix of numbers. "
            "Define it by other gates."
        ) from None
    return gates.QubitUnitary(matrix, wires[::-1])  # Qiskit's first qubit is the lowest bit
