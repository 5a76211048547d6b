import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adjoint import circuits as qc
from adjoint import solvers

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from adjoint._bridge.tensors import to_jax  # noqa: E402
from adjoint.torch import Module, wrap  # noqa: E402

Z = qc.PauliSum([1.0], ["Z0"])


@pytest.fixture(autouse=True)
def _jax_defaults():
    """PyTorch's users have not turned on JAX's 64-bit mode."""
    torch.manual_seed(0)
    with jax.enable_x64(False):
        yield


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def cosine(angle):
    return qc.expval(qc.Circuit(1, [qc.RX(angle, wires=0)]), Z)


def scaled_cosine(params, inputs):
    return params["scale"] * cosine(params["layers"][0] + inputs["x"])


def evolved(angles, amplitudes):
    circuit = qc.Circuit(2, [qc.RX(angles[0], wires=0), qc.CRZ(angles[1], wires=[0, 1])])
    start = amplitudes / jnp.linalg.norm(amplitudes)
    return qc.state(circuit, initial_state=start), qc.expval(circuit, Z, initial_state=start)


def test_first_and_second_derivatives_of_a_circuit_real_and_complex():
    inputs = leaf(2), leaf(4, dtype=torch.complex128)
    assert torch.autograd.gradcheck(wrap(evolved), inputs)
    assert torch.autograd.gradgradcheck(wrap(evolved), inputs)


@pytest.mark.slow
def test_a_solve_matches_its_closed_form_to_second_order():
    def decay(rate, y0):
        ts = jnp.array([0.0, 1.0])
        return solvers.solve(lambda t, y, k: -k * y, y0, ts, rate, rtol=1e-10, atol=1e-12).ys[-1]

    def derivatives(fn):
        value = fn(*inputs)
        first = torch.autograd.grad(value, inputs, create_graph=True)
        return value, first, torch.autograd.grad(first[0], inputs)

    inputs = leaf(), leaf()
    torch.testing.assert_close(derivatives(wrap(decay)), derivatives(lambda k, y: y * (-k).exp()))


def test_a_third_derivative():
    angle = leaf()
    derivative = wrap(cosine)(angle)
    for _ in range(3):
        (derivative,) = torch.autograd.grad(derivative, angle, create_graph=True)
    torch.testing.assert_close(derivative, angle.sin())


@pytest.mark.parametrize("retain", [False, True])
def test_backward_frees_the_residuals_unless_the_graph_is_retained(retain):
    def held():
        return sum(array.shape == (1234, 2) for array in jax.live_arrays())

    before, x = held(), leaf(1234)
    y = wrap(lambda x: jnp.sin(jnp.stack([x, x], 1)).sum() / 2)(x)
    assert held() > before
    y.backward(retain_graph=retain)
    assert (held() > before) == retain
    if retain:
        y.backward()
        torch.testing.assert_close(x.grad, 2 * x.cos())
        assert held() == before
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_inside_a_checkpoint():
    from torch.utils.checkpoint import checkpoint

    angle = leaf()
    checkpoint(wrap(cosine), angle, use_reentrant=False).backward()
    torch.testing.assert_close(angle.grad, -angle.sin())


def test_a_batch_of_different_circuits():
    def energies(circuits, angles):
        return [qc.expval(c.with_angles(a), Z) for c, a in zip(circuits, angles, strict=True)]

    circuits = [qc.Circuit(n, [qc.RY(0.0, wires=0)] * n) for n in (1, 2)]
    angles = [leaf(1), leaf(2)]
    sum(wrap(energies)(circuits, angles)).backward()
    for own in angles:
        torch.testing.assert_close(own.grad, -own.sum().sin().expand_as(own))


@pytest.mark.quick
def test_nesting_mixed_dtypes_keywords_and_unused_inputs():
    def fn(tree, unused, *, mode, scale):
        x, (index, mask) = tree["x"], tree["rest"]
        assert mode == "fast"
        return {"y": [scale * x[index] * mask, None], "z": (tree["z"] ** 2, index + 1, ~mask)}

    x, z, unused = leaf(3, dtype=torch.float32), leaf(2, dtype=torch.complex128), leaf(2)
    tree = {"x": x, "z": z, "rest": (torch.tensor([2, 0]), torch.tensor([True, False]))}
    found = wrap(fn)(tree, unused, mode="fast", scale=1.5)
    expected = fn(tree, unused, mode="fast", scale=1.5)
    assert found["y"].pop() is expected["y"].pop() is None
    torch.testing.assert_close(found, expected)

    def gradients(out, *inputs):
        return torch.autograd.grad(out["y"][0].sum() + (out["z"][0] * (1 + 2j)).imag.sum(), inputs)

    *used, of_unused = gradients(found, x, z, unused)
    torch.testing.assert_close(used, gradients(expected, x, z))
    assert not of_unused.any()


@pytest.mark.parametrize(
    "view",
    [
        lambda z: z.T,
        lambda z: z[::2, 1:],
        lambda z: z[:1].expand(3, 3),
        lambda z: z.conj(),
        lambda z: z.conj().imag,
        lambda z: z[:0],
    ],
)
def test_views(view):
    z = leaf(3, 3, dtype=torch.complex128)
    found, expected = wrap(jnp.sin)(view(z)), view(z).sin()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((y.conj() * (2 - 1j)).real.sum(), z) for y in (found, expected))
    )


def test_changes_in_place_do_not_reach_the_gradient():
    x, weights, table = leaf(4096), torch.randn(4096, dtype=torch.float64), np.ones(4096)
    expected = weights * (x * weights).exp().detach()
    y = wrap(lambda x, w, t: jnp.exp(x * w) * t)(x, weights, table)
    with torch.no_grad():
        x.zero_(), weights.zero_(), y.zero_(), table.fill(0)
    y.sum().backward(retain_graph=True)
    torch.testing.assert_close(x.grad, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_nothing_is_narrowed_or_widened():
    double = wrap(lambda x: x + x)
    assert double(torch.tensor(1 + 2.0**-40, dtype=torch.float64)).item() == 2 + 2.0**-39
    assert double(np.float64(1 + 2.0**-40)).item() == 2 + 2.0**-39
    assert double(torch.tensor(2**40)).item() == 2**41
    assert double(torch.ones(1, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert wrap(cosine)(torch.tensor(0.5)).dtype == torch.float32
    assert not jax.enable_x64.value


def test_a_constant_is_not_rounded_by_an_earlier_float32_call():
    constant = np.array([1.1])
    scale = wrap(lambda x: x * jnp.asarray(constant))
    assert scale(torch.ones(())).dtype == torch.float32
    assert scale(torch.ones((), dtype=torch.float64)).item() == 1.1


def test_one_forward_run_a_call_and_one_compilation_in_all(caplog):
    runs = []

    def fn(x, scale):
        jax.debug.callback(lambda: runs.append(1))
        return scale * cosine(x)

    def compilations(scale):
        caplog.clear()
        with jax.log_compiles():
            wrap(fn)(leaf(), scale).backward()
        return caplog.text.count("Compiling")

    assert compilations(1.0) > 0
    assert compilations(2.0) == 0
    jax.effects_barrier()
    assert len(runs) == 2


@pytest.fixture
def module():
    return Module(scaled_cosine, {"scale": 2.0, "layers": [jnp.array(0.25)], "count": np.arange(2)})


def test_a_module_holds_saves_and_converts_its_parameters(module):
    assert [name for name, _ in module.named_parameters()] == ["layers_0", "scale"]
    assert [name for name, _ in module.named_buffers()] == ["count"]
    x = torch.tensor(0.5, dtype=torch.float64)
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        twin.double().load_state_dict(module.state_dict() | {"scale": torch.tensor(3.0)})
        twin({"x": x}).backward()
        torch.testing.assert_close(twin.layers_0.grad, -3 * (x + 0.25).sin())
    assert module.params["scale"].item() == 2
    assert module.scale.grad is None


def test_a_modules_parameters_start_on_one_device():
    with torch.device("meta"):
        module = Module(scaled_cosine, [1.0, np.ones(2), jnp.ones(2), np.arange(2)])
    assert {tensor.device.type for tensor in module.state_dict().values()} == {"meta"}


def test_results_come_back_beside_the_tensors_or_on_the_default_device():
    x = torch.ones(2)
    with torch.device("meta"):
        assert wrap(jnp.sin)(x).device == x.device
        assert wrap(jnp.sin)(1.0).device.type == "meta"


def test_a_module_of_an_equinox_model():
    network = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    module = Module(lambda network, x: network(x), network)
    assert len(list(module.parameters())) == 4
    np.testing.assert_allclose(module(torch.ones(2)).detach(), network(jnp.ones(2)), rtol=1e-6)


@pytest.mark.slow
def test_inside_torch_compile(module):
    compiled = torch.compile(lambda x: module({"x": x * 2}) + wrap(cosine)(x), backend="aot_eager")
    for _ in range(2):
        x = leaf(dtype=torch.float32)
        found, expected = compiled(x), 2 * (2 * x + 0.25).cos() + x.cos()
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (found, expected)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_and_export_are_refused(module):
    for record in torch.jit.trace, torch.export.export, lambda fn, args: make_fx(fn)(*args):
        with pytest.raises(RuntimeError, match="frozen as a constant"):
            record(module, ({"x": torch.tensor(0.5)},))


def test_a_torch_module_is_refused():
    with pytest.raises(TypeError, match="cannot take a Linear"):
        wrap(lambda layer: 0.0)(torch.nn.Linear(1, 1))


def test_a_failed_solve_raises():
    def blow_up(y0):
        return solvers.solve(lambda t, y, _: y**2, y0, jnp.array([0.0, 2.0]), max_steps=50).ys

    with pytest.raises(Exception, match="max_steps"):
        wrap(blow_up)(torch.ones((), requires_grad=True))


def test_a_tensor_is_exported_with_its_own_card_selected(monkeypatch):
    """A CPU tensor stands in for one on `cuda:1`, and a list for PyTorch's current device."""
    current = [0]

    def exchange(index):
        previous, current[0] = current[0], index
        return previous

    class OnSecondCard(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 1

        def __dlpack__(self, **options):
            if current != [1]:
                raise BufferError("Can't export tensors on a different CUDA device index.")
            return self.as_subclass(torch.Tensor).__dlpack__(**options)

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    assert to_jax(torch.tensor([1.0, 2.0]).as_subclass(OnSecondCard)).tolist() == [1, 2]
    assert current == [0]
