"""Compares LaTeX with math-verify, in a process of its own.

Its built-in time limit is a signal, which works only on the main thread and cannot interrupt a huge integer power.
A process can always be killed.
"""

import atexit
import decimal
import json
import logging
import queue
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import IO, Any

from cachetools import LRUCache

SECONDS_PER_CHECK = 2.0
_SECONDS_TO_START = 120.0
_EXACT, _SIX_DIGITS = decimal.Decimal("1e-40"), decimal.Decimal("5e-6")  # relative tolerances
_ANY_SIZE = decimal.Context(prec=60, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[])

logger = logging.getLogger(__name__)


class LatexChecker:
    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()  # "timeouts" and "errors"; each counts as not equal
        self._known: LRUCache[Any, Any] = LRUCache(100_000)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._lines: queue.Queue[str] = queue.Queue()
        atexit.register(self.close)

    def equal(self, first: str, second: str) -> bool:
        """Only pairs whose fingerprints agree reach math-verify.

        So a vote costs one request an answer, not one a pair, and a hostile expression times out once. It also keeps
        apart what math-verify lets through: two tiny values, or an equation and its right-hand side.
        """
        with self._lock:
            one, other = self._ask(first), self._ask(second)
            return bool(one and other and _fingerprints_agree(one, other) and self._ask(first, second))

    def _ask(self, *texts: str) -> Any:
        if texts not in self._known:
            self._known[texts] = self._ask_worker(texts)
        return self._known[texts]

    def _ask_worker(self, texts: tuple[str, ...]) -> Any:
        process = self._process or self._start()
        print(json.dumps(texts), file=process.stdin, flush=True)
        try:
            reply = json.loads(self._lines.get(timeout=SECONDS_PER_CHECK) or '"the checker died"')
        except queue.Empty:
            reply = None
        if isinstance(reply, bool | dict):
            return reply
        self.close()
        self.failures["errors" if reply else "timeouts"] += 1
        logger.warning("Could not check %.130s: %s.", " against ".join(map(repr, texts)), reply or "it took too long")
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


def _fingerprints_agree(one: dict[str, Any], other: dict[str, Any]) -> bool:
    tolerance = _EXACT if one["exact"] and other["exact"] else _SIX_DIGITS

    def close(first: str, second: str) -> bool:
        with decimal.localcontext(_ANY_SIZE):
            return first == second or abs(decimal.Decimal(first) / decimal.Decimal(second) - 1) <= tolerance

    pairs = [(one["views"][view], other["views"][view]) for view in one["views"].keys() & other["views"].keys()]
    return any(len(first) == len(second) and all(map(close, first, second)) for first, second in pairs)


def _forward(output: IO[str], lines: "queue.Queue[str]") -> None:
    for line in output:
        lines.put(line)
    lines.put("")


checker = LatexChecker()
