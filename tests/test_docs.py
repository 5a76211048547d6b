"""Runs the `python` blocks of the README and the manual, and checks the API page."""

import functools
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BRIEF = {"architecture.md", "backends.md", "saving.md"}
BLOCK = re.compile(r"^( *)```(?:python3?|py)\b.*\n((?s:.*?))^\1```", re.MULTILINE)
MISSING_EXTRA = re.compile(
    r"^ModuleNotFoundError: .*\b(torch|pennylane|qiskit|sympy|flax)\b.*\n\Z", re.M
)
LIBRARY = "adjoint|Lightning|Qulacs|MindQuantum|expm|dynamiqs|CVODES|IDAS|diffrax|odeint"
TIME, RATIO = r"\b\d[\d.]* m?s\b", r"\b\d[\d.]*x\b"


def program_of(markdown):
    """The blocks as one program, in which each line keeps the number it has on the page."""
    lines = []
    for block in BLOCK.finditer(markdown):
        lines += [""] * (markdown.count("\n", 0, block.start(2)) - len(lines))
        lines += [line.removeprefix(block[1]) for line in block[2].splitlines()]
    return "\n".join(lines)


def run(markdown, folder):
    """In a fresh interpreter, so that a page gets JAX's defaults and nothing from another."""
    (folder / "page.py").write_text(program_of(markdown), encoding="utf-8")
    (folder / "examples").symlink_to(ROOT / "examples")
    return subprocess.run(
        [sys.executable, "page.py"],
        cwd=folder,
        env=os.environ | {"MPLBACKEND": "agg", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in BRIEF else pytest.mark.slow)
        for page in PAGES
        if page != README and BLOCK.search(page.read_text(encoding="utf-8"))
    ],
)
def test_a_pages_code_runs(page, tmp_path):
    result = run(page.read_text(encoding="utf-8"), tmp_path)
    if result.returncode and (missing := MISSING_EXTRA.search(result.stderr)):
        pytest.skip(f"The rest of the page needs {missing[1]}.")
    assert result.returncode == 0, result.stderr


@pytest.mark.optimised
def test_the_readme_prints_what_its_comments_say(tmp_path):
    readme = README.read_text(encoding="utf-8")
    stated = re.findall(r"^print\(.*#.* (\S+)$", readme, re.MULTILINE)
    result = run(readme, tmp_path)
    assert result.returncode == 0, result.stderr
    assert stated
    assert [round(float(line), 3) for line in result.stdout.split()] == list(map(float, stated))


def table_rows(markdown):
    """Each row of each table, as a dict from its column's heading to its cell."""
    for table in re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE):
        headings, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in table.splitlines())
        yield from (dict(zip(headings, row, strict=True)) for row in rows)


def figures_of(row):
    """The row's first ratio, and each library's first time. A time belongs to the library that was
    last named, in a cell or in a column's heading."""
    figures, library = {}, None
    for text in itertools.chain(*row.items()):
        for name, time, ratio in re.findall(rf"\b({LIBRARY})\b|({TIME})|({RATIO})", text):
            library = name or library
            if time or ratio:
                figures.setdefault(library if time else "ratio", time or ratio)
    return figures


@functools.cache
def measured_figures():
    """By benchmark, from the first row of a performance page that gives a time for adjoint."""
    measured = {}
    for page in ROOT.glob("docs/*performance.md"):
        for row in table_rows(page.read_text(encoding="utf-8")):
            if "adjoint" in (figures := figures_of(row)):
                measured.setdefault(row.get("Workload"), figures)
    return measured


def misquoted_benchmarks(readme):
    """Those whose figures in the README differ from their own row of a performance page."""
    measured = measured_figures()
    quoted = {row["Benchmark"]: figures_of(row) for row in table_rows(readme) if "Benchmark" in row}
    unchecked = len(re.findall(f"{TIME}|{RATIO}", readme)) - sum(map(len, quoted.values()))
    assert quoted
    assert unchecked == 0, "Each figure must be in the table, and each time must name a library."
    return {name for name, row in quoted.items() if not row.items() <= measured[name].items()}


def test_the_readmes_figures_are_those_of_their_own_benchmarks():
    assert misquoted_benchmarks(README.read_text(encoding="utf-8")) == set()


def test_any_two_figures_that_are_swapped_in_the_readme_are_caught():
    readme = README.read_text(encoding="utf-8")
    for kind in TIME, RATIO:
        parts = re.split(f"({kind})", readme)
        pairs = list(itertools.combinations(range(1, len(parts), 2), 2))
        assert pairs
        for i, j in pairs:
            swapped = parts.copy()
            swapped[i], swapped[j] = parts[j], parts[i]
            assert parts[i] == parts[j] or misquoted_benchmarks("".join(swapped)), (i, j)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```(?s:.*?)```|`.*?`", "", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_code_that_the_design_pages_name_exists():
    files = [p for top in ("adjoint", "solvers", "circuits") for p in (ROOT / top).rglob("*.py")]
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    theory, design = (
        (ROOT / "docs" / page).read_text(encoding="utf-8")
        for page in ("theory.md", "architecture.md")
    )
    names = re.findall(r"`([A-Za-z_.]{4,})`", theory)
    assert names
    for part in ".".join(names).split("."):
        assert re.search(rf"(def|class) {part}\b", source), part
    for file in re.findall(r"`(_[\w/]+\.py)`", design):
        assert any(path.as_posix().endswith(file) for path in files), file


def test_a_wrong_block_fails_at_its_line(tmp_path):
    page = (
        "```python\nx = 1\n```\n```text\nnot ours\n```\n- item\n  ```python\n  assert x == 2\n  ```"
    )
    result = run(page, tmp_path)
    assert result.returncode
    assert re.search(r"line 9\b(?s:.*)AssertionError", result.stderr)


@pytest.mark.quick
def test_the_api_page_is_current():
    pytest.importorskip("torch")
    from docs.write_api import PAGE, render

    assert PAGE.read_text(encoding="utf-8") == render(), "Run python -m docs.write_api."
