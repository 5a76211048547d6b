"""The hunt over the way a field is written, under default tolerances.

A form fixes the system, the spelling of its features, the precision, what is trained and how it is
solved. A draw picks the places, heights and widths of the features, and the units.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adjoint.solvers import BackwardProbe, Options, Status, solve

from . import quadrature, spellings
from .quadrature import SYSTEMS, Model
from .shapes import LAYERS, PULSES, SHARP
from .trials import Trial

FORMS, DRAWS = 84, 40

DEFAULT_RTOL = {"float64": 1e-7, "float32": 1e-4}

TOLERANCES = 300
"""The bound on each entry's error, in units of `rtol` times its size if nothing cancelled. A step
that straddles a layer underestimates its error: SciPy's RK45 can be over 100 `rtol` off here."""

RESOLVED = 1000
"""A feature that is narrower than this many rounding errors is beyond the precision."""

SOLVERS = [
    *({}, {}, {}, {"gradient": "forward"}, {}),
    *({"method": "stiff"}, {}, {"method": "dop853"}, {"batch": True}),
]
"""With 9 of these, 7 systems and 2 precisions, 126 forms in a row hold every combination."""

# A pulse may be 1e12 high, so a term is linear in each. No rule adds a kink at an unknown place.
_LINEAR = ["{} + {}", "{} - {}", "({}) * (1 + {})", "stack([{}, {}]).sum(0)"]
_NONLINEAR = ["sin({}) + {}", "({}) / sqrt(1 + ({}) ** 2)", "tanh({} - {})"]
_SPEEDS = ["1.5 + sin({})", "exp(tanh({}))", "2 / (2 + tanh({}))"]
_BOUNDED = {"friction": _SPEEDS, "tank": _SPEEDS, "front": _SPEEDS, "ball": ["tanh(2 * ({})) / 2"]}
"""What keeps `u` growing."""


class Form(NamedTuple):
    model: Model
    features: tuple[str, ...]
    """Their source."""
    dtype: str
    trained: tuple[str, ...]
    solver: dict


@functools.cache
def form_of(number):
    rng, solver = np.random.default_rng(number), SOLVERS[number % len(SOLVERS)]
    system = list(SYSTEMS)[number % len(SYSTEMS)]
    families = [["step"], ["step", "step", "ramp"], list(LAYERS), list(LAYERS)]
    if SYSTEMS[system][0] == "t":
        families += 3 * [list(PULSES)]
    kinds = [str(rng.choice(families[i])) for i in rng.choice(len(families), rng.integers(1, 4))]
    term, joins = "a", _LINEAR + _NONLINEAR * PULSES.keys().isdisjoint(kinds)
    for name in "bc"[: len(kinds) - 1]:
        term = rng.choice(joins).format(term, name)
    term = rng.choice(_BOUNDED.get(system, ["{}"])).format(term)
    kinds += ["step"] * (system == "tank")
    features = [spellings.write(rng, kind) for kind in kinds]
    # No solver can find a pulse inside a callback, and "stiff" needs second derivatives. Callbacks
    # are slow, so they are rare.
    if rng.random() < 0.08 and PULSES.keys().isdisjoint(kinds) and "method" not in solver:
        features[0] = f"on_host({kinds[0]!r})"
    trained = ["y0", *(name for name in ("places", "heights", "saves") if rng.random() < 0.65)]
    model, dtype = Model(system, tuple(kinds), term), list(DEFAULT_RTOL)[number % 2]
    return Form(model, tuple(features), dtype, tuple(trained), solver)


def describe(number):
    model, features, dtype, trained, solver = form_of(number)
    u, field = SYSTEMS[model.system]
    names = [*"abc"[: len(features) - 1], "full" if "full" in field else "abc"[len(features) - 1]]
    lines = [
        f"{model.system}, {dtype}, {solver or 'defaults'}, by {', '.join(trained)}",
        f"the field is {field}, with e = {model.term} and z = {u} - place",
        *(f"{name}: {source}" for name, source in zip(names, features, strict=True)),
    ]
    return "\n    ".join(lines)


def draw(rng, form):
    """The numbers that may be trained, the marks of `quadrature.solve`, and widths and units."""
    system, count, single = form.model.system, len(form.features), form.dtype == "float32"
    # The features and the first save come in any order, well apart. A tank is full after them.
    at = np.cumsum(np.append(0, rng.uniform(1, 3, count + 2)))
    at *= 2 / at[-1]
    rng.shuffle(at[1 : -2 if system == "tank" else -1])
    # Zero is special, both as a start and as a threshold.
    at -= rng.choice([0, at[2], rng.uniform(-1, 3)])
    free = rng.uniform(1.6, 2) if system == "ball" else rng.normal() * (rng.random() < 0.75)
    y0 = {"t": [free]}.get(SYSTEMS[system][0], [at[0], free][: 1 + (system in ("ball", "meter"))])
    heights = rng.uniform(0.2, 0.7, count) * rng.choice([-1, 0, 1], count, p=[0.46, 0.08, 0.46])
    widths = 10 ** -rng.uniform(0, 3.3 if single and rng.random() < 0.7 else 12, count)
    # A pulse that falls between two neighbouring times is not there in that precision. The edges
    # of a box are rounded to such times, which changes its area.
    least = [(kind in PULSES) + RESOLVED * (kind == "box") for kind in form.model.kinds]
    widths = np.maximum(widths, np.finfo(form.dtype).eps * abs(at).max() * np.array(least))
    # Of the time, and of each entry of the state. A quotient of two must fit in the precision.
    powers = rng.uniform(-15, 15, 1 + len(y0)) * (rng.random() < 0.6)
    if single:
        powers *= 15 / max(15, abs(powers[0]) + abs(powers[1:]).max())
    units = 10**powers * rng.choice([-1, 1], powers.size, p=[0.25, 0.75])
    p = {"y0": y0, "places": at[2:-1], "heights": heights}

    def rounded(x):
        return np.asarray(x, form.dtype).astype(float)

    return {k: rounded(x) for k, x in p.items()}, *map(rounded, (at[[0, 1, -1]], widths, units))


@functools.partial(jax.jit, static_argnums=0)
def _solved(number, p, t0, widths, units, weights):
    """The states, the gradient, and both passes' statuses. Only the solver sees the units."""
    model, sources, _, trained, solver = form_of(number)
    functions, (u, rates) = [spellings.read(source) for source in sources], SYSTEMS[model.system]
    second, *metres = units
    batch = solver.get("batch", False)

    def field(t, state, p):
        names = {name: x / metre for name, x, metre in zip("xy", state, metres, strict=False)}
        gaps = eval(u, names | {"t": t / second}) - p["places"]
        features = [f(z, w) for f, z, w in zip(functions, gaps, widths, strict=True)]
        names |= {"e": quadrature.term(model, features, p["heights"], jnp), "full": features[-1]}
        return [x * (m / second) for x, m in zip(eval(rates, names), metres, strict=True)]

    def loss(moved, probe):
        q = p | moved
        # A second sample, which the loss ignores, meets each feature at another step.
        y0 = [
            m * (x + jnp.array([0, 0.05]) if batch else x)
            for x, m in zip(q.pop("y0"), metres, strict=True)
        ]
        ts = second * jnp.append(t0, q.pop("saves"))
        given = {"max_steps": 10_000, "throw": False, "options": Options(probe=probe)}
        sol = solve(field, y0, ts, q, **given, **solver)
        ys = jnp.stack(
            [(x[0] if batch else x)[1:] / m for x, m in zip(sol.ys, metres, strict=True)], -1
        )
        return jnp.sum(weights * ys), (ys, jnp.max(sol.status))

    moved = {name: p[name] for name in trained}
    if solver.get("gradient") == "forward":
        gradient, (ys, status) = jax.jacfwd(loss, has_aux=True)(moved, None)
        return ys, gradient, status, 0
    probe = BackwardProbe((2,) * batch)
    (gradient, probe), (ys, status) = jax.grad(loss, (0, 1), has_aux=True)(moved, probe)
    return ys, gradient, status, jnp.max(probe.status)


def trial(number, seed):
    form, rng = form_of(number), np.random.default_rng([number, seed])
    p, marks, widths, units = draw(rng, form)
    exact = quadrature.solve(form.model, p, marks, widths)
    weights = rng.uniform(0.5, 1, exact.states.shape) * rng.choice([-1, 1], exact.states.shape)
    t0 = marks[0] * (SYSTEMS[form.model.system][0] == "t")
    given = p | {"saves": exact.saves}, t0, widths, units, weights
    with jax.enable_x64(form.dtype == "float64"):
        given = jax.tree.map(lambda x: np.asarray(x, form.dtype), given)
        ys, gradient, *statuses = jax.device_get(_solved(number, *given))

    # Each result is what was found, what is right, and its size if nothing cancelled.
    results = {"states": (ys, exact.states, np.maximum(1, abs(exact.states)))}
    for name in form.trained:
        terms = exact.jacobians[name] * weights
        size = np.maximum(abs(terms).sum((1, 2)), exact.swings[name])
        results[f"by {name}"] = gradient[name], terms.sum((1, 2)), size
    width = min([1, *(w for w, k in zip(widths, form.model.kinds, strict=True) if k not in SHARP)])
    rounding = np.finfo(form.dtype).eps * max(abs(marks).max(), abs(exact.saves).max())
    details = (
        f"    {given[0]}\n    t0 {t0}, widths {widths}, units {units}, weights {weights.ravel()}"
    )
    for name, (found, right, _) in results.items():
        details += f"\n    {name}: found {found.ravel()}, right {right.ravel()}"
    return judge(results, DEFAULT_RTOL[form.dtype], width / rounding, statuses)._replace(
        details=details
    )


def judge(results, rtol, roundings, statuses):
    """`roundings` is the width of the narrowest feature, in rounding errors of the time or state.

    Each rounding of the field's inputs changes an integral across that feature by up to its
    reciprocal. There are four: of the time, of the state, and of each in the field's own units.
    """
    bound, errors = TOLERANCES * rtol + 4 / max(roundings, RESOLVED), {}
    for name, (found, right, size) in results.items():
        assert np.isfinite(right).all()
        # A derivative may be zero, because its feature has no height. Its terms are of order 1.
        error = abs(found - right) / (bound * size + 20 * np.finfo(found.dtype).eps)
        errors[name] = np.max(error, where=~np.isnan(found), initial=0)
    reach = "resolvable" if roundings >= RESOLVED else "beyond the precision"
    worst = max(errors, key=errors.get)
    if errors[worst] > 1:
        what = "value" if errors["states"] > 1 else "gradient"
        return Trial(f"WRONG {what}, {reach}", errors[worst])
    if any(np.isnan(found).any() for found, _, _ in results.values()):
        passes = zip(("forward", "backward"), map(int, statuses), strict=True)
        failures = (f"{name} {Status(status).name}" for name, status in passes if status)
        return Trial(f"refused, {reach}", cause=next(failures, "no status"))
    return Trial("right", errors[worst])
