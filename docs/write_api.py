"""Writes docs/api.md from the docstrings: `python -m docs.write_api`. Needs the `torch` extra."""

import ast
import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adjoint._pickling import DEFINED_IN
from adjoint.circuits._gates.table import GATES
from docs.gate_formulas import formula

PAGE = Path(__file__).with_name("api.md")
MODULES = ["solvers", "circuits", "circuits.interop", "torch"]
GATES_KEY = (
    "Each line is a column of the gate's matrix: what a basis state becomes. The first of `wires` "
    "is the\nleftmost bit, and `|x⟩` stands for each state that is not listed."
)


def _signature(name: str, target: Any) -> str:
    """With no annotations, whose text differs from one version of JAX or Python to the next."""
    signature = inspect.signature(target)
    parameters = [
        one.replace(annotation=one.empty)
        for one in signature.parameters.values()
        if one.name != "self"
    ]
    return name + str(inspect.Signature(parameters))


def _prose(docstring: str | None) -> str:
    """The entries under `Args:` or `Attributes:` become a list."""
    text = inspect.cleandoc(docstring or "")
    prose, *sections = re.split(r"^(?:Args|Attributes):\n", text, flags=re.MULTILINE)
    for section in sections:
        section = re.sub(r"^ {4}(\w[\w, ]*):", r"- `\1`:", section, flags=re.MULTILINE)
        prose += re.sub(r"^ {8}", "  ", section, flags=re.MULTILINE)
    return prose


def _item(label: str, docstring: str | None) -> str:
    text = " ".join(_prose(docstring).split())
    return f"- `{label}`" + (f": {text}" if text else "")


def _members(kind: type) -> Iterator[str]:
    """Fields and enum members have their docstrings only in the source."""
    home = importlib.import_module(DEFINED_IN.get(kind, kind.__module__))
    nodes = ast.parse(inspect.getsource(home)).body
    (definition,) = (n for n in nodes if isinstance(n, ast.ClassDef) and n.name == kind.__name__)
    body = definition.body
    for node, after in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            member = vars(kind)[node.name]
            if isinstance(member, property):
                yield _item(node.name, member.__doc__)
            elif not node.name.startswith("tree_"):
                label = _signature(node.name, getattr(kind, node.name))
                yield _item(label, ast.get_docstring(node))
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            note = after.value.value if isinstance(after, ast.Expr) else None
            if not name.startswith("_") and (note or not _is_built_by_users(kind)):
                yield _item(name, note)


def _is_built_by_users(kind: type) -> bool:
    results = kind.__name__ in ("Gate", "Solution", "SolverState")
    return not (results or inspect.isabstract(kind) or issubclass(kind, enum.Enum | Exception))


def _entry(name: str, target: Any) -> str:
    is_class = inspect.isclass(target)
    parts = [f"### {name}"]
    if not is_class or _is_built_by_users(target):
        call = _signature(name, target.__init__ if is_class else target)
        parts.append(f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```")
    parts += [_prose(target.__doc__), "\n".join(_members(target)) if is_class else ""]
    return "\n\n".join(filter(None, parts))


def _is_gate(name: str, target: Any) -> bool:
    return inspect.isfunction(target) and name[0].isupper()


def _gate(name: str, target: Any) -> str:
    """A gate on any number of wires, or one that is not unitary, is described by its docstring."""
    label, row = _signature(name, target), GATES.get(name)
    if row is None or row.wires is None:
        return _item(label, target.__doc__)
    block = "\n".join(["```text", *formula(row), "```"])
    return f"{_item(label, None)}\n{textwrap.indent(block, '  ')}"


def render() -> str:
    parts = ["# API reference", "Written from the docstrings by `python -m docs.write_api`."]
    for module in map(importlib.import_module, [*(f"adjoint.{m}" for m in MODULES), "adjoint"]):
        public = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        parts += [f"## {module.__name__}", _prose(module.__doc__)]
        gates = []
        for name, target in public.items():
            if _is_gate(name, target):
                gates.append(_gate(name, target))
            elif inspect.isclass(target) or inspect.isroutine(target):
                parts.append(_entry(name, target))
            else:
                parts.append(f"### {name}\n\nA type alias.")
        if gates:
            parts += ["### Gates", GATES_KEY, "\n".join(gates)]
    parts.append("### `__version__`\n\nThe installed version, as a string.")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
