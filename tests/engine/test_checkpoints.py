import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import Chain, sweep
from adjoint._engine.combinators import Checkpointed
from adjoint._engine.observe import Observe
from adjoint._engine.schedules import Binomial, Multilevel, schedule_for
from adjoint._tracing.closures import hoist

from .segments import Step

MOST = 130


def visits(schedule):
    """The state at each visit, where a state is a hash of the steps that made it."""

    def advance(number, y):
        return (31 * y + number + 1) % 1_000_003

    _, _, kept = schedule.forward(lambda i, y, _: (advance(i, y), None), jnp.int32(7), None)

    def visit(number, y, carry):
        return carry[0] + 1, carry[1].at[carry[0]].set(jnp.stack([number, y]))

    return schedule.backward(advance, visit, kept, (0, jnp.zeros((MOST, 2), np.int32)))


def assert_in_reverse(found, length):
    states = [7]
    for number in range(length - 1):
        states.append((31 * states[-1] + number + 1) % 1_000_003)
    assert found[0] == length
    np.testing.assert_array_equal(found[1][:length], list(enumerate(states))[::-1])


@pytest.mark.parametrize("slots", [1, 2, 5])
def test_the_binomial_schedule_visits_any_traced_count_in_reverse(slots):
    run = jax.jit(lambda count: visits(Binomial(count, slots)))
    for length in range(1, MOST):
        assert_in_reverse(run(np.int32(length)), length)


@pytest.mark.parametrize(
    ("length", "base", "levels"), [(1, 1, 1), (5, 5, 1), (10, 4, 2), (27, 3, 3), (70, 2, 7)]
)
def test_levels_visit_each_state_in_reverse(length, base, levels):
    assert_in_reverse(jax.jit(lambda: visits(Multilevel(length, base, levels)))(), length)


def test_the_binomial_schedule_takes_the_fewest_steps():
    @functools.cache
    def fewest(states, slots):
        if states == 1 or slots == 1:
            return math.comb(states, 2)
        return min(m + fewest(states - m, slots - 1) + fewest(m, slots) for m in range(1, states))

    taken = []

    def advance(number, y):
        jax.debug.callback(taken.append, number)
        return y + 1

    @jax.jit
    def run(count):
        schedule = Binomial(count, 3)
        _, _, kept = schedule.forward(lambda i, y, _: (advance(i, y), None), 0.0, None)
        return schedule.backward(advance, lambda _, y, total: total + y, kept, 0.0)

    for length in 2, 3, 4, 9, 10, 17, 40:
        taken.clear()
        assert run(np.int32(length)) == math.comb(length, 2)
        jax.effects_barrier()
        assert len(taken) == fewest(length + 1, 3)


def test_no_schedule_keeps_more_than_its_slots():
    for length in 1, 7, 100, 10**4, 10**8:
        for slots in 1, 3, 16, 64:
            schedule = schedule_for(length, slots)
            kept = jax.eval_shape(
                lambda s=schedule: s.forward(lambda _, y, c: (y, c), jnp.zeros(5), None)[2]
            )
            assert len(getattr(kept, "states", kept)) <= slots


def contract(y, a):
    return jnp.tanh(a * y + 0.3)


def looped(a, y, length, slots, **options):
    step = Step(hoist(contract, y, a), a)
    loop = Checkpointed(jax.tree.map(lambda _: None, step), step, length, slots)
    return sweep(loop, y, **options)[0].sum()


def test_a_known_length_compiles_to_loops_of_known_length_in_bounded_memory():
    def compiled(length):
        gradient = jax.grad(lambda a, y: looped(a, y, length, 48))
        return jax.jit(gradient).lower(jnp.array(0.9), jnp.ones(4096)).compile()

    short, long = compiled(3_000), compiled(200_000)
    for program in short, long:
        loops = [line for line in program.as_text().splitlines() if " while(" in line]
        assert loops
        assert all("known_trip_count" in line for line in loops)
        assert " conditional(" not in program.as_text()
        assert program.memory_analysis().temp_size_in_bytes < 60 * 8 * 4096
    assert len(long.as_text()) < 1.1 * len(short.as_text())


@pytest.mark.parametrize("slots", [2, 8])
def test_second_derivatives_in_forward_mode(slots):
    def plain(a, y):
        return functools.reduce(contract, [a] * 11, y).sum()

    point = jnp.array(0.9), jnp.array([0.2, -0.5])
    swept = functools.partial(looped, length=11, slots=slots, gradient="forward")
    found, expected = (jax.jit(jax.hessian(f, (0, 1)))(*point) for f in (swept, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-12), found, expected)


def test_a_batch_of_observations_keeps_its_axes_in_a_gradient():
    """With as many samples as steps, the two axes could change places unnoticed."""

    def plain(a):
        return jnp.stack([functools.reduce(contract, [a] * k, 0.2) for k in (1, 2, 3)])

    @jax.jit
    def swept(a):
        y = jnp.array(0.2)
        step = Chain((Step(hoist(contract, y, a), a), Observe(hoist(lambda y, _: y, y, None))))
        return sweep(Checkpointed(jax.tree.map(lambda _: None, step), step, 3, 2), y)[1][1]

    def loss(f):
        return lambda batch: jnp.sum(jax.vmap(f)(batch) * np.arange(9.0).reshape(3, 3))

    batch = jnp.array([0.9, -0.4, 1.7])
    found, expected = (jax.value_and_grad(loss(f))(batch) for f in (swept, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-12), found, expected)
