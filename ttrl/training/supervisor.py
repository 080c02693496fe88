"""Runs beside the trainer: shows progress, consults the guard, and holds a healthy adapter to fall back on."""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import TrainerCallback

from ttrl.processes import world
from ttrl.runs.folder import RunFolder, flush_to_disk
from ttrl.training.guard import Vitals, diagnose, is_clearly_healthy
from ttrl.training.trainer import LabelFreeTrainer

_FALLBACK = "fallback.pt"


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


class Supervisor(TrainerCallback):
    def __init__(
        self,
        trainer: LabelFreeTrainer,
        run: RunFolder,
        every: int,
        probe: Callable[[int], Vitals] | None,
        on_new_weights: Callable[[], None],
        extra_notes: Callable[[], dict[str, Any]],
    ) -> None:
        self._trainer, self._run, self._every, self._probe = trainer, run, every, probe
        self._on_new_weights, self._extra_notes = on_new_weights, extra_notes
        self._weights = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        self._updated = False
        self.checks: list[dict[str, Any]] = list(run.notes.get("checks", []))
        self.updates: int = run.notes.get("updates", 0)
        self.stop_reason: str | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._on_new_weights()
        self._last_check = state.global_step
        self._remember(state.global_step)
        if (fallback := _checkpoint(args, state) / _FALLBACK).exists():
            self.kept_step, self._healthy = torch.load(fallback)
        if not self.checks:
            self._check(0)
        silent = not world().is_main_process
        self._bar = tqdm(desc="Training", total=state.max_steps, initial=state.global_step, unit="step", disable=silent)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._updated = any(weight.grad is not None for weight in self._weights)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()
        if self._updated:
            self.updates += 1
            self._on_new_weights()
        due = state.global_step - self._last_check >= self._every and self._trainer.between_generations
        is_last = state.global_step >= state.max_steps
        if not due and not is_last:
            return
        self._last_check = state.global_step
        is_safe = self._check(state.global_step)
        if self.stop_reason:
            self._restore()
            control.should_training_stop = True
        else:
            if is_safe or is_last:
                self._remember(state.global_step)
            control.should_save = not is_last

    def _check(self, step: int) -> bool:
        """Whether the adapter is fit to fall back on. Sets `stop_reason`."""
        if not self._probe:
            return True
        with self._run.timing("guard"):
            now = self._probe(step)
        self.checks.append({"step": step, "vitals": asdict(now)})
        start = Vitals(**self.checks[0]["vitals"])
        self.stop_reason = diagnose(start, now)
        return is_clearly_healthy(start, now)

    def _remember(self, step: int) -> None:
        self.kept_step = step
        self._healthy = [weight.detach().to("cpu", copy=True) for weight in self._weights]

    @torch.no_grad()
    def _restore(self) -> None:
        for weight, healthy in zip(self._weights, self._healthy, strict=True):
            weight.copy_(healthy)
        self._on_new_weights()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The checkpoint counts only once the run's state names it. Until then, the one before it stays.
        newest = _checkpoint(args, state)
        if world().is_main_process:
            if self.kept_step < state.global_step:
                torch.save((self.kept_step, self._healthy), newest / _FALLBACK)
            flush_to_disk(newest)
        self._run.commit(checkpoint=newest.name, checks=self.checks, updates=self.updates, **self._extra_notes())
        if world().is_main_process:
            for older in set(newest.parent.glob("checkpoint-*")) - {newest}:
                shutil.rmtree(older)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "agreement" in logs:
            self._bar.set_postfix({name: f"{logs[name]:.2f}" for name in ("reward", "agreement")}, refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()
