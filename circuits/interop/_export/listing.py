"""A circuit's gates one by one, with their numbers checked. What cannot go out is refused here."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.arrays import Array, is_traced, known_now
from ..._base.checks import tolerance, unitarity_error
from ..._gates.channels import check_known_rates
from ..._gates.circuit import Circuit
from ..._gates.gate import Gate, Operation
from ..._gates.table import Takes
from ..._plan.outcomes import check_outcomes_exist

_ROUNDING = 1e-13


class Listed(NamedTuple):
    op: Operation
    place: str
    """Begins an error."""
    angles: tuple[float, ...]
    array: Array | None
    """Its matrix, diagonal, state, traced bits, rates or Kraus matrices."""
    is_last: bool = False
    """Whether it is a measurement that nothing follows on its wire. A reader would drop that."""

    @property
    def kind(self) -> str:
        """Its row of the table. A user's gate may have any name, and goes out as its matrix."""
        return "QubitUnitary" if self.op.type.matrix else self.op.type.name


def listed(
    circuit: Circuit, caller: str, *, takes_traced: bool = False, postselects: bool = False
) -> Iterator[Listed]:
    _check(circuit, caller)
    operations = circuit._gates._operations
    last_on = {wire: index for index, op in enumerate(operations) for wire in op.all_wires}
    check_outcomes_exist(operations)
    for index, gate in enumerate(circuit.gates):
        (op,) = gate._operations
        place = f"{caller} cannot write {op.type.name} (gate {index})"
        if op.type.takes is Takes.PULSE:
            raise ValueError(
                f"{place}, which is the solution of an ODE. Replace it with a product formula of "
                "PauliRot gates, or with a QubitUnitary."
            )
        if not takes_traced and any(map(is_traced, gate.parameters)):
            raise ValueError(
                f"{place}, whose values are traced. Call it outside jax.jit, jax.grad and "
                "jax.vmap, on circuit.with_angles(values)."
            )
        given = gate.parameters[: len(op.type.angles)]
        angles = tuple(angle if is_traced(angle) else float(angle) for angle in given)
        if bad := [angle for angle in angles if not (is_traced(angle) or np.isfinite(angle))]:
            raise ValueError(f"{place}, whose angle is {bad[0]}. Angles must be finite.")
        if op.postselect is not None and not postselects:
            raise ValueError(
                f"{place}, which postselects. Leave out postselect=, and discard the other shots."
            )
        is_last = op.outcome is not None and last_on[op.wires[0]] == index
        yield Listed(op, place, angles, _array(gate, angles, place), is_last)


def _check(circuit: Circuit, caller: str) -> None:
    if not isinstance(circuit, Circuit):
        raise TypeError(
            f"{caller} got a {type(circuit).__name__}. Pass a Circuit(num_wires, gates)."
        )
    gates = circuit._gates
    counts = (sum(len(op.type.angles) for op in gates._operations), gates._angles.size)
    sizes = (sum(op.matrix_size for op in gates._operations), gates._matrices.size)
    states = [state for _, state in gates._taking(Takes.STATE)]
    if counts[0] != counts[1] or sizes[0] != sizes[1] or any(np.ndim(x) != 1 for x in states):
        raise ValueError(
            f"{caller} got a stack of circuits. Pass one, as in "
            "jax.tree.map(lambda leaf: leaf[0], circuits)."
        )


def _array(gate: Gate, angles: tuple[float, ...], place: str) -> Array | None:
    (op,) = gate._operations
    if op.type.takes in (Takes.RATES, Takes.KRAUS):
        return _channel_numbers(gate, place)
    if op.type.matrix:
        if any(map(is_traced, angles)):
            return jnp.asarray(op.type.matrix(*angles))
        with jax.enable_x64(True), known_now():
            array = np.asarray(op.type.matrix(*map(jnp.asarray, angles)))
    elif op.matrix_size or op.type.has_payload:
        array = gate.parameters[0]
    else:
        return None
    if is_traced(array):
        return array
    if op.type.takes is Takes.BITS:
        return np.asarray(array).real.astype(int)
    return _polished(np.asarray(array, complex), op.type.takes, tolerance(array), place)


def _channel_numbers(gate: Gate, place: str) -> Array:
    (op,), numbers = gate._operations, gate._matrices.values()
    if op.type.takes is Takes.RATES:
        check_known_rates(op.type, list(numbers.real.reshape(-1, 1)))
        return numbers.real
    stack = numbers.reshape(-1, 2 ** len(op.wires))
    if not is_traced(stack):
        stack = _polished(np.asarray(stack, complex), Takes.KRAUS, tolerance(stack), place)
    return stack.reshape(-1, *stack.shape[1:] * 2)


def _polished(array: np.ndarray, takes: Takes, limit: float, place: str) -> np.ndarray:
    """The nearest that is unitary or normalised: other libraries check to double precision."""
    is_state = takes is Takes.STATE
    if is_state:
        error = abs(np.linalg.norm(array) - 1)
    else:
        error = unitarity_error(array[None], takes is Takes.DIAGONAL)[0]
    if not error <= limit:
        faults = {Takes.STATE: "state is not normalised", Takes.KRAUS: "matrices lose trace"}
        fault = faults.get(takes, "matrix is not unitary")
        raise ValueError(f"{place}, whose {fault}: it is off by {error:.3g}. Correct that first.")
    if error <= _ROUNDING:
        return array
    if array.ndim == 1:
        return array / (np.linalg.norm(array) if is_state else abs(array))
    left, _, right = np.linalg.svd(array, full_matrices=False)
    return left @ right
