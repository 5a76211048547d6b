"""Files that are slow to make, kept in the user's cache folder.

A file's name ends in the hash of its own bytes, so one that is damaged is never used. It is made
under a lock that dies with its process, and takes its name in one step, once it is complete.
Its time of modification is that of its last use, and the oldest are removed to make room.
"""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import filelock
import platformdirs

_T = TypeVar("_T")
_LOG = logging.getLogger("adjoint")
# A process that holds a lock for longer than this has been suspended.
_MOST_WAIT_SECONDS = 900
_MOST_BYTES = 256 << 20
_DIGEST_PATTERN = "[0-9a-f]" * 16


def cached(
    name: str,
    key: object,
    task: str | None,
    make: Callable[[Path], object],
    load: Callable[[Path], _T],
) -> _T:
    """`load(file)`, where `make(file)` wrote the file in this process or an earlier one.

    `name` is a file name, and `repr(key)` holds all that the file depends on. `task` completes
    "adjoint is ...", or is `None` if that is not worth a message.

    If `load` returns `None`, the file is out of date and is made again.
    """
    stem, suffix = f"{Path(name).stem}-{digest(repr(key).encode())}", Path(name).suffix

    def find(folder: Path) -> _T | None:
        with contextlib.suppress(OSError):
            for file in folder.glob(f"{stem}-*{suffix}"):
                if file.stem == f"{stem}-{digest(file.read_bytes())}":
                    with contextlib.suppress(OSError):  # a read-only cache still serves
                        os.utime(file)
                    return load(file)
        return None

    shared = platformdirs.user_cache_path("adjoint")
    if (found := find(shared)) is not None:
        return found
    with contextlib.ExitStack() as stack:
        try:
            folder, scratch = shared, stack.enter_context(_reserved(shared, stem, task))
            note = f"The result is kept in {shared}."
        except (OSError, NotImplementedError) as error:  # some file systems have no locks
            folder = Path(_private_folder().name)
            scratch = stack.enter_context(_reserved(folder, stem, task))
            note = (
                f"The result cannot be kept in {shared} ({error}), so each process repeats this. "
                "Set XDG_CACHE_HOME to a folder that you can write to."
            )
        if (found := find(folder)) is not None:
            return found
        if task:
            _LOG.warning("adjoint is %s. %s", task, note)
        make(made := scratch / name)
        for old in folder.glob(f"{stem}-*"):
            _remove(old)
        _prune(folder, _MOST_BYTES - made.stat().st_size)
        return load(made.replace(folder / f"{stem}-{digest(made.read_bytes())}{suffix}"))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@contextlib.contextmanager
def _reserved(folder: Path, stem: str, task: str | None) -> Iterator[Path]:
    """Holds the lock of one file, and gives an empty folder beside it to work in."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / f"{stem}.lock", timeout=_MOST_WAIT_SECONDS)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        if task:
            _LOG.warning("adjoint is waiting for another process, which is %s.", task)
        held = lock.acquire()
    with held:
        for abandoned in folder.glob(f"{stem}.part*"):
            _remove(abandoned)
        # Under a new name, since the compiler of a killed build may still be writing.
        scratch = Path(tempfile.mkdtemp(prefix=f"{stem}.part", dir=folder))
        try:
            yield scratch
        finally:
            _remove(scratch)


def _prune(folder: Path, most_bytes: int) -> None:
    """Other processes may be pruning too, so any file may be gone by the time it is reached."""
    entries = []
    for file in folder.glob(f"*-{_DIGEST_PATTERN}-{_DIGEST_PATTERN}.*"):
        with contextlib.suppress(OSError):
            status = file.stat()
            entries.append((status.st_mtime_ns, status.st_size, file))
    total = 0
    for _, size, file in sorted(entries, reverse=True):
        if (total := total + size) > most_bytes:
            with contextlib.suppress(OSError):
                # The lock goes first, since no process asks for it while the file is there.
                _remove(folder / f"{file.stem.rpartition('-')[0]}.lock")
                _remove(file)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """Removed at exit. Under a name that lasted, another user could plant a library there."""
    return tempfile.TemporaryDirectory(prefix="adjoint-")
