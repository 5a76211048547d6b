"""The public calls that run a circuit. All are short forms of `measure`."""

from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack, cast

import jax
import numpy as np
from jax.sharding import Mesh

from adjoint._engine.sweep import Gradient
from adjoint._tracing.regroup import is_eager
from adjoint._tracing.vmap_apart import vmap_apart
from adjoint._trees import PyTree

from ._base.arrays import Numbers, as_array, mixed_dtypes, to_leaf
from ._base.checks import Fault, Wires, any_traced
from ._base.memory import explaining_exhaustion
from ._dispatch.backend import BackendName, choose_backend
from ._gates.circuit import Circuit
from ._gates.gate import Gate
from ._gates.layers import as_rounds
from ._gates.rounded_inputs import check_rounding
from ._measure.information import Entropy, Fidelity, Purity
from ._measure.measurements import (
    Counts,
    DensityMatrix,
    Expval,
    Measurement,
    Overlap,
    Probs,
    Result,
    Sample,
    State,
    Var,
)
from ._measure.observable import Observable
from ._run.execute import check_known_inputs, execute
from ._run.gate_run import PaddedBlocks
from ._run.open_circuit import is_open
from ._run.padding import pad_call
from ._run.repeated import RepeatedGates

ShotCounts = int | Sequence[int]
Outcomes = str | Sequence[str]


class RunOptions(TypedDict, total=False):
    initial_state: Numbers | None
    backend: BackendName
    mesh: Mesh | None
    gradient: Gradient


def measure(
    circuit: Circuit,
    measurements: PyTree,
    *,
    key: jax.Array | None = None,
    initial_state: Numbers | None = None,
    backend: BackendName = "auto",
    mesh: Mesh | None = None,
    gradient: Gradient = "adjoint",
) -> PyTree:
    """Run a circuit once, and return several measurements of its final state.

    All the measurements share one forward run, and their gradient takes one reverse sweep.

    Args:
        measurements: A measurement such as `Expval(H)` or `Probs([0])`, or any pytree of them. The
            results come back in the same structure.
        key: A `jax.random.key`. It is needed if any measurement has shots.
        initial_state: A flat, normalised statevector to start from, in place of |0...0>. A square
            matrix is a density matrix.
        backend: `"native"` for the compiled kernel, `"xla"` for plain JAX operations, or `"auto"`
            for the kernel wherever it is available.
        mesh: A `jax.sharding.Mesh` whose devices each hold a part of the state.
        gradient: `"adjoint"` allows reverse mode. `"forward"` also allows `jax.jvp` and
            `jax.jacfwd`, but no measurement may then have shots.
    """
    check_circuit(circuit)
    return _measure(circuit, None, measurements, key, initial_state, backend, mesh, gradient)


def trajectory(
    make_step: Callable[[PyTree], Circuit],
    xs: PyTree,
    measurements: PyTree,
    *,
    key: jax.Array | None = None,
    initial_state: Numbers | None = None,
    backend: BackendName = "auto",
    mesh: Mesh | None = None,
    gradient: Gradient = "adjoint",
) -> PyTree:
    """Run the circuits `make_step(xs[0])`, `make_step(xs[1])` and so on, and measure after each.

    Each step continues from the state that the last one left, and measuring does not disturb that
    state. `xs` is an array, or a pytree of arrays, with one entry for each step along its first
    axis. Every result has that axis too.

    The steps run as a loop, so `make_step` must return the same gates each time, with only their
    numbers changed. The gradient stores no state for any step, or if the state is mixed, a
    bounded number in all. The other arguments are as for `measure`.
    """
    stacks, length = as_rounds("trajectory", "xs", xs)

    def checked(x: PyTree) -> Circuit:
        check_circuit(step := make_step(x))
        if prepared := [op.type.name for op in step._gates._operations if op.type.prepares]:
            raise ValueError(
                f"A step holds {prepared[0]}, which sets the starting state. Pass "
                "initial_state=qc.state(circuit) to trajectory instead."
            )
        return step

    stacked, shared = vmap_apart(checked, stacks, length)
    gates = check_rounding("trajectory", make_step, xs, stacks, stacked._gates)
    steps = RepeatedGates(gates, shared._gates, length)
    return _measure(shared, steps, measurements, key, initial_state, backend, mesh, gradient)


def _measure(
    circuit: Circuit,
    steps: RepeatedGates | None,
    measurements: PyTree,
    key: jax.Array | None,
    initial_state: Numbers | None,
    backend: BackendName,
    mesh: Mesh | None,
    gradient: Gradient,
) -> PyTree:
    flat, structure = jax.tree.flatten(measurements, is_leaf=_is_measurable)
    for one in flat:
        if not isinstance(one, Measurement):
            raise TypeError(f"{one!r} is not a measurement. Wrap an observable in Expval or Var.")
        if one.shots is not None and key is None:
            raise TypeError("Shots need random numbers. Pass key=jax.random.key(seed).")
        if one.shots is not None and gradient == "forward":
            raise TypeError(
                'An estimate from shots has no tangent. Leave out shots=, or gradient="forward".'
            )
    if initial_state is not None:
        initial_state = to_leaf(as_array(initial_state))
    qubits, chosen, is_compiling = circuit.num_wires, choose_backend(backend), not is_eager()
    flat, initial_state = _viewed_anew((flat, initial_state))

    def run(
        gates: Gate | RepeatedGates, wanted: list[Measurement], blocks: PaddedBlocks | None = None
    ) -> tuple[list[Result], list[Fault]]:
        checked = tuple(is_compiling and not any_traced(one) for one in wanted)
        inputs = _viewed_anew(gates), wanted, initial_state, key
        results, faults = execute(qubits, *inputs, chosen, mesh, gradient, checked, blocks)
        if is_compiling or any_traced(faults):
            check_known_inputs(flat, initial_state)
        return results, faults

    with mixed_dtypes(), explaining_exhaustion(qubits):
        may_pad = mesh is None and steps is None and not is_compiling
        if may_pad and (call := pad_call(qubits, circuit._gates, flat, initial_state, key, chosen)):
            results, faults = run(call.gates, call.measurements, call.blocks)
            # Only the call as it was written can name the gate or the word that is at fault.
            if not any(fault.is_known_to_fail for fault in faults):
                return jax.tree.unflatten(structure, call.unpad(results))
        results, faults = run(circuit._gates if steps is None else steps, flat)
        for fault in faults:
            fault.raise_if_known()
    return jax.tree.unflatten(structure, results)


def check_circuit(circuit: object) -> None:
    if not isinstance(circuit, Circuit):
        raise TypeError(f"Expected a Circuit, but got {circuit!r}. Use Circuit(num_wires, gates).")


def _viewed_anew(tree: PyTree) -> PyTree:
    """JAX remembers how it first converted a NumPy array, even once x64 is switched. A new view of
    the array cannot be given that stale precision."""
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def _is_measurable(node: object) -> bool:
    """Where to stop in a pytree. A gate is a mistake, but should be named whole."""
    return isinstance(node, Measurement | Observable | Gate)


def expval(
    circuit: Circuit,
    observables: PyTree,
    *,
    shots: ShotCounts | None = None,
    key: jax.Array | None = None,
    **options: Unpack[RunOptions],
) -> PyTree:
    """The expectation value of an observable, or of each observable in a pytree.

    With `shots` and `key`, the result is estimated from that many samples, and has no gradient. A
    list of shot counts, like PennyLane's shot vector, gives a tuple with an estimate for each
    count. `options` are the keyword arguments of `measure`.
    """
    wanted = jax.tree.map(lambda one: Expval(one, shots=shots), observables, is_leaf=_is_measurable)
    return measure(circuit, wanted, key=key, **options)


def var(
    circuit: Circuit,
    observables: PyTree,
    *,
    shots: ShotCounts | None = None,
    key: jax.Array | None = None,
    **options: Unpack[RunOptions],
) -> PyTree:
    """The variance of an observable, or of each in a pytree. The arguments are as for `expval`."""
    wanted = jax.tree.map(lambda one: Var(one, shots=shots), observables, is_leaf=_is_measurable)
    return measure(circuit, wanted, key=key, **options)


def probs(
    circuit: Circuit,
    wires: Wires | None = None,
    *,
    basis: Observable | None = None,
    outcomes: Outcomes = (),
    shots: ShotCounts | None = None,
    key: jax.Array | None = None,
    **options: Unpack[RunOptions],
) -> PyTree:
    """The probability of each basis state of `wires`, which default to all the wires.

    The first wire is the most significant bit, as in PennyLane. Give an observable as `basis`, in
    place of `wires`, for the probability of each of its eigenvectors. `outcomes` names results of
    `MidMeasure`, whose bits follow those of any `wires`. `shots`, `key` and `options` are as for
    `expval`.
    """
    wanted = Probs(wires, basis=basis, outcomes=outcomes, shots=shots)
    return measure(circuit, wanted, key=key, **options)


def state(circuit: Circuit, **options: Unpack[RunOptions]) -> jax.Array:
    """The final statevector, as a flat array in which wire 0 is the most significant bit.

    A mixed state has none, and raises a `ValueError`: use `density_matrix`.
    """
    return measure(circuit, State(), **options)


def density_matrix(circuit: Circuit, wires: Wires, **options: Unpack[RunOptions]) -> jax.Array:
    """The reduced density matrix of `wires`. The first of them is the most significant bit."""
    return measure(circuit, DensityMatrix(wires), **options)


def overlap(
    circuit: Circuit, target: Numbers | Circuit, **options: Unpack[RunOptions]
) -> jax.Array:
    """The inner product `<target|state>` with the circuit's final state, as a complex number.

    `target` is a flat, normalised statevector. It may also be a second circuit, which is run with
    the same `options`.
    """
    if isinstance(target, Circuit):
        _check_same_width("overlap", circuit, target)
        target = state(target, **options)
    return measure(circuit, Overlap(target), **options)


def _check_same_width(owner: str, circuit: Circuit, target: Circuit) -> None:
    if isinstance(circuit, Circuit) and target.num_wires != circuit.num_wires:
        raise ValueError(
            f"{owner} got circuits of {circuit.num_wires} and {target.num_wires} wires. "
            "Give both the same number."
        )


def fidelity(
    circuit: Circuit, target: Numbers | Circuit, **options: Unpack[RunOptions]
) -> jax.Array:
    """The fidelity of the final state with `target`: for two pure states, `|<target|state>|^2`.

    `target` is a flat, normalised statevector, a density matrix, or a second circuit, which is run
    with the same `options`. For two mixed states this is Uhlmann's fidelity, in its squared form.
    """
    if isinstance(target, Circuit):
        _check_same_width("fidelity", circuit, target)
        start = options.get("initial_state")
        is_mixed = is_open(target._gates, (), None if start is None else as_array(start))
        wanted = DensityMatrix(range(target.num_wires)) if is_mixed else State()
        target = measure(target, wanted, **options)
    return measure(circuit, Fidelity(cast(Numbers, target)), **options)


def entropy(
    circuit: Circuit, wires: Wires | None = None, **options: Unpack[RunOptions]
) -> jax.Array:
    """The von Neumann entropy `-tr(rho log rho)` of `wires`, which default to all the wires.

    The logarithm is natural, so divide by `log(2)` for bits.
    """
    return measure(circuit, Entropy(wires), **options)


def purity(
    circuit: Circuit, wires: Wires | None = None, **options: Unpack[RunOptions]
) -> jax.Array:
    """The purity `tr(rho^2)` of `wires`, which default to all the wires."""
    return measure(circuit, Purity(wires), **options)


def sample(
    circuit: Circuit,
    key: jax.Array,
    shots: ShotCounts,
    wires: Wires | None = None,
    *,
    basis: Observable | None = None,
    outcomes: Outcomes = (),
    **options: Unpack[RunOptions],
) -> PyTree:
    """Draw `shots` samples of `wires`, as an array of bits with a row for each shot.

    Give an observable as `basis`, in place of `wires`, to get one of its eigenvalues for each shot.
    `outcomes` is as for `probs`.
    """
    wanted = Sample(wires, basis=basis, outcomes=outcomes, shots=shots)
    return measure(circuit, wanted, key=key, **options)


def counts(
    circuit: Circuit,
    key: jax.Array,
    shots: ShotCounts,
    wires: Wires | None = None,
    *,
    basis: Observable | None = None,
    outcomes: Outcomes = (),
    **options: Unpack[RunOptions],
) -> PyTree:
    """Draw `shots` samples of `wires`, and count how often each outcome comes up.

    The result is an array in the order of `probs`, and not a dict as in PennyLane. With the same
    key, it counts the very samples that `sample` returns.
    """
    wanted = Counts(wires, basis=basis, outcomes=outcomes, shots=shots)
    return measure(circuit, wanted, key=key, **options)
