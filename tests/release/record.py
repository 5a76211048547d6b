"""Writes the fixtures of a release, once: `python -m tests.release.record`.

Run it in a checkout of that release, with every extra installed. Fixtures are never rewritten.

- `pickles/` and `surface.json` are from version 0.1.0, commit 0495d44.
- `pickles-0.2.0/` and `surface-0.2.0.json` are from commit 329c150, in pickle format 1.

All were written with JAX 0.10.2, and the pulses of 0.1.0 with JAX 0.12.2 too.
"""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import torch

import adjoint

from .objects import CASES, results
from .surface import MODULES, surface

HERE = Path(__file__).parent


def main():
    jax.config.update("jax_enable_x64", True)
    folder = HERE / f"pickles-{adjoint.__version__}"
    folder.mkdir()  # fails if this release has its fixtures already
    lines = [
        f"{json.dumps(f'{module}:{name}')}: {json.dumps(what)}"
        for module in MODULES
        for name, what in sorted(surface(module).items())
    ]
    (HERE / f"surface-{adjoint.__version__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    expected = {}
    for name, (make, _) in CASES.items():
        value = make()
        (folder / f"{name}.4.pickle").write_bytes(pickle.dumps(value, 4))
        if name == "torch_module":
            torch.save(value, folder / "torch_module.pt")
        expected[name] = results(name, value)
    np.savez_compressed(folder / "results.npz", **expected)


if __name__ == "__main__":
    main()
