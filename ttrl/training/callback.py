"""Runs beside the trainer: consults the guard, watches for NaN, and holds a healthy adapter to fall back on."""

import contextlib
import logging
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ttrl.errors import NotFinite
from ttrl.journal import Journal
from ttrl.models.adapter_folder import read_adapter_config
from ttrl.processes import gather, world
from ttrl.training.guard import Vitals, diagnose, is_clearly_healthy
from ttrl.training.trainers import LoopTrainer

_FALLBACK = "fallback.pt"
logger = logging.getLogger(__name__)


def _checkpoint(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


class GuardCallback(TrainerCallback):
    def __init__(
        self,
        trainer: LoopTrainer,
        journal: Journal,
        every: int,
        probe: Callable[[int], Vitals | None],
        on_new_weights: Callable[[], None],
        more_progress: Callable[[], dict[str, Any]],
        is_patient: bool = False,
    ) -> None:
        """`probe` tries the model at a step, and gives no vitals where the guard is off.

        A patient guard judges only the last step: under a vote that is held once, a swing cannot feed itself.
        """
        self._is_patient = is_patient
        self._trainer, self._journal, self._every, self._probe = trainer, journal, every, probe
        self._on_new_weights, self._more_progress = on_new_weights, more_progress
        self._weights = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        self._updated, self._exits = False, contextlib.ExitStack()
        self.checks, self.updates = list(journal.progress.checks), journal.progress.updates
        self.stop_reason: str | None = None

    def train(self) -> bool:
        """Runs the trainer from the journal's checkpoint. Returns whether it failed."""
        trainer, name = self._trainer, self._journal.progress.checkpoint
        checkpoint = name and Path(trainer.args.output_dir, name)
        for config in checkpoint.rglob("adapter_config.json") if checkpoint else ():
            read_adapter_config(config.parent)  # the trainer loads each that it finds
        trainer.add_callback(self)
        with self._exits:
            try:
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            except NotFinite as error:
                self.stop_reason = str(error)[0].lower() + str(error)[1:].rstrip(".")
                self._fall_back()
                return True
        return False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._on_new_weights()
        self._last_check = state.global_step
        self._remember(state.global_step)
        if (fallback := _checkpoint(args, state) / _FALLBACK).exists():
            self.kept_step, self._healthy = torch.load(fallback, weights_only=True)
        if not state.global_step:
            self._check(0)
        self._bar = self._exits.enter_context(self._journal.meter("Training", state.max_steps, state.global_step))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        self._updated = bool(gradients)
        if not all(gather([self._trainer.loss_is_finite])):
            raise NotFinite("The loss is not finite.")
        if gradients and not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise NotFinite("The gradient is not finite.")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()
        if self._updated:
            if not torch.nn.utils.get_total_norm(self._weights, foreach=True).isfinite():
                raise NotFinite("The adapter's weights are not finite.")
            self.updates += 1
            self._on_new_weights()
        due = state.global_step - self._last_check >= self._every and self._trainer.between_generations
        is_last = state.global_step >= state.max_steps
        if not due and not is_last:
            return
        self._last_check = state.global_step
        is_safe = self._check(state.global_step)
        if self._is_patient and not is_last:
            self.stop_reason = None
        if self.stop_reason:
            self._fall_back()
            control.should_training_stop = True
        else:
            if is_safe or is_last:
                self._remember(state.global_step)
            control.should_save = not is_last

    def _check(self, step: int) -> bool:
        """Whether the adapter is fit to fall back on. Sets `stop_reason`."""
        with self._journal.timing("guard"):
            now = self._probe(step)
        if not now:
            return True
        self.checks.append({"step": step, "vitals": asdict(now)})
        start = Vitals(**self.checks[0]["vitals"])
        self.stop_reason = diagnose(start, now)
        return is_clearly_healthy(start, now)

    def _remember(self, step: int) -> None:
        self.kept_step = step
        self._healthy = [weight.detach().to("cpu", copy=True) for weight in self._weights]

    @torch.no_grad()
    def _fall_back(self) -> None:
        for weight, healthy in zip(self._weights, self._healthy, strict=True):
            weight.copy_(healthy)
        logger.warning("Training stopped: %s.", self.stop_reason)
        self._on_new_weights()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The checkpoint counts only once the progress names it. Until then, the one before it stays.
        newest = _checkpoint(args, state)
        if world().is_main_process and self.kept_step < state.global_step:
            torch.save((self.kept_step, self._healthy), newest / _FALLBACK)
        self._journal.secure(newest)
        checks = list(self.checks)
        self._journal.commit(checkpoint=newest.name, checks=checks, updates=self.updates, **self._more_progress())
        if world().is_main_process:
            for older in set(newest.parent.glob("checkpoint-*")) - {newest}:
                shutil.rmtree(older)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "agreement" in logs:
            self._bar.set_postfix({name: f"{logs[name]:.2f}" for name in ("reward", "agreement")}, refresh=False)
