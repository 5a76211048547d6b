"""Matrices that describe a whole circuit: its unitary, and its geometric tensor."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from adjoint._engine.sweep import Gradient
from adjoint._tracing.closures import Hoisted, hoist
from adjoint._trees import PyTree

from ._base.arrays import Array, Numbers, as_array, mixed_dtypes, to_leaf
from ._base.checks import any_traced
from ._base.indexing import HIGHEST
from ._base.memory import available_bytes, check_fits
from ._calls import check_circuit, state
from ._dispatch.backend import BackendName
from ._gates.circuit import Circuit
from ._gates.gate import described
from ._run.execute import precision_of
from ._run.open_circuit import is_open

# Tangents are held at once if they take no more than this share of the memory. Their products, and
# a derivative of those, need several copies.
_TANGENTS_SHARE = 1 / 8
_ONLY_PURE = "its state is mixed, and the geometric tensor is that of a pure state"


def _require_pure(circuit: Circuit, start: Array | None, consequence: str) -> None:
    if is_open(circuit._gates, (), start):
        ops = [op for op in circuit._gates._operations if op.conditions or not op.is_unitary]
        cause = f"holds {described(ops[0])}" if ops else "starts from a density matrix"
        raise ValueError(
            f"The circuit {cause}, so {consequence}. Leave that out, or work from density_matrix."
        )


def unitary(
    circuit: Circuit, *, backend: BackendName = "auto", gradient: Gradient = "adjoint"
) -> jax.Array:
    """The circuit's unitary matrix. Column `k` is the state that it makes from basis state `k`."""
    check_circuit(circuit)
    if prepared := [op.type.name for op in circuit._gates._operations if op.type.prepares]:
        raise ValueError(
            f"{prepared[0]} sets the starting state, so the circuit has no unitary. Leave it out, "
            "or write it as gates."
        )
    _require_pure(circuit, None, "it has no unitary")
    with mixed_dtypes():
        dtype = precision_of(circuit._gates, None)
    check_fits(2 * circuit.num_wires, dtype, 3, "This circuit's unitary", None)

    def column(start: jax.Array) -> jax.Array:
        return state(circuit, initial_state=start, backend=backend, gradient=gradient)

    matrix = jax.vmap(column, out_axes=1)(jnp.eye(2**circuit.num_wires, dtype=dtype))
    _explain_nan(matrix, lambda: state(circuit, backend=backend))
    return matrix


def geometric_tensor(
    circuit: Circuit | Callable[[PyTree], Circuit],
    parameters: PyTree = None,
    *,
    initial_state: Numbers | None = None,
    backend: BackendName = "auto",
    mesh: Mesh | None = None,
) -> jax.Array:
    """The quantum geometric tensor of the final state: `<d_i|d_j> - <d_i|psi><psi|d_j>`.

    Here `d_i` is the derivative of the state `psi` with respect to parameter `i`. The real part is
    the Fubini-Study metric that natural gradient uses, and four times that is the quantum Fisher
    information. The imaginary part is minus half the Berry curvature. The result can be
    differentiated in either mode.

    All the `d_i` are held at once if they fit in an eighth of the memory. Otherwise the columns
    are found one at a time, which is slower but takes a fixed number of statevectors.

    Args:
        circuit: A function that takes `parameters` and returns a circuit. The parameters may feed
            angles, pulses, matrices or prepared states. Or a `Circuit`, with no `parameters`: the
            tensor is then over `circuit.angles` alone.
        parameters: Any pytree of floats and arrays of them. The matrix has a row for each number,
            in the order of `jax.flatten_util.ravel_pytree`. A complex array counts as its real
            parts followed by its imaginary parts.
        initial_state, backend, mesh: As for `measure`.
    """
    start = None if initial_state is None else to_leaf(as_array(initial_state))
    make: Callable[[PyTree], Circuit]
    with mixed_dtypes():
        if callable(circuit):
            point = _checked_parameters(parameters)
            make, qubits, dtype = _traced(circuit, point, start)
        else:
            check_circuit(circuit)
            if parameters is not None:
                raise TypeError(
                    "geometric_tensor got parameters, and a Circuit that is already built. Pass "
                    "the function that builds it, as in geometric_tensor(make_circuit, parameters)."
                )
            _require_pure(circuit, start, _ONLY_PURE)
            qubits, dtype = circuit.num_wires, precision_of(circuit._gates, start)
            point = circuit._gates._angles.flat(jnp.finfo(dtype).dtype)
            make = jax.tree_util.Partial(Circuit.with_angles, circuit)
        count = sum(x.size * (1 + jnp.iscomplexobj(x)) for x in jax.tree.leaves(point))
        at_once = count * dtype.itemsize << qubits <= _TANGENTS_SHARE * available_bytes(mesh)
        tensor = _geometric_tensor(make, point, start, backend, mesh, at_once)

    def run_plainly() -> jax.Array:
        built = circuit(parameters) if callable(circuit) else circuit
        return state(built, initial_state=start, backend=backend, mesh=mesh)

    _explain_nan(tensor, run_plainly)
    return tensor


def _checked_parameters(parameters: PyTree) -> PyTree:
    if not (leaves := jax.tree.leaves(parameters)):
        raise TypeError(
            f"geometric_tensor got a function, and parameters={parameters!r}. Give the numbers to "
            "call it with, as in geometric_tensor(make_circuit, parameters)."
        )
    for leaf in leaves:
        if not (isinstance(leaf, float | complex) or eqx.is_inexact_array(leaf)):
            raise TypeError(
                f"geometric_tensor got the parameter {leaf!r}, which has no derivative. Give "
                "floats, and let the function close over everything else."
            )
    return jax.tree.map(lambda leaf: to_leaf(as_array(leaf)), parameters)


def _traced(
    make_circuit: Callable[[PyTree], Circuit], parameters: PyTree, start: Array | None
) -> tuple[Hoisted, int, np.dtype]:
    """The function in a form that `jit` can cache, and its circuit's width and precision."""
    found = []

    def checked(parameters: PyTree) -> Circuit:
        check_circuit(circuit := make_circuit(parameters))
        _require_pure(circuit, start, _ONLY_PURE)
        found.append((circuit.num_wires, precision_of(circuit._gates, start)))
        return circuit

    return hoist(checked, parameters), *found[0]


def _explain_nan(result: jax.Array, run_plainly: Callable[[], object]) -> None:
    """Batched or compiled, bad input gives NaN. Run on known numbers, it says why."""
    if not any_traced(result) and np.isnan(result).any():
        run_plainly()


@functools.partial(jax.jit, static_argnames=["backend", "mesh", "at_once"])
def _geometric_tensor(
    make_circuit: Callable[[PyTree], Circuit],
    parameters: PyTree,
    start: jax.Array | None,
    backend: BackendName,
    mesh: Mesh | None,
    at_once: bool,
) -> jax.Array:
    def state_at(parameters: PyTree) -> jax.Array:
        circuit = make_circuit(parameters)
        return state(circuit, initial_state=start, backend=backend, mesh=mesh, gradient="forward")

    def as_reals(leaf: jax.Array) -> jax.Array:
        return jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf

    def from_reals(reals: jax.Array, leaf: jax.Array) -> jax.Array:
        return jax.lax.complex(*reals) if jnp.iscomplexobj(leaf) else reals

    flat, unravel = ravel_pytree(jax.tree.map(as_reals, parameters))
    directions = jnp.eye(len(flat), dtype=flat.dtype)
    psi, push_tree = jax.linearize(state_at, parameters)

    def push(direction: jax.Array) -> jax.Array:
        return push_tree(jax.tree.map(from_reals, unravel(direction), parameters))

    def across(direction: jax.Array) -> jax.Array:
        """The state's tangent, less its part along the state."""
        tangent = push(direction)
        return tangent - jnp.vdot(psi, tangent, precision=HIGHEST) * psi

    if at_once or not len(flat):
        # Real products take fewer operations here, and XLA's are faster.
        tangents = jax.vmap(across)(directions)
        real, imaginary = tangents.real, tangents.imag
        product = functools.partial(jnp.einsum, "ik,jk->ij", precision=HIGHEST)
        mixed = product(real, imaginary)
        return jax.lax.complex(product(real, real) + product(imaginary, imaginary), mixed - mixed.T)

    @jax.checkpoint
    def column(direction: jax.Array) -> jax.Array:
        bra, pull = across(direction).conj(), jax.linear_transpose(push, flat)
        (parts,) = jax.vmap(pull)(jnp.stack([bra, 1j * bra]))
        return jax.lax.complex(*parts).astype(psi.dtype)

    return jax.lax.map(column, directions).T
