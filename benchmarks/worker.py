"""A contender in a process of its own: under another Python, or on fewer cores."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_REPLY = "reply "


class Worker:
    """Starts `module`, and gives it `job`. Each call then has it do that job once."""

    def __init__(self, module: str, job: Any, python: str = sys.executable) -> None:
        self._process = subprocess.Popen(
            [python, "-m", module],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._send(json.dumps(job))

    def _send(self, line: str) -> None:
        print(line, file=self._process.stdin, flush=True)

    def __call__(self) -> Any:
        self._send("go")
        for line in self._process.stdout:
            if line.startswith(_REPLY):
                return json.loads(line.removeprefix(_REPLY))
        raise RuntimeError("A benchmark's worker stopped. Its error is printed above.")

    def __del__(self) -> None:
        self._process.kill()
        self._process.wait()


def serve(prepare: Callable[[Any], Callable[[], Any]]) -> None:
    """The worker's side."""
    work = prepare(json.loads(sys.stdin.readline()))
    for _ in sys.stdin:
        print(_REPLY + json.dumps(work()), flush=True)
