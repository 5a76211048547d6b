"""Learn the drift of a hidden noisy process from sparse, noisy measurements.

The model is a latent SDE (Li, Wong, Chen and Duvenaud, AISTATS 2020). A second drift, which sees
the measurements, steers each path through them, and pays for that by Girsanov's formula. The data
are simulated from a double well. Run with `python -m examples.latent_sde`.
"""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import trange

from adjoint import solvers

SPACING, STEP, SIGMA, NOISE = 0.25, 0.025, 0.7, 0.15
TIMES = SPACING * np.arange(13)


def double_well(x):
    return 2 * (x - x**3)


def simulate(key, count):
    start, path, noise = jax.random.split(key, 3)
    fns = lambda t, x, _: double_well(x), lambda t, x, _: SIGMA
    x0 = jax.random.uniform(start, (count,), minval=-1.7, maxval=1.7)
    xs = solvers.solve_sde(*fns, x0, TIMES, path, step=STEP / 5, batch=True).ys
    return xs, xs + NOISE * jax.random.normal(noise, xs.shape)


class Model(eqx.Module):
    prior: eqx.nn.MLP
    steering: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key)
        self.prior = eqx.nn.MLP("scalar", "scalar", 32, 1, jnp.tanh, key=keys[0])
        self.steering = eqx.nn.MLP(3, "scalar", 32, 1, jnp.tanh, key=keys[1])


def drift(t, y, args):
    model, seen = args
    following = jnp.floor((t + STEP / 2) / SPACING).astype(int) + 1
    left, gap = following * SPACING - t, seen[following] - y["x"]
    pull = gap / (left + (NOISE / SIGMA) ** 2)  # as in a Brownian bridge
    steered = pull + model.steering(jnp.stack([y["x"], gap, left / SPACING]))
    return {"x": steered, "cost": ((steered - model.prior(y["x"])) / SIGMA) ** 2 / 2}


def paths(model, seen, key, ts):
    """One through each row of measurements."""
    start, path = jax.random.split(key)
    x0 = seen[:, 0] + NOISE * jax.random.normal(start, seen[:, 0].shape)
    given = {"x": x0, "cost": 0 * x0}, ts, path, (model, solvers.PerSample(seen))
    noise = {"x": SIGMA, "cost": 0.0}
    return solvers.solve_sde(drift, lambda *_: noise, *given, step=STEP, batch=True).ys


def loss(model, seen, key):
    """Minus the evidence lower bound, but for a constant."""
    ys = paths(model, seen, key, TIMES)
    return jnp.mean(jnp.sum((ys["x"] - seen) ** 2, 1) / (2 * NOISE**2) + ys["cost"][:, -1])


def plot(model, seen, grid, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    ts = np.linspace(0, TIMES[-1], 121)
    drawn = paths(model, jnp.tile(seen, (30, 1)), jax.random.key(2), ts)["x"]
    left.plot(ts, drawn.T, color="tab:blue", alpha=0.2)
    left.plot(TIMES, seen, "ko")
    left.set(xlabel="time", ylabel="x", title="Paths through one series of measurements")
    right.plot(grid, double_well(grid), "k:", label="true")
    right.plot(grid, jax.vmap(model.prior)(grid), label="learned")
    right.set(xlabel="x", title="The drift")
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out"), steps=1000):
    """Return the error of the learned drift, relative to the true one."""
    hidden, seen = simulate(jax.random.key(0), 1024)
    model, optimiser = (
        Model(jax.random.key(1)),
        optax.adam(optax.cosine_decay_schedule(0.05, steps)),
    )
    state = optimiser.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def train(model, state, key):
        choice, path = jax.random.split(key)
        gradient = eqx.filter_grad(loss)(model, jax.random.choice(choice, seen, (64,)), path)
        updates, state = optimiser.update(gradient, state)
        return eqx.apply_updates(model, updates), state

    for i in trange(steps):
        model, state = train(model, state, jax.random.key(10 + i))
    grid = jnp.linspace(-1.5, 1.5, 101, dtype=seen.dtype)
    miss = jax.vmap(model.prior)(grid) - double_well(grid)
    error = float(jnp.linalg.norm(miss) / jnp.linalg.norm(double_well(grid)))
    plot(model, seen[jnp.argmax(hidden.std(1))], grid, out / "latent_sde.png")
    print(f"The drift is within {error:.0%} of the true one. Plot: {out / 'latent_sde.png'}")
    return error


if __name__ == "__main__":
    main()
