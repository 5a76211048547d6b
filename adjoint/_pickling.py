"""Pickles that still open after a class is renamed or moved.

A pickle holds no class path. It holds a fixed name, called its kind, a format number, and plain
data. Each package lists its kinds in its own `_pickling.py`. Those names and their data are a file
format: to change what a key means, raise `FORMAT`, and have `unpickle` upgrade the older data.
"""

import copy
import dataclasses
import importlib
import inspect
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax

FORMAT = 1

Data = dict[str, Any]
Convert = Callable[[Data], Data]


class PickledClass(NamedTuple):
    cls: type
    load: Callable[[Data, type], Any]
    """From the data, and the class or a user's subclass of it."""


_KINDS: dict[str, PickledClass] = {}

DEFINED_IN: dict[type, str] = {}
"""The private module of each class whose `__module__` is now its public one."""


def unpickle(kind: str, version: int, data: Data, subclass: type | None = None) -> Any:
    """What this library's pickles call to rebuild an object. Use `pickle.load`, and not this."""
    check_format(kind, version)
    cls, load = kind_named(kind)
    return load(data, subclass or cls)


def check_format(kind: str, version: int) -> None:
    if version > FORMAT:
        raise pickle.UnpicklingError(
            f"This {kind} was pickled in format {version}, and this version of adjoint reads up "
            f"to format {FORMAT}. Upgrade adjoint."
        )


def kind_named(name: str) -> PickledClass:
    importlib.import_module(name.rpartition(".")[0])
    if name not in _KINDS:
        raise pickle.UnpicklingError(f"This version of adjoint has no {name}. Upgrade adjoint.")
    return _KINDS[name]


def attributes(value: object) -> Data:
    """From its `__dict__` and its slots, less the names that Equinox keeps for wrappers."""
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {k: v for part in parts for k, v in (part or {}).items() if not k.startswith("__")}


def fill(target: object, values: Data) -> None:
    for name, value in values.items():
        object.__setattr__(target, name, value)


def _built(cls: type, values: Data) -> Any:
    built: object = object.__new__(cls)
    fill(built, values)
    return built


def _defaults(cls: type) -> Data:
    """What a field holds if it was added after the pickle was written."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {f.name: f.default for f in fields if f.init and f.default is not dataclasses.MISSING}


def _shallow_copy(self: object) -> object:
    return _built(type(self), attributes(self))


def _deep_copy(self: object, memo: dict[int, Any]) -> object:
    """Static parts are shared, so a copy reuses compiled programs, and may hold a jaxpr."""

    def deep(value: Any) -> Any:
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), value)

    twin = memo[id(self)] = object.__new__(type(self))
    fill(twin, {name: deep(value) for name, value in attributes(self).items()})
    return twin


def _give(cls: type, **methods: Callable[..., Any]) -> None:
    for name, method in methods.items():
        setattr(cls, name, method)


def _register(name: str, kind: PickledClass, dump: Callable[[Any], Data]) -> None:
    def reduce(self: object) -> tuple[Any, ...]:
        subclass = () if type(self) is kind.cls else (type(self),)
        return unpickle, (name, FORMAT, dump(self), *subclass)

    _KINDS[name] = kind
    _give(kind.cls, __reduce__=reduce)


def store(name: str, cls: type, dump: Callable[[Any], Data], load: Callable[[Data], Any]) -> None:
    """Pickle instances of `cls` as the kind `name`, whose prefix is a package that lists it."""
    _register(name, PickledClass(cls, lambda data, _: load(data)), dump)


def store_constant(
    name: str, cls: type, dump: Callable[[Any], Data], load: Callable[[Data], Any]
) -> None:
    """`store`, for a class that holds no arrays. Its copy is itself."""
    store(name, cls, dump, load)
    _give(cls, __copy__=lambda self: self, __deepcopy__=lambda self, memo: self)


def store_attributes(
    name: str,
    cls: type,
    keys: Mapping[str, str] = {},
    dump: Convert = dict,
    load: Convert = dict,
) -> None:
    """`store` each attribute under its own name, or the one in `keys`.

    `dump` then makes plain whatever is not, and `load` undoes that.
    """
    names = {key: attribute for attribute, key in keys.items()}

    def dump_instance(self: object) -> Data:
        return dump({keys.get(k, k): v for k, v in attributes(self).items()})

    def load_instance(data: Data, cls: type) -> Any:
        return _built(cls, _defaults(cls) | {names.get(k, k): v for k, v in load(data).items()})

    _register(name, PickledClass(cls, load_instance), dump_instance)
    _give(cls, __copy__=_shallow_copy, __deepcopy__=_deep_copy)


def publish(namespace: Mapping[str, Any]) -> None:
    """Have pickles name all that a public module exports by that module, given its globals."""
    module = namespace["__name__"]
    for name in namespace["__all__"]:
        export = namespace[name]
        if not (inspect.isclass(export) or inspect.isfunction(export)):
            continue
        home, export.__module__ = export.__module__, module
        if inspect.isclass(export):
            DEFINED_IN[export] = home
            for method in filter(inspect.isfunction, vars(export).values()):
                if method.__qualname__.startswith(f"{name}."):
                    method.__module__ = module
            is_value = issubclass(export, eqx.Module) and not inspect.isabstract(export)
            if is_value and f"{module}.{name}" not in _KINDS:
                store_attributes(f"{module}.{name}", export)
