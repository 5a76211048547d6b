"""Learn the density of two moons with a continuous normalising flow.

A point and its log-density move together: the second changes by the field's divergence. Run with
`python -m examples.normalising_flow`.
"""

import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from tqdm import trange

from adjoint import solvers

BATCH, REACH = 128, 3.0


def moons(count, seed):
    points = make_moons(count, noise=0.08, random_state=seed)[0]
    return np.float32((points - [0.5, 0.25]) / [0.87, 0.5])


def field(t, state, network):
    def velocity(x):
        return network(jnp.append(x, t))

    value, along = jax.linearize(velocity, state[0])
    return value, jnp.trace(jax.vmap(along)(jnp.eye(2, dtype=value.dtype)))


def carry(network, points, ts):
    state = points, jnp.zeros(len(points), points.dtype)
    moved, volume = solvers.solve(field, state, ts, network, batch=True, rtol=1e-3, atol=1e-3).ys
    return moved[:, -1], volume[:, -1]


def log_density(network, points):
    """The data lie at time 0, and a standard normal at time 1."""
    latent, volume = carry(network, points, [0, 1])
    return volume + jax.scipy.stats.norm.logpdf(latent).sum(1)


def train(steps):
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    )

    @eqx.filter_jit
    def update(network, state, points):
        value, gradient = eqx.filter_value_and_grad(lambda n: -log_density(n, points).mean())(
            network
        )
        change, state = optimiser.update(gradient, state)
        return eqx.apply_updates(network, change), state, value

    network = eqx.nn.MLP(3, 2, 32, 2, jnp.tanh, dtype=jnp.float32, key=jax.random.key(0))
    state = optimiser.init(eqx.filter(network, eqx.is_array))
    for step in (bar := trange(steps, desc="normalising flow")):
        network, state, value = update(network, state, moons(BATCH, step))
        bar.set_postfix(nats=f"{value:.3f}", refresh=False)
    return network


def plot(points, density, samples, path):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    panels[0].plot(*points.T, ".", markersize=2)
    panels[1].imshow(density, origin="lower", extent=[-REACH, REACH] * 2, cmap="Blues")
    panels[2].plot(*samples.T, ".", markersize=2)
    for axes, title in zip(panels, ["Held-out data", "Learnt density", "Samples"], strict=True):
        axes.set(title=title, aspect="equal", xlim=(-REACH, REACH), ylim=(-REACH, REACH))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out"), steps=300):
    """Return the gain in nats over a standard normal on held-out data, and the total mass."""
    network, held = train(steps), moons(1000, steps)
    axis = np.linspace(-REACH, REACH, 80, dtype=np.float32)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    logs = np.asarray(eqx.filter_jit(log_density)(network, np.concatenate([held, grid])))
    density = np.exp(logs[len(held) :]).reshape(len(axis), -1)
    gain = np.mean(logs[: len(held)] + np.sum(held**2, 1) / 2) + np.log(2 * np.pi)
    mass = density.sum() * (axis[1] - axis[0]) ** 2

    noise = np.random.default_rng(0).standard_normal(held.shape, np.float32)
    samples, _ = eqx.filter_jit(carry)(network, noise, [1, 0])
    plot(held, density, samples, out / "normalising_flow.png")
    print(f"{gain:.3f} nats better than a normal; mass {mass:.3f} within the plot.")
    print(f"Plot: {out / 'normalising_flow.png'}")
    if not gain > 0.1:
        sys.exit("The flow learnt nothing.")
    return gain, mass


if __name__ == "__main__":
    main()
