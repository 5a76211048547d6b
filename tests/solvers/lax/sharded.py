"""Gradients over two devices. Run as a script, since JAX fixes its device count at start-up."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from adjoint.solvers import Event, Options, solve, solve_sde, steady_state


def loss(w, y0, captured):
    """The samples on the two devices take very different steps."""

    def field(t, y, passed):
        weights = w if captured else passed
        return jax.nn.softplus(y @ weights) @ weights.T / 50 - y**3

    return jnp.sum(solve(field, y0, [0, 1.0], w, batch=True, throw=False).ys ** 2)


def decay(t, y, k):
    return 1 - k * y


SETTINGS = {"batch": True, "throw": False}
RK4 = {
    "method": "rk4",
    "options": Options(fixed_step=0.1),
    "events": Event(lambda t, y, k: y[0] - 1),
}
OTHER_EQUATIONS = [
    lambda k, y0: solve(decay, y0, [0, 1.0], k, **RK4, **SETTINGS).ys,
    lambda k, y0: solve(decay, y0, [0, 1.0], k, mass=np.ones((2, 2)), **SETTINGS).ys,
    lambda k, y0: (
        solve_sde(decay, decay, y0, [0, 0.25, 1], jax.random.key(0), k, step=0.1, **SETTINGS).ys
    ),
    lambda k, y0: steady_state(decay, y0, k, **SETTINGS).y,
]


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    w = jnp.cos(jnp.arange(300.0)).reshape(2, 150)
    y0 = jnp.array([[0.1, 0.2], [0.3, 0.1], [9.0, -4.0], [5.0, 7.0]])
    gradient = jax.jit(jax.grad(loss), static_argnums=2)

    expected = gradient(w, y0, False)
    for kind in AxisType.Auto, AxisType.Explicit:
        mesh = jax.make_mesh((2,), ("batch",), (kind,))
        with jax.set_mesh(mesh):
            found = gradient(w, jax.device_put(y0, NamedSharding(mesh, P("batch"))), False)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)
        print(kind.name)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())
    def total(w, y0):
        return jax.lax.psum(loss(w, y0, True), "batch")

    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in ((w, P()), (y0, P("batch")))]
    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(total))(*placed)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)
    print("shard_map")

    for other in OTHER_EQUATIONS:
        own = jax.shard_map(other, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"))
        with jax.set_mesh(mesh):
            gradient = jax.eval_shape(jax.grad(lambda w, fn=own: fn(w[0, 1], placed[1]).sum()), w)
        assert gradient.shape == w.shape


if __name__ == "__main__":
    main()
