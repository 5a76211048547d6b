"""Finding the card and the compiler, and what makes a build stale."""

import ctypes
import importlib.metadata
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from adjoint._gpu import build, cards

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs GNU/Linux"
)
GCC = build.Compiler(("g++",), ("-fPIC",), "one version", "the host")


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (folder := tmp_path / "src").mkdir()
    (folder / "answer.h").write_text("#define ANSWER 1\n")
    (folder / "answer.cc").write_text('#include "answer.h"\nextern "C" int f() { return ANSWER; }')
    return folder


def test_all_that_changes_the_library_is_in_its_key(sources, tmp_path, monkeypatch, caplog):
    def builds(compiler=GCC, folder=sources):
        caplog.clear()
        library = build.built_library("test", folder, compiler)
        return len(caplog.messages), ctypes.CDLL(library).f()

    (headers := tmp_path / "include/xla/ffi/api").mkdir(parents=True)
    monkeypatch.setattr("jax.ffi.include_dir", lambda: str(tmp_path / "include"))
    assert [builds(), builds()] == [(1, 1), (0, 1)]
    assert builds(folder=shutil.copytree(sources, tmp_path / "another install")) == (0, 1)
    assert builds(GCC._replace(version="another version")) == (1, 1)
    assert builds(GCC._replace(flags=("-fPIC", "-O1"))) == (1, 1)
    (sources / "answer.h").write_text("#define ANSWER 2\n")
    assert builds() == (1, 2)
    (headers / "ffi.h").write_text("// a newer JAX")
    assert builds() == (1, 2)


def test_a_compiler_that_fails_is_quoted(sources):
    (sources / "answer.h").write_text("#error unsupported version\n")
    with pytest.raises(build.BuildError, match=r"(?s)status 1.*unsupported version"):
        build.built_library("test", sources, GCC)


def script(path, says):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {says}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty site-packages, and a system that has an nvcc and a C++ compiler."""

    def distribution(name):
        for found in importlib.metadata.distributions(name=name, path=[str(tmp_path)]):
            return found
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr("importlib.metadata.distribution", distribution)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CXX", raising=False)
    script(tmp_path / "bin/nvcc", "system-13.0")
    script(tmp_path / "bin/c++", "gcc-12")
    return tmp_path


def test_the_nvcc_from_pip_comes_before_the_systems(site):
    nvcc = script(site / "nvidia/cu13/bin/nvcc", "")
    for number, name in enumerate(["cuda_nvcc", "nvvm", "cuda_crt", "cuda_runtime"]):
        (info := site / f"nvidia_{name}-13.{number}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: nvidia-{name}\nVersion: 13.{number}\n")
    compiler = build.find_nvcc([120, 75, 120])
    assert (compiler.program[0], compiler.target) == (nvcc, "sm_75 and sm_120")
    assert all(part in compiler.version for part in ("13.0", "13.1", "13.2", "13.3", "gcc-12"))
    assert compiler.flags != build.find_nvcc([75]).flags


def test_without_that_the_systems_serves(site):
    assert "system-13.0" in build.find_nvcc([90]).version


def test_with_no_host_compiler_the_user_is_told_to_install_one(site, monkeypatch):
    (site / "bin/c++").unlink()
    with pytest.raises(build.BuildError, match=r"c\+\+ was not found\. Install g\+\+"):
        build.find_nvcc([90])
    monkeypatch.setenv("CXX", script(site / "elsewhere/clang++", "clang-19"))
    assert "clang-19" in build.find_nvcc([90]).version


# The numbers are those of cuda.h. Cards 0 and 1 are alike, and there is no card 3.
_DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int* version) { *version = 13010; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal / 2; return ordinal < 3 ? 0 : 101; }
int cuDeviceGetName(char* name, int size, int device) {
  strncpy(name, device ? "RTX 5090" : "T4", size);
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 75) *value = device ? 12 : 7;
  else if (attribute == 76) *value = device ? 0 : 5;
  else if (attribute == 97) *value = device ? 101376 : 65536;
  else return 1;
  return 0;
}
"""


def test_each_kind_of_card_that_jax_uses_is_described_once(tmp_path, monkeypatch):
    def found(*ordinals):
        devices = [SimpleNamespace(local_hardware_id=ordinal) for ordinal in ordinals]
        monkeypatch.setattr("jax.local_devices", lambda backend: devices)
        return [(*card[:3], card.driver[:5], own) for card, own in cards.local_cards().items()]

    command = "g++", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "driver.so"
    subprocess.run(command, input=_DRIVER, text=True, check=True)
    monkeypatch.setattr(cards, "_DRIVER", str(tmp_path / "driver.so"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    old, new = ("T4", 75, 64 << 10, "13010"), ("RTX 5090", 120, 99 << 10, "13010")
    assert found(0, 1, 2) == [(*old, "0"), (*new, "2")]
    with pytest.raises(OSError, match="cuDeviceGet failed with error 101"):
        found(3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-8f2e,4")
    assert found(1) == [(*old, "GPU-8f2e")]
