"""Compares LaTeX with math-verify, in a process of its own.

Its built-in time limit is a signal, which works only on the main thread and cannot interrupt a huge integer power.
A process can always be killed.
"""

import atexit
import json
import logging
import queue
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import IO, Any

from ttrl.lru import Lru

SECONDS_PER_CHECK = 2.0
_SECONDS_TO_START = 120.0

logger = logging.getLogger(__name__)


class LatexChecker:
    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()  # "timeouts" and "errors"; each counts as not equal
        self._known: Lru[bool | None] = Lru(100_000)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._lines: queue.Queue[str] = queue.Queue()
        atexit.register(self.close)

    def equal(self, first: str, second: str) -> bool:
        with self._lock:
            # Trying each against a plain number first lets a hostile expression time out once, not once per pair.
            return all(self._ask(text, "1") is not None for text in (first, second)) and bool(self._ask(first, second))

    def _ask(self, first: str, second: str) -> bool | None:
        return self._known.get((first, second), lambda: self._ask_worker(first, second))

    def _ask_worker(self, first: str, second: str) -> bool | None:
        process = self._process or self._start()
        print(json.dumps([first, second]), file=process.stdin, flush=True)
        try:
            verdict: Any = json.loads(self._lines.get(timeout=SECONDS_PER_CHECK) or '"the checker died"')
        except queue.Empty:
            verdict = None
        if isinstance(verdict, bool):
            return verdict
        self.close()
        self.failures["errors" if verdict else "timeouts"] += 1
        logger.warning("Could not compare %.60r with %.60r: %s.", first, second, verdict or "it took too long")
        return None

    def _start(self) -> "subprocess.Popen[str]":
        command = [sys.executable, "-P", str(Path(__file__).with_name("latex_worker.py"))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._lines = queue.Queue()
        threading.Thread(target=_forward, args=(self._process.stdout, self._lines), daemon=True).start()
        if not self._lines.get(timeout=_SECONDS_TO_START):
            self.close()
            raise RuntimeError("The math-verify process did not start.")
        return self._process

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None


def _forward(output: IO[str], lines: "queue.Queue[str]") -> None:
    for line in output:
        lines.put(line)
    lines.put("")


checker = LatexChecker()
