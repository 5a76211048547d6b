"""JAX functions, such as a solve or a circuit, as differentiable steps of a PyTorch model."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ._extras import require
from ._old_pickles import torch_module
from ._pickling import FORMAT, Data, check_format
from ._trees import PyTree

require("torch", "torch", "adjoint.torch")

import torch  # noqa: E402

from ._bridge.tensors import to_torch  # noqa: E402
from ._bridge.torch_function import plain_containers, run  # noqa: E402

__all__ = ["Module", "wrap"]

_KIND = "adjoint.torch.Module"


def wrap(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Turn a JAX function into one that takes and returns tensors, and that PyTorch can train.

    Arguments and results may be nested dicts, tuples and lists. `fn` is compiled as by `jax.jit`.
    Tensors, arrays and Python floats are traced. Any other argument is treated as a constant, so
    each new value of it compiles `fn` again. A float64 or complex128 argument turns on JAX's 64-bit
    mode for that call.
    """
    if not callable(fn):
        raise TypeError(f"wrap takes a JAX function, but got {fn!r}.")

    @functools.wraps(fn, updated=())
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        return run(fn, args, kwargs)

    return wrapped


class Module(torch.nn.Module):
    """A module that holds `params`, and whose forward pass is `fn(params, *args, **kwargs)`.

    `params` is a pytree of tensors, arrays and floats. Each becomes a parameter named after its
    path, or a buffer if it holds integers. Those that were not tensors start on PyTorch's default
    device. `fn` is called as by `wrap`.
    """

    def __init__(self, fn: Callable[..., PyTree], params: PyTree) -> None:
        super().__init__()
        if not callable(fn):
            raise TypeError(f"Module takes a JAX function and then its params, but got {fn!r}.")
        self._fn = fn
        leaves, self._structure = jax.tree.flatten_with_path(plain_containers(params))
        self._names: dict[int, str] = {}
        self._constants: dict[int, object] = {}
        for index, (path, leaf) in enumerate(leaves):
            if (tensor := _as_tensor(leaf)) is None:
                self._constants[index] = leaf
                continue
            name = jax.tree_util.keystr(path, simple=True, separator="_").replace(".", "_")
            name = name or "weight"
            while hasattr(type(self), name) or hasattr(self, name):
                name += "_"
            self._names[index] = name
            if isinstance(tensor, torch.nn.Parameter):
                self.register_parameter(name, tensor)
            elif tensor.is_floating_point() or tensor.is_complex():
                self.register_parameter(name, torch.nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)

    @property
    def params(self) -> PyTree:
        """The current parameters, nested as they were given."""
        leaves = self._constants | {i: getattr(self, name) for i, name in self._names.items()}
        return jax.tree.unflatten(self._structure, [leaves[index] for index in sorted(leaves)])

    def __getstate__(self) -> Data:
        """JAX's description of a tree names private classes, so a tree of zeros stands for it."""
        state = super().__getstate__()
        structure = state.pop("_structure")
        own = {
            "fn": state.pop("_fn"),
            "names": state.pop("_names"),
            "constants": state.pop("_constants"),
            "template": structure.unflatten([0] * structure.num_leaves),
        }
        return state | {_KIND: (FORMAT, own)}

    def __setstate__(self, state: Data) -> None:
        state = dict(state) if _KIND in state else torch_module(state)
        version, own = state.pop(_KIND)
        check_format(_KIND, version)
        super().__setstate__(state)
        self._fn, self._names, self._constants = own["fn"], own["names"], own["constants"]
        self._structure = jax.tree.structure(own["template"])

    @torch.compiler.disable
    def forward(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return run(self._fn, (self.params, *args), kwargs)


def _as_tensor(leaf: object) -> torch.Tensor | None:
    """A tensor of the module's own. A `Parameter` is shared, so that weights can be tied."""
    if isinstance(leaf, torch.Tensor):
        return leaf if isinstance(leaf, torch.nn.Parameter) else leaf.detach().clone()
    if isinstance(leaf, jax.Array):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return None if is_key else to_torch(leaf, torch.get_default_device())
    if isinstance(leaf, np.ndarray | np.number):
        return torch.as_tensor(np.array(leaf, order="C"))
    return torch.tensor(leaf) if isinstance(leaf, float | complex) else None
