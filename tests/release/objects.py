"""What was pickled, and what is computed from each. It uses public calls alone."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import adjoint
from adjoint import circuits as qc
from adjoint import solvers

WIRES = 5
FIXED = {
    1: "Identity PauliX PauliY PauliZ Hadamard S T SX",
    2: "CNOT CY CZ SWAP ISWAP ECR",
    3: "CSWAP Toffoli MultiControlledX",
}
TURNED = {
    (1, 1): "RX RY RZ PhaseShift GlobalPhase",
    (3, 1): "Rot U3",
    (3, 2): "CRot",
    (1, 2): "CRX CRY CRZ ControlledPhaseShift IsingXX IsingXY IsingYY IsingZZ PSWAP MultiRZ "
    "SingleExcitation SingleExcitationPlus SingleExcitationMinus",
    (1, 4): "DoubleExcitation DoubleExcitationPlus DoubleExcitationMinus OrbitalRotation",
}
Y = np.array([[0, -1j], [1j, 0]])


def twist(a):
    return jnp.cos(a) * jnp.eye(2) + 1j * jnp.sin(a) * Y


def ramp(t, args):
    return t


def given(t, args):
    return args["height"]


def level(t, args):
    return 0.4


def every_gate():
    random = np.random.default_rng(0)

    def wires(count):
        return random.permutation(WIRES)[:count].tolist()

    def one_round(angles):
        return [qc.layer(qc.RY, angles, wires=range(3)), qc.CZ(wires=[0, 2]), qc.RX(0.3, wires=4)]

    own = qc.define_gate("Twist", twist, wires=1)
    pair = qc.Circuit(WIRES, [qc.Rot(0.1, 0.2, 0.3, wires=1), qc.QubitUnitary(Y, wires=2)])
    gates = [
        qc.BasisState([1, 0], wires=[3, 0]),
        qc.StatePrep([0.5, 0.5j, -0.5, 0.5], wires=[1, 4]),
        qc.layer(qc.Rot, random.normal(size=(WIRES, 3)), wires=range(WIRES)),
        [getattr(qc, name)(wires=wires(n)) for n, names in FIXED.items() for name in names.split()],
        [
            getattr(qc, name)(*random.normal(size=angles).tolist(), wires=wires(n))
            for (angles, n), names in TURNED.items()
            for name in names.split()
        ],
        qc.PauliRot(0.4, "XYZ", wires=[4, 0, 2]),
        qc.PCPhase(jnp.float64(0.5), 3, wires=[1, 3]),
        qc.MultiControlledX([0, 1, 2], control_values=[0, 1]),
        qc.DiagonalQubitUnitary(np.exp(1j * np.arange(4)), wires=[3, 1]),
        qc.repeat(one_round, random.normal(size=(2, 3))),
        pair.inverse(),
        pair.controlled([0, 4], [0, 1]),
        own(0.7, wires=2),
        own(0.2, wires=3).inverse(),
    ]
    return qc.Circuit(WIRES, gates)


def pulses():
    x, z = qc.PauliSum([1.0], ["X0"]), qc.PauliSum([0.5], ["Z0 Z1"])
    terms = [(ramp, x), (0.3, z), (given, qc.Hermitian(Y, 1)), (level, z)]
    return qc.Circuit(2, [qc.Evolve(terms, 0.0, 1.0, {"height": 0.7, "name": "unused"})])


def observables():
    words = qc.PauliSum([0.5, -1.0, 0.25], ["X0 Y1", "Z1", ""])
    dense, bits = qc.Hermitian(Y, 1), qc.Projector("1", 0)
    sparse = scipy.sparse.csr_array(np.kron(Y, np.diag([1.0, 2.0])))
    return {
        "words": words,
        "dense": dense,
        "bits": bits,
        "vector": qc.Projector([0.6, 0.8j], 1),
        "sparse": qc.SparseHamiltonian(sparse, [1, 0]),
        "sum": words + dense + 2,
        "product": bits @ dense,
        "scaled": -1.5 * dense,
    }


def measurements():
    z = qc.PauliSum([1.0], ["Z0"])
    return [
        qc.Expval(z),
        qc.Var(z),
        qc.Probs([1]),
        qc.Probs(basis=qc.PauliSum([1.0], ["X1"])),
        qc.State(),
        qc.Overlap([0.5, 0.5, 0.5, 0.5j]),
        # The wire that these draw from is always 1, so the draws do not depend on JAX's generator.
        qc.Counts([2], shots=7),
        qc.Sample([2], shots=[2, 3]),
    ]


def spin(t, y, args):
    return {"z": 1j * y["z"], "pair": (-y["pair"][0], y["pair"][1])}


def decay(t, y, args):
    return -y


def below_half(t, y, args):
    return y - 0.5


def refill(t, y, args, index):
    return y + 1


def tree_solution():
    y0 = {"z": jnp.array([1.0, 1j]), "pair": (jnp.float32(2), "label")}
    return solvers.solve(spin, y0, [1.0, 0.5, 0.0], options=solvers.Options(dense=12))


def batch_solution():
    y0, stop, options = jnp.array([1.0, 9.0]), solvers.Event(below_half), solvers.Options(dense=24)
    return solvers.solve(decay, y0, [0.0, 1.0], events=stop, batch=True, options=options)


def stiff_solution():
    import diffrax

    options = solvers.Options(dense=24)
    return solvers.solve(
        decay, 1.0, [0.0, 1.0], rtol=1e-4, method=diffrax.Kvaerno3(), options=options
    )


def plain_solution():
    return solvers.solve(decay, 1.0, [0.0, 1.0])


class Tank(eqx.Module):
    level: jax.Array


def drain(t, y, args):
    return Tank(-y.level)


def module_solution():
    return solvers.solve(drain, Tank(jnp.array(1.0)), [0.0, 1.0], options=solvers.Options(dense=12))


def settings():
    state = solvers.SolverState(jnp.array(1.0), jnp.array(0.4), jnp.array(0.125))
    return {
        "options": solvers.Options(
            max_step=0.25, anchors=32, resume=state, probe=solvers.BackwardProbe()
        ),
        "jumps": solvers.Jumps([1.5], refill),
        "events": solvers.Event(below_half, direction=-1),
    }


def series_pulses():
    x, z = qc.PauliSum([1.0], ["X0"]), qc.PauliSum([0.5], ["Z0 Z1"])
    terms = [(qc.Piecewise([0.2, 0.8]), x), (qc.Piecewise([1.0, -1.0], [0.25]), z)]
    return qc.Circuit(2, [qc.Evolve(terms, 0.0, 1.0), qc.Evolve(x, 0.0, 0.4).inverse()])


def dense_solution(method):
    return solvers.solve(decay, 1.0, [0.0, 1.0], method=method, options=solvers.Options(dense=24))


def observed_solution():
    return solvers.solve(decay, jnp.ones(3), [0.0, 1.0], observe=lambda t, y, args: y.sum())


def sample_settings():
    state = solvers.SolverState(jnp.array(1.0), jnp.array(0.4), jnp.array(0.125), jumped=False)
    return {
        "args": solvers.PerSample({"weight": np.array([2.0, 3.0])}),
        "jumps": solvers.Jumps(solvers.PerSample([[1.0], [np.inf]]), refill),
        "options": solvers.Options(resume=state, sparsity=np.tri(3), progress=True),
    }


def references():
    """Functions and classes are pickled by name."""
    modules = adjoint, solvers, qc
    named = {(m.__name__, name): getattr(m, name) for m in modules for name in m.__all__}
    return named, functools.partial(qc.RX, 0.5), solvers.Status.STIFF, solvers.SolveError("why")


def energy(params, x):
    circuit = params["circuit"] + qc.RY(params["scale"][0] * x, wires=0)
    return qc.expval(circuit, qc.PauliSum([1.0], ["Z0"])) * len(params["scale"][1])


def torch_module():
    import adjoint.torch

    circuit = qc.Circuit(1, [qc.RX(np.float64(0.3), wires=0), qc.RY(0.2, wires=0).inverse()])
    return adjoint.torch.Module(energy, {"circuit": circuit, "scale": (np.float64(1.5), "ab")})


def layer_energy(params, x):
    layer, observable = params
    return qc.expval(qc.Circuit(1, qc.RY(layer(x), wires=0)), observable)


def equinox_module():
    import adjoint.torch

    layer = eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0))
    return adjoint.torch.Module(layer_energy, (layer, qc.PauliSum([2.0], ["Z0"])))


def device(seed=3):
    import pennylane as qml

    return qml.device("adjoint.qubit", wires=["a", "b"], seed=seed, c_dtype=np.complex64)


def small_circuit():
    return qc.Circuit(2, [qc.Rot(0.3, 1.1, 0.5, wires=0), qc.CRX(0.8, wires=[0, 1])])


def of_circuit(circuit):
    state = qc.state(circuit)
    return state, state.itemsize, circuit.angles, circuit.matrices, len(circuit)


def of_gate(gate):
    """Python's floats still leave the precision to a float32 neighbour."""
    return of_circuit(qc.Circuit(2, [qc.RY(np.float32(0.4), wires=1), gate]))


def of_observables(named):
    results = qc.measure(small_circuit(), [qc.Expval(named[name]) for name in sorted(named)])
    return results, (named["words"] @ named["words"]).coefficients


def of_measurements(asked):
    wide = qc.Circuit(3, [small_circuit(), qc.PauliX(wires=2)])
    return qc.measure(small_circuit(), asked[:6]), qc.measure(
        wide, asked[6:], key=jax.random.key(0)
    )


def of_solution(solution):
    stats, state = solution.stats, solution.state
    return (
        (solution.ts, solution.ys, solution.status, solution.ok, solution.reached),
        (solution.event_times, solution.event_indices, state.t, state.y, state.step),
        (stats.steps, stats.rejected, stats.evaluations, stats.events, stats.stiff),
    )


def of_dense(solution):
    return of_solution(solution), jax.jit(lambda t: _numbers(solution.evaluate(t)))(
        jnp.array([0.0, 0.33, 0.8, 1.0, 2.0])
    )


def of_settings(given):
    options = given["options"]
    solution = solvers.solve(decay, options.resume.y, [1.0, 2.0, 4.0], **given)
    return solution.event_times[0], solution.ys, options.max_step, options.anchors


def of_sample_settings(given):
    options = given["options"]
    return given["args"].tree, given["jumps"].times.tree, options.resume.jumped, options.progress


def of_references(stored):
    named, half_turn, status, error = stored
    now = references()[0]
    return (
        all(now[key] is export for key, export in named.items()),
        qc.Circuit(1, half_turn(wires=0)).angles,
        status is solvers.Status.STIFF,
        type(error) is solvers.SolveError and error.args == ("why",),
    )


def of_module(module):
    import torch

    value = module(torch.tensor(0.7, dtype=torch.float64))
    slopes = torch.autograd.grad(value, list(module.parameters()))
    return value.item(), [slope.numpy() for slope in slopes]


def of_device(device):
    import pennylane as qml

    tape = qml.tape.QuantumScript([qml.RX(0.4, "b")], [qml.state()])
    state = qml.execute([tape], device)[0]
    return state, state.itemsize


SINCE_0_1_0 = {
    "every_gate": (every_gate, of_circuit),
    "float32": (lambda: qc.hardware_efficient(np.full((1, 2, 2), 0.3, np.float32)), of_circuit),
    "python_floats": (small_circuit, of_gate),
    "gate": (lambda: qc.CRX(0.2, wires=[1, 0]), of_gate),
    "layer": (lambda: qc.layer(qc.RX, [0.1, 0.2], wires=[0, 1]), of_gate),
    "pulses": (pulses, of_circuit),
    "observables": (observables, of_observables),
    "measurements": (measurements, of_measurements),
    "tree_solution": (tree_solution, of_dense),
    "batch_solution": (batch_solution, of_dense),
    "stiff_solution": (stiff_solution, of_dense),
    "module_solution": (module_solution, of_dense),
    "plain_solution": (plain_solution, of_solution),
    "settings": (settings, of_settings),
    "references": (references, of_references),
    "backend_info": (qc.backend_info, lambda info: info.backend in ("native", "xla")),
    "torch_module": (torch_module, of_module),
    "equinox_module": (equinox_module, of_module),
    "device": (device, of_device),
}
SINCE_0_2_0 = {
    "series_pulses": (series_pulses, of_circuit),
    "density_matrix": (lambda: qc.DensityMatrix([1]), lambda m: qc.measure(small_circuit(), m)),
    "rosenbrock_solution": (lambda: dense_solution("stiff"), of_dense),
    "dop853_solution": (lambda: dense_solution("dop853"), of_dense),
    "observed_solution": (observed_solution, of_solution),
    "sample_settings": (sample_settings, of_sample_settings),
    "keyed_device": (lambda: device(jax.random.key(3)), of_device),
}
CASES = SINCE_0_1_0 | SINCE_0_2_0
NEEDS = {
    "equinox_module": "torch",
    "torch_module": "torch",
    "device": "pennylane",
    "keyed_device": "pennylane",
}


def _numbers(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if not isinstance(leaf, str)]


def results(name, value):
    """As one complex vector."""
    leaves = _numbers(CASES[name][1](value))
    return np.concatenate([np.ravel(leaf).astype(complex) for leaf in leaves])
