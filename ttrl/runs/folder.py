"""A run folder that survives being killed at any moment.

Records are only ever appended. state.json, replaced atomically, says how much of each file counts and how far the run
had come; a resumed run cuts each file back to that.
"""

import contextlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import yaml

from ttrl.errors import UserError

FORMAT = 1
STATE, CONFIG, SUMMARY, REPORT = "state.json", "config.yaml", "summary.json", "report.html"
QUESTIONS, ROLLOUTS, PREDICTIONS, THUMBNAILS = (
    "questions.jsonl",
    "rollouts.jsonl",
    "predictions.jsonl",
    "thumbnails.jsonl",
)
_FREE_ON_RESUME = ("batch_size", "threads", "vllm_url", "prm_url")  # where and how fast, not what
_LOCK = ".lock"
_PARTIAL = ".partial"


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(path.name + _PARTIAL)
    with partial.open("wb") as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def flush_to_disk(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_state(path: Path) -> dict[str, Any]:
    if not (path / STATE).is_file():
        raise UserError(f"{path} is not a run folder: it has no {STATE}.")
    state = json.loads((path / STATE).read_bytes())
    if state["format"] > FORMAT:
        raise UserError(f"{path} has format {state['format']}, which is newer than this ttrl. Upgrade it.")
    return state


def refuse_if_used(path: Path, resume: bool) -> None:
    if path.exists() and not path.is_dir():
        raise UserError(f"--output {path} is a file.")
    contents = {entry.name for entry in path.glob("*")} - {_LOCK, STATE + _PARTIAL}
    if contents and not (resume and STATE in contents):
        advice = "continue it with --resume true, or choose" if STATE in contents else "choose"
        raise UserError(f"The folder {path} is already used: {advice} another --output.")


class RunFolder:
    """Only the main process writes. The others hold a copy of the state, and go through the same motions."""

    def __init__(self, path: Path, state: dict[str, Any], lock: filelock.BaseFileLock | None = None) -> None:
        self.path, self.state, self._lock = path, state, lock
        self._running: dict[str, float] = {}

    @classmethod
    def claim(cls, path: Path, identity: Mapping[str, Any], resume: bool) -> "RunFolder":
        """Lock the folder for the run that `identity` describes: its command, settings, data and processes."""
        refuse_if_used(path, resume)
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / _LOCK, blocking=False)  # the system frees it if the process dies
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another run is using {path} right now.") from None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(lock.release)
            refuse_if_used(path, resume)
            if (path / STATE).exists():
                state = read_state(path)
                _refuse_changes(path, state["identity"], json.loads(json.dumps(identity)))
                state["identity"] = identity
            else:
                state = {"format": FORMAT, "id": secrets.token_hex(6), "identity": identity}
                state |= {"sizes": {}, "notes": {}, "seconds": {}}
            run = cls(path, state, lock)
            run._roll_back()
            run.commit()
            run.write(CONFIG, yaml.safe_dump(identity["settings"], sort_keys=False, allow_unicode=True))
            on_failure.pop_all()
        return run

    def _roll_back(self) -> None:
        for name in (ROLLOUTS, PREDICTIONS):
            file, size = self.path / name, self.state["sizes"].get(name, 0)
            if size > (file.stat().st_size if file.exists() else 0):
                raise UserError(f"{file} is shorter than the run left it, so the run cannot be resumed.")
            if file.exists():
                os.truncate(file, size)

    @property
    def notes(self) -> dict[str, Any]:
        return self.state["notes"]

    @property
    def is_writer(self) -> bool:
        return self._lock is not None

    def write(self, name: str, content: str | bytes) -> None:
        if self.is_writer:
            write_atomically(self.path / name, content)

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        if self.is_writer:
            with (self.path / name).open("ab") as file:
                file.write(json_lines(rows).encode())

    def commit(self, **notes: Any) -> None:
        """Make all that was appended count, together with `notes`."""
        self.notes.update(notes)
        self._count_time()
        for name in (ROLLOUTS, PREDICTIONS):
            if self.is_writer and (self.path / name).exists():
                with (self.path / name).open("ab") as file:
                    os.fsync(file.fileno())
                    self.state["sizes"][name] = file.tell()
        self.write(STATE, json.dumps(self.state))

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        self._running[phase] = time.perf_counter()
        yield
        self._count_time()
        del self._running[phase]

    def _count_time(self) -> None:
        now = time.perf_counter()
        for phase, since in self._running.items():
            self.state["seconds"][phase] = self.state["seconds"].get(phase, 0.0) + now - since
            self._running[phase] = now

    @property
    def holds_work(self) -> bool:
        return any(self.state["sizes"].values())

    def discard(self) -> None:
        """Empty the folder of a run that was refused before it did anything, so that its name can be used again."""
        if self.is_writer:
            for name in (CONFIG, QUESTIONS, ROLLOUTS, PREDICTIONS, THUMBNAILS):
                (self.path / name).unlink(missing_ok=True)
            for name in ("wandb", "checkpoints"):
                shutil.rmtree(self.path / name, ignore_errors=True)
            (self.path / STATE).unlink()

    def release(self) -> None:
        if self._lock:
            self._lock.release()


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _refuse_changes(path: Path, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    before, now = _flat(stored["settings"]), _flat(given["settings"])
    changes = [
        f"{name} was {before.get(name)!r} and is now {now.get(name)!r}"
        for name in before | now
        if before.get(name) != now.get(name) and name not in _FREE_ON_RESUME
    ]
    if stored["command"] != given["command"]:
        changes = [f"it was a `ttrl {stored['command']}` run"]
    changes += [
        f"the {part} changed" for part in stored["inputs"] if stored["inputs"][part] != given["inputs"].get(part)
    ]
    if changes:
        raise UserError(f"Cannot resume {path}: {'; '.join(changes)}.")
