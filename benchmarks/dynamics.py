"""Evolution and pulses: `python -m benchmarks.dynamics [names]`."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import diffrax
import dynamiqs as dq
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO
from scipy.sparse.linalg import expm_multiply

from adjoint import circuits as qc

from .harness import Row, check_agreement, show_seconds, table, time_in_turn, time_once

_PAULIS = {"X": [[0, 1], [1, 0]], "Y": [[0, -1j], [1j, 0]], "Z": [[1, 0], [0, -1]]}


def sparse_of(
    weights: Iterable[float], words: Iterable[str], qubits: int
) -> scipy.sparse.csr_array:
    def matrix(word: str) -> scipy.sparse.csr_array:
        letters = {int(factor[1:]): _PAULIS[factor[0]] for factor in word.split()}
        factors = (
            scipy.sparse.csr_array(np.array(letters.get(q, np.eye(2)))) for q in range(qubits)
        )
        return functools.reduce(functools.partial(scipy.sparse.kron, format="csr"), factors)

    return sum(weight * matrix(word) for weight, word in zip(weights, words, strict=True))


def on_each(letter: str, qubits: int) -> list[str]:
    return [f"{letter}{wire}" for wire in range(qubits)]


def couplings(qubits: int) -> list[str]:
    return [f"Z{a} Z{b}" for a, b in itertools.pairwise(range(qubits))]


def ones(words: list[str]) -> qc.PauliSum:
    return qc.PauliSum(np.ones(len(words)), words)


def statevectors(fn: Callable[..., Any], qubits: int, *args: Any) -> float:
    return fn.lower(*args).compile().memory_analysis().temp_size_in_bytes / (16 << qubits)


def race(label: str, field: dict[str, Callable[[], Any]], target: float) -> Row:
    seconds = time_in_turn(field, rounds=3)
    ours = seconds.pop("ours")
    detail = "; ".join(
        [show_seconds(ours), *(f"{n} {show_seconds(s)}" for n, s in seconds.items())]
    )
    return Row(label, min(seconds.values()) / ours, "x", target, detail=detail)


def loosest(
    fn: Callable[..., jax.Array], point: jax.Array, expected: jax.Array, error: float, digits: int
) -> Callable[[], Any]:
    """The gradient of `fn(tolerance, point)`, at the loosest tolerance from `10**-digits` down
    that keeps it within `error`."""
    for tolerance in 10.0 ** -np.arange(digits, 13):
        gradient = jax.jit(jax.value_and_grad(functools.partial(fn, float(tolerance))))
        if jnp.abs(gradient(point)[1] - expected).max() <= error * abs(expected).max():
            return functools.partial(gradient, point)
    raise AssertionError(f"{fn} is never accurate enough.")


def trotter(qubits: int = 14, steps: int = 400) -> list[Row]:
    z, pairs = ones(on_each("Z", qubits)), list(itertools.pairwise(range(qubits)))

    def step(angles: jax.Array) -> qc.Circuit:
        turns = qc.layer(qc.RX, angles[1], wires=range(qubits))
        return qc.Circuit(qubits, [qc.layer(qc.IsingZZ, angles[0], wires=pairs), turns])

    observed = jax.jit(
        jax.value_and_grad(lambda a: jnp.sum(qc.trajectory(step, a, qc.Expval(z)) ** 2))
    )
    final = jax.jit(
        jax.value_and_grad(lambda a: qc.expval(qc.Circuit(qubits, qc.repeat(step, a)), z) ** 2)
    )
    angles = jnp.tile(jnp.array([0.2, 0.14]), (steps, 1))
    field = {"observed": lambda: observed(angles), "final": lambda: final(angles)}
    for call in field.values():
        call()
    seconds = time_in_turn(field, rounds=3)
    detail = f"{show_seconds(seconds['observed'])} against {show_seconds(seconds['final'])}"
    ratio = seconds["observed"] / seconds["final"]
    return [
        Row("trotter-14, against one final measurement", ratio, "times", 1.5, True, detail),
        Row("trotter-14, memory", statevectors(observed, qubits, angles), "states", 8, True),
    ]


def quench(qubits: int = 14) -> list[Row]:
    words, z = couplings(qubits) + on_each("X", qubits), on_each("Z", qubits)
    weights = np.array([1.0] * (qubits - 1) + [0.7] * qubits)
    generator, measured = (
        -2j * sparse_of(weights, words, qubits),
        sparse_of(np.ones(qubits), z, qubits),
    )
    start = np.eye(1, 2**qubits, dtype=complex)[0]

    def by_scipy() -> float:
        state = expm_multiply(generator, start, traceA=0)
        return np.vdot(state, measured @ state).real

    @jax.jit
    @jax.value_and_grad
    def ours(weights: jax.Array) -> jax.Array:
        return qc.expval(qc.Circuit(qubits, qc.Evolve(qc.PauliSum(weights, words), 0, 2)), ones(z))

    check_agreement("SciPy", by_scipy(), ours(weights)[0], 1e-8)
    return [race("quench-14", {"ours": lambda: ours(weights), "SciPy's value": by_scipy}, 10)]


def _grape(amplitudes: jax.Array) -> jax.Array:
    words = on_each("X", 3) + on_each("Y", 3)
    drives = [(qc.Piecewise(row), ones([w])) for row, w in zip(amplitudes, words, strict=True)]
    circuit = qc.Circuit(3, qc.Evolve([ones(couplings(3)), *drives], 0.0, 10.0))
    return 1 - qc.probs(circuit)[-1]


def grape() -> list[Row]:
    drift = sparse_of([1, 1], couplings(3), 3).toarray() + 0j
    drives = np.array([sparse_of([1], [w], 3).toarray() for w in on_each("X", 3) + on_each("Y", 3)])
    start = np.eye(8, dtype=complex)[0]

    def by_expm(batched: bool, amplitudes: jax.Array) -> jax.Array:
        exponents = -0.05j * (drift[None] + jnp.einsum("ks,kij->sij", amplitudes, drives))
        expm = jax.scipy.linalg.expm
        steps = jax.vmap(expm)(exponents) if batched else exponents
        state, _ = jax.lax.scan(lambda y, u: ((u if batched else expm(u)) @ y, None), start, steps)
        return 1 - abs(state[-1]) ** 2

    def by_dynamiqs(amplitudes: jax.Array) -> jax.Array:
        edges = jnp.linspace(0, 10, 201)
        terms = (dq.pwc(edges, row, drive) for row, drive in zip(amplitudes, drives, strict=True))
        result = dq.sesolve(
            sum(terms, dq.constant(drift)),
            start[:, None],
            edges[::200],
            method=dq.method.Expm(),
            progress_meter=False,
        )
        return 1 - abs(result.final_state.to_jax()[-1, 0]) ** 2

    rng, rows = np.random.default_rng(0), []
    for slices in 2000, 200:
        jax.clear_caches()
        amplitudes = jnp.asarray(rng.normal(size=(6, slices)))
        ours = functools.partial(jax.jit(jax.value_and_grad(_grape)), amplitudes)
        seconds, expected = time_once(ours)
        rows.append(Row(f"grape-3, first gradient of {slices} slices", seconds, "s", 3, True))
    peers = {
        "expm in a scan": functools.partial(by_expm, False),
        "batched expm": functools.partial(by_expm, True),
        "dynamiqs": by_dynamiqs,
    }
    field = {
        n: functools.partial(jax.jit(jax.value_and_grad(f)), amplitudes) for n, f in peers.items()
    }
    for name, call in field.items():
        check_agreement(name, call()[1], expected[1], 1e-7)
    return [race("grape-3", {"ours": ours, **field}, 3), *rows]


def _drive(t: jax.Array, harmonics: jax.Array) -> jax.Array:
    return harmonics @ jnp.sin(jnp.arange(1, 5) * jnp.pi * t / 2)


def _driven(qubits: int, pulses: int, tolerance: float, harmonics: jax.Array) -> jax.Array:
    terms = [ones(couplings(qubits)), (_drive, ones(on_each("X", qubits)))]
    gates = [qc.Evolve(terms, 0.0, 2.0, harmonics, rtol=tolerance * 2**k) for k in range(pulses)]
    return qc.expval(qc.Circuit(qubits, gates), ones(on_each("Z", qubits)))


def drive(qubits: int = 12, error: float = 1e-6) -> list[Row]:
    harmonics, start = jnp.array([1.0, 0.4, -0.3, 0.2]), np.eye(1, 2**qubits, dtype=complex)[0]
    coupling, field, z = (
        sparse_of(np.ones(len(words)), words, qubits)
        for words in (couplings(qubits), on_each("X", qubits), on_each("Z", qubits))
    )

    def loss(state: jax.Array) -> jax.Array:
        return jnp.sum(z.diagonal() * (state.real**2 + state.imag**2))

    def by_diffrax(solver: Any, tolerance: float, harmonics: jax.Array) -> jax.Array:
        flips = BCOO.from_scipy_sparse(field)

        def slope(t: jax.Array, y: jax.Array, p: jax.Array) -> jax.Array:
            image = coupling.diagonal()[:, None] * y + _drive(t, p) * (flips @ y)
            return jnp.stack([image[:, 1], -image[:, 0]], axis=1)

        y = diffrax.diffeqsolve(
            diffrax.ODETerm(slope), solver, 0, 2, None, start.view(float).reshape(-1, 2), harmonics,
            stepsize_controller=diffrax.PIDController(tolerance, tolerance),
            adjoint=diffrax.RecursiveCheckpointAdjoint(512),
        ).ys[0]  # fmt: skip
        return loss(y[:, 0] + 1j * y[:, 1])

    def by_dynamiqs(method: Any, tolerance: float, harmonics: jax.Array) -> jax.Array:
        offsets = [sign << bit for bit in range(qubits) for sign in (1, -1)]
        flips = dq.sparsedia_from_dict({k: field.diagonal(k) + 0j for k in offsets})
        still = dq.sparsedia_from_dict({0: coupling.diagonal() + 0j})
        result = dq.sesolve(
            still + dq.modulated(lambda t: _drive(t, harmonics), flips),
            start[:, None],
            jnp.array([0.0, 2.0]),
            method=method(tolerance, tolerance),
            gradient=dq.gradient.BackwardCheckpointed(512),
            progress_meter=False,
        )
        return loss(result.final_state.to_jax()[:, 0])

    ours = functools.partial(_driven, qubits, 1)
    expected = jax.grad(functools.partial(ours, 1e-12))(harmonics)
    peers = {
        "diffrax Dopri8": functools.partial(by_diffrax, diffrax.Dopri8()),
        "dynamiqs Dopri8": functools.partial(by_dynamiqs, dq.method.Dopri8),
    }
    calls = {
        n: loosest(f, harmonics, expected, error, 6) for n, f in {"ours": ours, **peers}.items()
    }
    return [race("drive-12", calls, 3)]


def pulse_memory() -> list[Row]:
    rows = []
    for pulses in 1, 4:
        gradient = jax.jit(jax.value_and_grad(functools.partial(_driven, 14, pulses, 1e-8)))
        held = statevectors(gradient, 14, jnp.ones(4))
        rows.append(Row(f"{pulses} smooth pulses on 14 qubits", held, "states", 24, True))
    return rows


def sparse(qubits: int = 16) -> list[Row]:
    words = couplings(qubits) + on_each("X", qubits) + on_each("Y", qubits)
    matrix = sparse_of(np.ones(len(words)), words, qubits)
    state = np.exp(1j * np.arange(2**qubits) ** 2.0) / 2 ** (qubits / 2)
    observable, circuit = qc.SparseHamiltonian(matrix), qc.Circuit(qubits)
    ours = functools.partial(
        jax.jit(lambda y: qc.expval(circuit, observable, initial_state=y)), jnp.asarray(state)
    )
    field = {"ours": ours, "SciPy's product": lambda: np.sum(state.conj() * (matrix @ state)).real}
    check_agreement("SciPy", *(call() for call in field.values()), 1e-9)
    return [race("sparse-16", field, 0.5)]


BENCHMARKS: dict[str, Callable[[], list[Row]]] = {
    "trotter-14": trotter,
    "quench-14": quench,
    "grape-3": grape,
    "drive-12": drive,
    "pulse-memory": pulse_memory,
    "sparse-16": sparse,
}


def run(names: Iterable[str]) -> list[Row]:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        return [row for name in names for row in BENCHMARKS[name]()]


if __name__ == "__main__":
    print(table(run(sys.argv[1:] or BENCHMARKS)))
