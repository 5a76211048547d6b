"""The cache, with real processes that race, are killed, and cannot write."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from adjoint._gpu import cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA's wheels are for Linux")

# It loads the one file, since importing JAX would take most of each test. The file that it makes
# is half written until a line arrives.
_MAKER = """
import os, runpy, sys
cached = runpy.run_path(sys.argv[1])["cached"]
if sys.argv[2:] and os.geteuid() == 0:
    os.setuid(65534)  # root may write anywhere

def make(file):
    file.write_text("half")
    print("making", flush=True)
    file.write_text("whole" + sys.stdin.readline().strip())

print(cached("kernel.so", "key", "building", make, lambda file: f"{file.read_text()} {file}"))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "adjoint"


def start(*arguments):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = sys.executable, "-c", _MAKER, cache.__file__, *arguments
    return subprocess.Popen(command, text=True, **pipes)


def fetch(text, key="key"):
    return cache.cached("kernel.so", key, "building", lambda f: f.write_text(text), Path.read_text)


def test_a_file_is_made_once_for_each_key_and_says_so(caplog, folder):
    assert [fetch("first"), fetch("second"), fetch("third", "other key")] == [
        *("first", "first", "third")
    ]
    assert caplog.messages == [f"adjoint is building. The result is kept in {folder}."] * 2


def test_the_files_that_were_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 3)
    for key in "abc":
        fetch(key, key)
    for file in folder.glob("*.so"):
        os.utime(file, (0, ord(file.read_text())))
    (folder / "notes.txt").write_text("not ours")
    assert [fetch("x", "a"), fetch("d", "d")] == ["a", "d"]
    assert sorted(file.read_text() for file in folder.glob("*.so")) == ["a", "c", "d"]
    assert len(list(folder.glob("*.lock"))) <= 3
    assert [fetch("too large", "e"), fetch("x", "e")] == ["too large"] * 2
    assert sorted(file.suffix for file in folder.iterdir() if file.suffix != ".lock") == [
        *(".so", ".txt")
    ]


def test_of_two_processes_one_builds_and_the_other_waits():
    first = start()
    assert first.stdout.readline() == "making\n"
    second = start()
    assert "waiting for another process, which is building" in second.stderr.readline()
    built, said = first.communicate("1\n")
    assert built.startswith("whole1 ")
    assert said.count("adjoint is building") == 1
    assert second.communicate("2\n") == (built, "")


def test_a_killed_build_leaves_no_lock_and_no_half_file(folder):
    with start() as killed:
        assert killed.stdout.readline() == "making\n"
        killed.kill()
    assert [file.read_text() for file in folder.glob("*/kernel.so")] == ["half"]
    assert fetch("again") == "again"
    assert [file.suffix for file in folder.iterdir() if file.suffix != ".lock"] == [".so"]


def test_a_build_that_fails_is_not_kept():
    def fail(file):
        file.write_text("half")
        raise RuntimeError("no room")

    with pytest.raises(RuntimeError, match="no room"):
        cache.cached("kernel.so", "key", "building", fail, Path.read_text)
    assert fetch("again") == "again"


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_text(""),
        lambda file: file.write_text("firsT"),
        lambda file: (file.unlink(), file.mkdir()),
        lambda file: (file.unlink(), file.symlink_to("nowhere")),
    ],
    ids=["emptied", "changed", "a folder", "a broken link"],
)
def test_a_damaged_file_is_made_again(folder, damage):
    fetch("first")
    damage(*folder.glob("*.so"))
    assert [fetch("second"), fetch("third")] == ["second", "second"]


def test_a_file_in_place_of_the_cache_folder(folder, caplog):
    folder.write_text("")
    assert [fetch("first", folder), fetch("second", folder)] == ["first", "first"]
    (message,) = caplog.messages
    assert "Set XDG_CACHE_HOME" in message


@pytest.mark.parametrize("filled", [False, True])
def test_a_read_only_home(monkeypatch, filled):
    monkeypatch.delenv("XDG_CACHE_HOME")
    with tempfile.TemporaryDirectory() as home:  # which other users can reach, unlike pytest's
        monkeypatch.setenv("HOME", home)
        if filled:
            fetch("stored")
        for folder, _, _ in os.walk(home):
            os.chmod(folder, 0o555)
        printed, said = start("unprivileged").communicate("\n")
        text, file = printed.splitlines()[-1].split()
        if filled:
            assert (text, said) == ("stored", "")
        else:
            assert (text, os.listdir(home), os.path.exists(file)) == ("whole", [], False)
            assert "Permission denied" in said
            assert "Set XDG_CACHE_HOME" in said
