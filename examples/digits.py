"""Classify scikit-learn's digits with a neural ODE, trained with Equinox and Optax.

Each image is the first state of one sample, and takes its own steps. Run with
`python -m examples.digits`.
"""

import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

from adjoint import solvers

BATCH = 64


class Classifier(eqx.Module):
    field: eqx.nn.MLP
    head: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.field = eqx.nn.MLP(64, 64, 96, 1, jnp.tanh, dtype=jnp.float32, key=first)
        self.head = eqx.nn.Linear(64, 10, dtype=jnp.float32, key=second)

    def __call__(self, images):
        sol = solvers.solve(
            lambda t, y, field: field(y),
            images,
            [0, 1],
            self.field,
            batch=True,
            rtol=1e-3,
            atol=1e-3,
        )
        return jax.vmap(self.head)(sol.ys[:, -1])


def train(images, labels, steps):
    optimiser = optax.adamw(optax.cosine_decay_schedule(5e-3, steps), weight_decay=0.05)

    @eqx.filter_jit
    def update(model, state, images, labels):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

        value, gradient = eqx.filter_value_and_grad(loss)(model)
        change, state = optimiser.update(gradient, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, change), state, value

    model, rng, losses = Classifier(jax.random.key(0)), np.random.default_rng(0), []
    state = optimiser.init(eqx.filter(model, eqx.is_array))
    for _ in (bar := trange(steps, desc="digits")):
        rows = rng.choice(len(images), BATCH, replace=False)
        model, state, value = update(model, state, images[rows], labels[rows])
        losses.append(float(value))
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return model, losses


def plot(losses, labels, guesses, path):
    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.semilogy(losses)
    left.set(xlabel="step", ylabel="cross-entropy of the batch", title="Training")
    counts = np.histogram2d(labels, guesses, np.arange(11))[0].astype(int)
    right.imshow(counts, cmap="Blues")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if row == column else "black"
        right.text(column, row, count or "", ha="center", va="center", color=colour)
    right.set(xlabel="predicted", ylabel="true", xticks=range(10), yticks=range(10))
    right.set_title(f"Held-out images: {np.mean(labels == guesses):.1%} right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out"), steps=500):
    """Return the accuracy on a quarter of the images, held out from training."""
    images, labels = load_digits(return_X_y=True)
    images, held_images, labels, held_labels = train_test_split(
        np.float32(images / 16), labels, random_state=0, stratify=labels
    )
    model, losses = train(images, labels, steps)
    guesses = np.asarray(eqx.filter_jit(model)(held_images).argmax(1))
    plot(losses, held_labels, guesses, out / "digits.png")
    accuracy = np.mean(guesses == held_labels)
    print(f"Held-out accuracy {accuracy:.1%}. Plot: {out / 'digits.png'}")
    if accuracy < 0.9:
        sys.exit("The classifier did not reach 90%.")
    return accuracy


if __name__ == "__main__":
    main()
