"""Seeded closed reaction networks, whose steady states follow from detailed balance."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

SPECIES, REACTIONS = 6, 4


def field(t, y, network):
    """Mass action, for reactions of up to two molecules on each side."""
    left, right, rates = network
    amounts = jnp.append(y, 1)
    flux = rates[0] * amounts[left].prod(1) - rates[1] * amounts[right].prod(1)
    return flux @ stoichiometry(left, right).astype(y.dtype)


def stoichiometry(left, right):
    return jax.nn.one_hot(right, SPECIES).sum(1) - jax.nn.one_hot(left, SPECIES).sum(1)


def draw(seed, decades):
    """The first state and the network. The reactions are independent, so each comes to rest."""
    rng = np.random.default_rng(seed)
    while True:
        left, right = rng.integers(0, [SPECIES, 2 * SPECIES], (2, REACTIONS, 2)).clip(0, SPECIES)
        if np.linalg.matrix_rank(stoichiometry(left, right)) == REACTIONS:
            speeds = 10 ** rng.uniform(-decades, decades, REACTIONS)
            rates = speeds[None] * 10 ** rng.uniform(-1, 1, (2, REACTIONS))
            return rng.uniform(0.2, 2, SPECIES), (left, right, rates)


def exact(y0, network):
    """The steady state, and its derivatives in `y0` and in the logarithms of the rates."""
    left, right, rates = network
    changes = np.array(stoichiometry(left, right), float)
    laws, logs = scipy.linalg.null_space(changes).T, np.log(y0)
    for _ in range(200):
        y = np.exp(logs)
        matrix = np.vstack([changes, laws * y[None]])
        wanted = np.concatenate([np.log(rates[0] / rates[1]) - changes @ logs, laws @ (y0 - y)])
        step = np.linalg.solve(matrix, wanted)
        logs += step / max(1, np.abs(step).max())
    inverse = y[:, None] * np.linalg.inv(matrix)
    of_rates = np.stack([inverse[:, :REACTIONS], -inverse[:, :REACTIONS]], 1)
    return y, inverse[:, REACTIONS:] @ laws, of_rates
