"""Noisy circuits and Lindblad evolution: `python -m benchmarks.open_systems [names]`."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import dynamiqs as dq
import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml

from adjoint import circuits as qc

from . import plain_jax, workloads
from .dynamics import couplings, loosest, on_each, ones, race, statevectors
from .harness import Row, check_agreement, show_seconds, table, time_in_turn, time_once
from .pennylane_device import hamiltonian_of

_RATES = np.array([0.01, 0.01])
_LOWER = np.array([[0.0, 1.0], [0.0, 0.0]])


def _noisy_energy(qubits: int, angles: jax.Array, rates: jax.Array) -> jax.Array:
    def noise(gate: qc.Gate) -> qc.Gate | None:
        if gate.name == "RZ":
            return qc.AmplitudeDamping(rates[0], wires=gate.wires)
        return (
            qc.DepolarizingChannel(rates[1], wires=gate.wires[1]) if gate.name == "CNOT" else None
        )

    layer = workloads.layered(qubits, 1)
    ideal = layer.circuit()
    gates = qc.repeat(
        lambda own: ideal.with_angles(own).with_noise(noise), angles.reshape(-1, 2 * qubits)
    )
    return qc.expval(qc.Circuit(qubits, gates), layer.observable())


def _on_default_mixed(workload: workloads.Workload) -> Callable[[], Any]:
    observable = hamiltonian_of(workload)

    @qml.qnode(qml.device("default.mixed", wires=workload.qubits), diff_method="backprop")
    def energy(angles: Any, rates: Any) -> Any:
        rest = iter(angles)
        for name, wires, has_angle in workload.gates:
            getattr(qml, name)(*[next(rest)] if has_angle else [], wires=wires)
            if name == "RZ":
                qml.AmplitudeDamping(rates[0], wires=wires)
            elif name == "CNOT":
                qml.DepolarizingChannel(rates[1], wires=wires[1])
        return qml.expval(observable)

    return functools.partial(qml.grad(energy), *map(qml.numpy.array, (workload.angles, _RATES)))


def noisy(qubits: int = 9) -> list[Row]:
    workload = workloads.layered(qubits)
    point = jnp.asarray(workload.angles), jnp.asarray(_RATES)

    def jitted(energy: Callable[..., jax.Array]) -> Callable[[], Any]:
        gradient = jax.value_and_grad(functools.partial(energy, qubits), (0, 1))
        return functools.partial(jax.jit(gradient), *point)

    field = {"ours": jitted(_noisy_energy)}
    first_call, found = time_once(field["ours"])
    for form, channel in plain_jax.CHANNEL_FORMS.items():
        field[form] = jitted(functools.partial(plain_jax.noisy_energy, channel))
        check_agreement(form, field[form](), found, 1e-9)
    seconds = time_in_turn(field, rounds=3)
    ours, (peer_seconds, expected) = seconds.pop("ours"), time_once(_on_default_mixed(workload))
    check_agreement("default.mixed", expected, found[1], 1e-9)
    start = f"{show_seconds(ours)} (first call {show_seconds(first_call)})"
    forms = "; ".join(f"{form} {show_seconds(own)}" for form, own in seconds.items())
    return [
        Row(
            "noisy-9, against default.mixed",
            peer_seconds / ours,
            "x",
            100,
            detail=f"{start}; {show_seconds(peer_seconds)}",
        ),
        Row("noisy-9, against plain JAX", min(seconds.values()) / ours, "x", 10, detail=forms),
    ]


def noisy_deep(qubits: int = 7) -> list[Row]:
    rows, energy = [], functools.partial(_noisy_energy, qubits)
    for layers, most in (200, 24), (2000, 32):
        point = jnp.asarray(workloads.layered(qubits, layers).angles), jnp.asarray(_RATES)
        value, gradient = jax.jit(energy), jax.jit(jax.value_and_grad(energy, (0, 1)))
        first_call, (_, slopes) = time_once(functools.partial(gradient, *point))
        step = 1e-6 * jnp.array([1.0, 0.0])
        difference = (value(point[0], point[1] + step) - value(point[0], point[1] - step)) / 2e-6
        check_agreement("A finite difference", difference, slopes[1][0], 1e-6)
        calls = {"value": value, "gradient": gradient}
        seconds = time_in_turn({k: functools.partial(fn, *point) for k, fn in calls.items()})
        detail = "; ".join(f"{name} {show_seconds(own)}" for name, own in seconds.items())
        name, held = f"noisy-deep, {layers} layers", statevectors(gradient, 2 * qubits, *point)
        rows += [
            Row(
                name, held, "density matrices", most, True, f"first call {show_seconds(first_call)}"
            ),
            Row(name, seconds["gradient"] / seconds["value"], "times the value", 5, True, detail),
        ]
    return rows


def _decaying(qubits: int, tolerance: float, p: jax.Array) -> jax.Array:
    terms = [ones(couplings(qubits)), (lambda t, a: a * jnp.sin(t), ones(on_each("X", qubits)))]
    decay = [(p[1], _LOWER, wire) for wire in range(qubits)]
    gate = qc.Evolve(terms, 0.0, 3.0, p[0], dissipators=decay, rtol=tolerance)
    return qc.expval(qc.Circuit(qubits, gate), ones(["Z0"]))


def _by_dynamiqs(qubits: int, method: Any, tolerance: float, p: jax.Array) -> jax.Array:
    def on(wire: int, operator: Any) -> Any:
        return dq.tensor(*(operator if own == wire else dq.eye(2) for own in range(qubits)))

    z, x = ([on(wire, make()) for wire in range(qubits)] for make in (dq.sigmaz, dq.sigmax))
    still = sum((a @ b for a, b in itertools.pairwise(z[1:])), z[0] @ z[1])
    result = dq.mesolve(
        still + dq.modulated(lambda t: p[0] * jnp.sin(t), sum(x[1:], x[0])),
        [jnp.sqrt(p[1]) * on(wire, dq.destroy(2)) for wire in range(qubits)],
        dq.fock_dm([2] * qubits, [0] * qubits),
        jnp.array([0.0, 3.0]),
        method=method(tolerance, tolerance),
        gradient=dq.gradient.BackwardCheckpointed(512),
        progress_meter=False,
    )
    return dq.expect(z[0], result.final_state).real


def lindblad(qubits: int = 6, error: float = 1e-6) -> list[Row]:
    point, ours = jnp.array([1.0, 0.1]), functools.partial(_decaying, qubits)
    expected = jax.jit(jax.grad(functools.partial(ours, 1e-12)))(point)
    peers = {
        f"dynamiqs {method.__name__}": functools.partial(_by_dynamiqs, qubits, method)
        for method in (dq.method.Tsit5, dq.method.Dopri8)
    }
    field = {
        name: loosest(fn, point, expected, error, 2) for name, fn in {"ours": ours, **peers}.items()
    }
    return [race("lindblad-6", field, 3)]


BENCHMARKS: dict[str, Callable[[], list[Row]]] = {
    "noisy-9": noisy,
    "noisy-deep": noisy_deep,
    "lindblad-6": lindblad,
}


def run(names: Iterable[str]) -> list[Row]:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        return [row for name in names for row in BENCHMARKS[name]()]


if __name__ == "__main__":
    print(table(run(sys.argv[1:] or BENCHMARKS)))
