"""A run folder that survives being killed at any moment.

Records are only ever appended. state.json, replaced atomically, says how much of each file counts and how far the run
had come; a resumed run cuts each file back to that.
"""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from ttrl.errors import UserError
from ttrl.journal import EVIDENCE, PREDICTIONS, ROLLOUTS, Journal, Row
from ttrl.runs.files import (
    ADAPTER,
    ANSWERS,
    CONFIG,
    QUESTIONS,
    STATE,
    STOPPED,
    THUMBNAILS,
    WRITTEN,
    json_lines,
    read_lines,
    write_atomically,
    write_unless_edited,
)
from ttrl.runs.migrate import current_evidence
from ttrl.runs.state import Identity, State, read_state, refuse_changes, refuse_short

_APPENDED = (ROLLOUTS, PREDICTIONS, EVIDENCE)
_LOCK = ".lock"


def refuse_if_used(path: Path, resume: bool, resumable: bool = True) -> None:
    if path.exists() and not path.is_dir():
        raise UserError(f"--output {path} is a file.")
    contents = {entry.name for entry in path.glob("*")} - {_LOCK, STOPPED, f"{STATE}.partial"}
    if contents and not (resume and STATE in contents):
        advice = "continue it with --resume, or choose" if resumable and STATE in contents else "choose"
        raise UserError(f"The folder {path} is already used: {advice} another --output.")


def new_folder(stem: str) -> Path:
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 10_000))
    return next(path for path in map(Path, names) if not path.exists())


class RunFolder(Journal):
    """Only the main process writes. The others hold a copy of the state, and go through the same motions."""

    def __init__(self, path: Path, state: State, lock: filelock.BaseFileLock | None = None) -> None:
        super().__init__(path, state.notes)
        self.state, self.seconds, self._lock = state, state.seconds, lock

    @classmethod
    def open(cls, path: Path, identity: Identity, resume: bool) -> "RunFolder":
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
            state = State(secrets.token_hex(6), identity)
            if (path / STATE).exists():
                state = read_state(path)
                refuse_changes(path, state.identity, identity)
                refuse_short(path, state.weights)
            run = cls(path, replace(state, identity=identity), lock)
            for name in _APPENDED:
                if (path / name).exists():
                    os.truncate(path / name, state.sizes.get(name, 0))
            (path / STOPPED).unlink(missing_ok=True)
            run.commit()
            write_unless_edited(path, CONFIG, identity.as_config())
            on_failure.pop_all()
        return run

    @property
    def is_writer(self) -> bool:
        return self._lock is not None

    def write(self, name: str, content: str | bytes) -> None:
        if self.is_writer:
            write_atomically(self.path / name, content)
            if name in (THUMBNAILS, ANSWERS):
                self.state.sizes[name] = (self.path / name).stat().st_size

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        if self.is_writer:
            with (self.path / name).open("ab") as file:
                file.write(json_lines(rows).encode())

    def rewrite(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        if self.is_writer:
            self.state.sizes[name] = 0  # first: a file that is shorter than the state says counts as damaged
            self.write(STATE, json.dumps(self.state.to_json()))
            self.write(name, json_lines(rows))

    def read(self, name: str) -> Iterator[Row]:
        rows = read_lines(self.path / name)
        return map(current_evidence, rows) if name == EVIDENCE else rows

    def commit(self, **changes: Any) -> None:
        super().commit(**changes)
        self.state = replace(self.state, notes=self.progress)
        for name in _APPENDED:
            if self.is_writer and (self.path / name).exists():
                with (self.path / name).open("ab") as file:
                    os.fsync(file.fileno())
                    self.state.sizes[name] = file.tell()
        if self.is_writer:
            self.write(STATE, json.dumps(self.state.to_json()))

    def secure(self, folder: Path) -> None:
        self.state.weights.clear()
        for path in folder.rglob("*") if self.is_writer else ():
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
                if path.suffix != ".md":  # the card is written later
                    self.state.weights[path.relative_to(self.path).as_posix()] = path.stat().st_size

    @property
    def holds_work(self) -> bool:
        return any(self.state.sizes.get(name) for name in _APPENDED)

    def discard(self) -> None:
        """Empty the folder of a run that was refused before it did anything, so that its name can be used again."""
        if self.is_writer:
            for name in (CONFIG, WRITTEN, QUESTIONS, THUMBNAILS, ANSWERS, *_APPENDED):
                (self.path / name).unlink(missing_ok=True)
            for name in ("wandb", "checkpoints", ADAPTER):
                shutil.rmtree(self.path / name, ignore_errors=True)
            (self.path / STATE).unlink()

    def release(self) -> None:
        if self._lock:
            self._lock.release()
