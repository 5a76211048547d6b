"""Ensembles, and fields that people train: `python -m benchmarks.training [names]`."""

import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

from adjoint import solvers

from .harness import Row, table
from .ode_race import Contender, jitted, ours, race, with_diffrax
from .ode_workloads import lotka_volterra, robertson_rates


class Contest(NamedTuple):
    contenders: dict[str, Contender]
    error: float
    target: float
    tightest: float


def _peer(
    field: Callable, solver: Any, y0: Any, ts: Any, parameters: Any, axes: Any = None, **given: Any
) -> Contender:
    """`axes` are those of a `vmap` over the state and the parameters."""
    read = given.pop("read", lambda ys: ys)

    def states(p: Any, tolerance: float) -> jax.Array:
        def one(y0: Any, p: Any) -> jax.Array:
            return with_diffrax(field, solver, y0, ts, p, rtol=tolerance, atol=tolerance, **given)

        return read((jax.vmap(one, axes) if axes else one)(y0, p))

    return jitted(states, parameters)


def _explicit_peers(*problem: Any, **given: Any) -> dict[str, Contender]:
    field, *rest = problem
    return {
        f"diffrax {type(solver).__name__}": _peer(field, solver, *rest, **given)
        for solver in (diffrax.Tsit5(), diffrax.Dopri5())
    }


def _scattered(values: list[float], samples: int) -> np.ndarray:
    return values * np.random.default_rng(0).uniform(0.8, 1.2, (samples, len(values)))


def predator_ensemble(samples: int) -> tuple[Any, ...]:
    """The field, the first states, the times and the parameters."""
    rates = _scattered([1.5, 1, 3, 1], samples)
    return lotka_volterra, np.ones((samples, 2)), np.linspace(0, 10, 11), rates


def robertson_ensemble(samples: int) -> tuple[Any, ...]:
    def field(t: jax.Array, y: jax.Array, p: jax.Array) -> jax.Array:
        return robertson_rates(jnp.stack, jnp.exp, y, p)

    y0, ts = np.tile(np.eye(3)[0], (samples, 1)), np.r_[0, np.logspace(-3, 5, 15)]
    return field, y0, ts, np.log(_scattered([0.04, 3e7, 1e4], samples))


def ensemble(samples: int = 1024) -> Contest:
    problem = predator_ensemble(samples)
    peers = _explicit_peers(*problem, axes=(0, 0), checkpoints=160)
    return Contest(ours(*problem, batch=True, args=solvers.PerSample) | peers, 1e-5, 6, 1e-9)


def stiff_ensemble(samples: int = 1024) -> Contest:
    field, *problem = robertson_ensemble(samples)
    control = {"pcoeff": 0.3, "icoeff": 0.4, "checkpoints": 256}
    peer = _peer(field, diffrax.Kvaerno5(), *problem, (0, 0), **control)
    own = ours(field, *problem, batch=True, args=solvers.PerSample, method="stiff")
    return Contest(own | {"diffrax Kvaerno5": peer}, 1e-5, 8, 1e-9)


def lagrangian() -> Contest:
    """A kinetic term keeps the network's mass matrix away from singular."""
    rng = np.random.default_rng(0)
    layers = [
        (rng.normal(size=(m, n)) / m**0.5, np.zeros(n))
        for m, n in itertools.pairwise([4, 32, 32, 1])
    ]

    def energy(q: jax.Array, v: jax.Array, layers: Any) -> jax.Array:
        x = jnp.concatenate([q, v])
        for weights, bias in layers[:-1]:
            x = jax.nn.softplus(x @ weights + bias)
        return (v @ v - q @ q) / 2 + (x @ layers[-1][0] + layers[-1][1])[0]

    def field(t: jax.Array, y: jax.Array, layers: Any) -> jax.Array:
        at = y[:2], y[2:], layers
        coupling = jax.jacfwd(jax.grad(energy, 1), 0)(*at)
        force = jax.grad(energy, 0)(*at) - coupling @ y[2:]
        return jnp.concatenate([y[2:], jnp.linalg.solve(jax.hessian(energy, 1)(*at), force)])

    problem = field, rng.normal(size=(16, 4)), np.linspace(0, 2, 10), layers
    peers = _explicit_peers(*problem, axes=(0, None), checkpoints=32)
    return Contest(ours(*problem, batch=True) | peers, 1e-4, 1.3, 1e-9)


def transmon() -> Contest:
    lower = np.diag(np.sqrt([1.0, 2.0]), 1).astype(complex)
    number = lower.T @ lower

    def field(t: jax.Array, rho: jax.Array, amplitudes: jax.Array) -> jax.Array:
        envelope = jnp.exp(-(((t - 5) / 2) ** 2))
        drive = (amplitudes[0] + 1j * amplitudes[1] * (t - 5) / 2) * envelope * lower
        hamiltonian = -0.6 * number @ (number - np.eye(3)) + drive + drive.conj().T
        decay = lower @ rho @ lower.T - (number @ rho + rho @ number) / 2
        return -1j * (hamiltonian @ rho - rho @ hamiltonian) + 0.02 * decay

    def population(rhos: jax.Array) -> jax.Array:
        return rhos[-1, 1, 1].real

    problem = field, np.diag([1, 0, 0j]), np.array([0.0, 10]), np.array([0.35, 0.1])
    peers = _explicit_peers(*problem, read=population, checkpoints=128)
    return Contest(ours(*problem, read=population) | peers, 1e-6, 1.3, 1e-11)


def conv_relu() -> Contest:
    rng = np.random.default_rng(0)
    layers = [
        tuple(map(np.float32, (rng.normal(size=(3, 3, 8, 8)) / 72**0.5, np.ones(8), np.zeros(8))))
        for _ in range(2)
    ]

    def field(t: jax.Array, x: jax.Array, layers: Any) -> jax.Array:
        for weights, scale, shift in layers:
            groups = jax.nn.standardize(x.reshape(8, 64, 4, 2), axis=(1, 3))
            x = jax.nn.relu(groups.reshape(x.shape) * scale + shift)
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(x, weights, (1, 1), "SAME", dimension_numbers=layout)
        return x

    problem = field, np.float32(rng.normal(size=(8, 8, 8, 8))), np.float32([0, 1]), layers
    return Contest(ours(*problem) | _explicit_peers(*problem, checkpoints=128), 2e-2, 1, 1e-8)


BENCHMARKS: dict[str, Callable[[], Contest]] = {
    "ensemble": ensemble,
    "stiff-ensemble": stiff_ensemble,
    "lagrangian": lagrangian,
    "transmon": transmon,
    "conv-relu": conv_relu,
}


def run(names: Iterable[str]) -> list[Row]:
    rows = []
    for name in names:
        with jax.enable_x64(name != "conv-relu"):
            rows += race(name, *BENCHMARKS[name]())
    return rows


if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        print(table(run([name])), flush=True)
