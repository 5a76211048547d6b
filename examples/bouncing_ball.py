"""Aim a ball, with air drag, to land on a mark at its third bounce and at a given time.

Newton's method gets its Jacobian through all three impacts. Run with
`python -m examples.bouncing_ball`.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from adjoint import solvers

GRAVITY, DRAG, RESTITUTION = 9.81, 0.05, 0.8
MARK, MOMENT = 8.0, 3.0  # metres, seconds


def field(t, y, args):
    drag = DRAG * jnp.linalg.norm(y["velocity"]) * y["velocity"]
    return {"position": y["velocity"], "velocity": jnp.array([0, -GRAVITY]) - drag, "bounces": 0}


def height(t, y, args):
    return y["position"][1]


def bounce(t, y, args):
    velocity = y["velocity"] * jnp.array([1, -RESTITUTION])
    return {**y, "velocity": velocity, "bounces": y["bounces"] + 1}


def third_landing(t, y, args):
    return jnp.where(y["bounces"] >= 2, height(t, y, args), 1)


def throw(velocity, ts):
    # Events at one instant fire in the order given, so the stop comes before a third bounce.
    events = [solvers.Event(third_landing, direction=-1), solvers.Event(height, bounce, -1)]
    y0 = {"position": jnp.array([0, 1.0]), "velocity": velocity, "bounces": 0}
    return solvers.solve(field, y0, ts, events=events)


def miss(velocity):
    end = throw(velocity, [0, 20.0]).state
    error = jnp.stack([end.y["position"][0] - MARK, end.t - MOMENT])
    return error, error


def plot(velocities, path):
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, velocity in velocities.items():
        axes.plot(*throw(velocity, np.linspace(0, 4, 2000)).ys["position"].T, label=name)
    axes.plot(MARK, 0, "k^", clip_on=False, label=f"mark, due at {MOMENT:g} s")
    axes.set(xlabel="distance (m)", ylabel="height (m)", ylim=(0, None))
    axes.set_title("A throw aimed through three impacts")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out")):
    """Return the launch velocity."""
    velocity = guess = np.array([2.0, 1.0])
    with jax.enable_x64():
        linearised = jax.jit(jax.jacrev(miss, has_aux=True))
        for step in range(10):
            jacobian, error = map(np.asarray, linearised(velocity))
            print(f"Step {step}: off by {error[0]:+.1e} m and {error[1]:+.1e} s")
            if np.abs(error).max() < 1e-6:
                break
            velocity = velocity - np.linalg.solve(jacobian, error)
        else:
            sys.exit("Newton's method did not converge.")
        plot({"first guess": guess, "aimed": velocity}, out / "bouncing_ball.png")
    print(f"Throw at {velocity.round(4)} m/s. Plot: {out / 'bouncing_ball.png'}")
    return velocity


if __name__ == "__main__":
    main()
