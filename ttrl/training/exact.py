"""GRPO's expected gradient. With a closed set of answers one pass gives the whole policy, so nothing is sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import use_adapter

from ttrl.data.images import UnreadableImage
from ttrl.processes import everywhere, gather
from ttrl.rewards.functions import Reward
from ttrl.rollouts.policy import Odds, Policy, unrotate
from ttrl.rollouts.types import Entry
from ttrl.training.groups import Visit, ballots, leading
from ttrl.training.scoring import Options, option_logprobs
from ttrl.training.survey import Survey
from ttrl.training.trainer import LabelFreeTrainer

_EPSILON = 1e-4  # TRL's, beside a group's standard deviation


def expected_loss(logprobs: Tensor, reference: Tensor, rewards: Tensor, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    """The loss whose gradient is GRPO's on an endless group; and its mean reward and KL. Each input is by option."""
    chances = logprobs.exp()
    mean = (chances * rewards).sum()
    deviation = (chances * (rewards - mean) ** 2).sum().sqrt().detach()
    divergence = (chances * (logprobs - reference)).sum()
    advantage = (chances * (rewards - mean.detach())).sum() / (deviation + _EPSILON)
    return beta * divergence - advantage, mean.detach(), divergence.detach()


@dataclass(frozen=True)
class Lesson:
    asked: Options
    start: Odds | None  # the starting model's, if the vote asked it in this very way
    rewards: Sequence[float]  # by option
    entries: Sequence[Entry]  # the vote, for the record


class ExactTrainer(LabelFreeTrainer):
    def __init__(self, policy: Policy, survey: Survey, reward: Reward, *args: Any, **kwargs: Any) -> None:
        self._policy, self._survey, self._reward = policy, survey, reward
        super().__init__(*args, **kwargs)

    def _prepare_inputs(self, rows: Any) -> dict[str, Any]:
        """TRL hands over a whole step's questions for each of its parts. The last part always gets one."""
        parts = self.args.gradient_accumulation_steps
        if not self._step % parts:
            visits = [self._visits[number] for number in self._begin_batch(rows)]
            self._lessons = everywhere(lambda: [self._lesson(visit) for visit in visits])
            entries = gather([entry for lesson in self._lessons if lesson for entry in lesson.entries])
            self._record([replace(entry, step=self.state.global_step + 1) for entry in entries])
            self._has_signal = any(gather([bool(one and len(set(one.rewards)) > 1) for one in self._lessons]))
        return {"lessons": [lesson for lesson in self._lessons[parts - 1 - self._step % parts :: parts] if lesson]}

    def _lesson(self, visit: Visit) -> Lesson | None:
        question, policy, survey = visit.question, self._policy, self._survey
        if question.id not in survey.votes or question.id in policy.engine.lost:
            return None
        try:
            for image in question.images:
                self._loaded.decoder.encoder(image)
        except UnreadableImage as error:
            policy.engine.lost[question.id] = str(error)
            return None
        answers = [unrotate(question, letter, 0) for letter in question.letters]
        entries = ballots(policy, visit, survey.votes[question.id], list(dict.fromkeys(answers)))
        rewards = dict(zip(dict.fromkeys(answers), self._reward(question, entries), strict=True))
        # One order a visit: each more would cost as much as half a step, and the next question brings another.
        shift = 0 if policy.wording.by_name(question) else survey.pool.variants(question, visit.epoch)[0].shift
        menu = policy.menu(question, shift)
        return Lesson(
            Options(self._loaded.prompter.prompt(menu.chat, question.id), menu.replies, menu.ways),
            survey.start.get((question.id, shift)),
            [rewards[answer] for answer in answers],
            [replace(entry, reward=rewards[entry.answer or ""]) for entry in leading(entries)],
        )

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        lessons: list[Lesson] = inputs["lessons"]
        if not self._has_signal:  # a step would only replay Adam's momentum
            return torch.zeros((), device=self.accelerator.device, requires_grad=True)
        if not lessons:  # the other processes still need this one's gradients
            return model(compute=lambda: 0 * sum(p.sum() for p in model.parameters() if p.requires_grad))
        asked = [lesson.asked for lesson in lessons]
        starts = self._starts(lessons) if self.beta else None
        likelihoods = model(compute=lambda: option_logprobs(self._loaded.decoder, asked, self._checkpointing))
        losses = []
        for lesson, values, start in zip(lessons, likelihoods, starts or likelihoods, strict=True):
            now, before = ((odds / self.temperature).log_softmax(0) for odds in (values, start.detach()))
            rewards = torch.tensor(lesson.rewards, device=now.device)
            loss, mean, divergence = expected_loss(now, before, rewards, self.beta)
            losses.append(loss)
            agreement = now.detach().exp()[rewards == rewards.max()].sum()
            for name, value in {"reward": mean, "kl": divergence, "agreement": agreement, "unreadable": 0}.items():
                self._metrics["train"][name].append(float(value))
        return torch.stack(losses).sum() / len(self._lessons)

    def _starts(self, lessons: Sequence[Lesson]) -> list[Tensor]:
        module, device = self._loaded.module, self.accelerator.device

        def compute(missing: list[Options]) -> list[Tensor]:
            with use_adapter(module, adapter_name="ref" if "ref" in module.peft_config else None):
                return option_logprobs(self._loaded.decoder, missing)

        unknown = [lesson.asked for lesson in lessons if not lesson.start]
        computed = iter(self._reference_values(unknown, lambda asked: asked.key, compute))
        return [torch.tensor(lesson.start, device=device) if lesson.start else next(computed) for lesson in lessons]
