"""Imports an optional package, or says which extra installs it."""

import importlib
from types import ModuleType


def require(package: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package.partition(".")[0]:
            raise  # it is installed but broken, and its own error says how
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}, which is not installed. It comes with the extra "
            f'adjoint-jax[{extra}]: in the checkout, run pip install ".[{extra}]".',
            name=error.name,
        ) from None
