"""The hybrid example and the notebooks, each of which checks its own result."""

from pathlib import Path

import jax
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.optimised
def test_the_hybrid_model_trains(tmp_path):
    pytest.importorskip("torch")
    from examples import torch_hybrid

    with jax.enable_x64(False):
        assert torch_hybrid.main(tmp_path) >= 0.95
    assert (tmp_path / "torch_hybrid.png").stat().st_size > 10_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        pytest.param("neural_ode", "Final loss", marks=pytest.mark.optimised),
        ("circuit_optimisation", "0: ─H─"),
    ],
)
def test_a_notebook_runs_with_a_progress_bar_and_a_plot(name, shown, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the stored outputs."

    nbclient.execute(notebook, cwd=tmp_path, timeout=900, startup_timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(one.get("text") or one["data"]["text/plain"] for one in outputs)
    assert shown in text
    assert "100%" in text
    assert any("image/png" in one.get("data", {}) for one in outputs)
