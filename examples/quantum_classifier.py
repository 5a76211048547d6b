"""Tell malignant tumours from benign ones with a circuit of 6 qubits, a whole batch at a time.

The data is the Breast Cancer Wisconsin (Diagnostic) set of Wolberg, Street and Mangasarian, as
scikit-learn ships it. Run with `python -m examples.quantum_classifier`.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm import trange

from adjoint import circuits as qc

WIRES, LAYERS = range(6), 3
RING = [(wire, (wire + 1) % len(WIRES)) for wire in WIRES]
READOUT = [f"Z{wire}" for wire in WIRES]
LEAST_ACCURACY = 0.9


def load():
    """Training and test sets. The 30 measurements become an angle for each wire."""
    x, y = load_breast_cancer(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=0)
    reduce = make_pipeline(StandardScaler(), PCA(len(WIRES))).fit(x)
    return (reduce.transform(x) / 5, y), (reduce.transform(x_test) / 5, y_test)


def logit(model, features):
    """For one tumour. Every layer loads the features again."""

    def one_layer(angles):
        return [
            qc.layer(qc.RY, features, wires=WIRES),
            qc.layer(qc.Rot, angles, wires=WIRES),
            qc.layer(qc.CZ, wires=RING),
        ]

    circuit = qc.Circuit(len(WIRES), [qc.repeat(one_layer, model["angles"])])
    return qc.expval(circuit, qc.PauliSum(model["readout"], READOUT) + model["bias"])


logits = jax.jit(jax.vmap(logit, in_axes=(None, 0)))


def train(data, steps):
    optimiser = optax.adam(0.05)

    def loss(model):
        return optax.sigmoid_binary_cross_entropy(logits(model, data[0]), data[1]).mean()

    @jax.jit
    def step(model, memory):
        value, gradient = jax.value_and_grad(loss)(model)
        updates, memory = optimiser.update(gradient, memory)
        return optax.apply_updates(model, updates), memory, value

    model = {
        "angles": 0.3 * jax.random.normal(jax.random.key(0), (LAYERS, len(WIRES), 3)),
        "readout": jnp.ones(len(WIRES)),
        "bias": jnp.zeros(()),
    }
    memory, losses = optimiser.init(model), []
    for _ in trange(steps, desc="classifier"):
        model, memory, value = step(model, memory)
        losses.append(float(value))
    return model, losses


def plot(losses, scores, labels, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(losses)
    left.set(xlabel="Adam step", ylabel="cross-entropy", title="Training", ylim=(0, None))
    groups, names = [scores[labels == label] for label in (0, 1)], ["malignant", "benign"]
    right.hist(groups, 24, stacked=True, label=names, color=["C1", "C0"])
    right.axvline(0, color="gray", linestyle="--")
    right.set(xlabel="the circuit's logit", ylabel="tumours", title="Held-out tumours")
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(out=Path("out"), steps=150):
    """Return the accuracy on held-out data, or exit with an error if it is poor."""
    data, (features, labels) = load()
    model, losses = train(data, steps)
    scores = np.asarray(logits(model, features))
    accuracy = np.mean((scores > 0) == labels)
    baseline = make_pipeline(StandardScaler(), LogisticRegression()).fit(*data)
    plot(losses, scores, labels, out / "quantum_classifier.png")
    print(f"Accuracy on {len(labels)} held-out tumours: {accuracy:.1%}")
    print(f"Logistic regression on the same features: {baseline.score(features, labels):.1%}")
    print(f"Plot: {out / 'quantum_classifier.png'}")
    if accuracy < LEAST_ACCURACY:
        sys.exit(f"The accuracy is below {LEAST_ACCURACY:.0%}.")
    return accuracy


if __name__ == "__main__":
    main()
