"""TRL's GRPO loss, fed with our rollouts and our log-probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ttrl.models.prompts import Prompt
from ttrl.processes import everywhere, gather
from ttrl.rewards.vote import vote
from ttrl.rollouts.types import Entry
from ttrl.training.groups import GroupSampler
from ttrl.training.scoring import score
from ttrl.training.trainer import LabelFreeTrainer


class SampledTrainer(LabelFreeTrainer):
    def __init__(self, groups: GroupSampler, *args: Any, **kwargs: Any) -> None:
        self._groups, self._has_signal = groups, True
        self._rows: list[tuple[Entry, Prompt, tuple[int, ...]]] = []
        super().__init__(*args, **kwargs)
        # TRL takes a reply that has no end token for one that was cut off, and a lone letter has none.
        self._masks_truncated, self.mask_truncated_completions = self.args.mask_truncated_completions, False

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        numbers = self._begin_batch(inputs)
        groups = everywhere(lambda: self._groups.sample([self._visits[number] for number in numbers]))
        self._rows = [
            self._row(*pair) for group in groups for pair in zip(group.trained, group.trained_ids, strict=True)
        ]
        for group in groups:
            self._log_metric("agreement", vote(group.entries).agreement)
            self._log_metric("unreadable", sum(entry.answer is None for entry in group.entries) / len(group.entries))

        all_numbers, all_groups = zip(*gather(list(zip(numbers, groups, strict=True))), strict=True)
        self._groups.observe([self._visits[number] for number in all_numbers], all_groups)
        step = self.state.global_step + 1
        self._record([replace(entry, step=step) for group in all_groups for entry in group.entries])
        # With no signal, a step would only replay Adam's momentum. One that spans several batches is never skipped.
        spans_batches = self.uses_per_generation % self.args.gradient_accumulation_steps
        self._has_signal = bool(spans_batches) or any(group.has_signal for group in all_groups)
        with mock.patch.object(self, "eos_token_ids", [ids[-1] for _, _, ids in self._rows]):
            batch = super()._generate_and_score_completions(inputs)
        cut_off = [entry.truncated for group in all_groups for entry in group.trained]
        self._metrics["train"]["completions/clipped_ratio"][-1] = sum(cut_off) / len(cut_off)
        if self._masks_truncated:
            batch["completion_mask"][[entry.truncated for entry, _, _ in self._rows]] = 0
            batch["num_items_in_batch"] = self.accelerator.gather(batch["completion_mask"].sum()).sum()
        return batch

    def _row(self, entry: Entry, ids: tuple[int, ...]) -> tuple[Entry, Prompt, tuple[int, ...]]:
        if not (ids and entry.request):  # its picture is lost. TRL still needs a row, which has no advantage
            return entry, Prompt(tuple(self._loaded.end_ids[:1])), tuple(self._loaded.end_ids[:1])
        return entry, self._loaded.prompter.prompt(entry.request.chat, entry.question_id), ids

    def _hand_over_rollouts(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        return {
            "prompt_ids": [list(prompt.ids) for _, prompt, _ in self._rows],
            "completion_ids": [list(ids) for _, _, ids in self._rows],
            "logprobs": None,  # a layer path is not the policy, so its log-probabilities are no importance weights
        }

    def _generate(self, prompts: list[str]) -> tuple[Any, ...]:
        # TRL shuffles `images` along with the rows and hands them to the scoring call, so the prompts ride there.
        return (*super()._generate(prompts)[:-1], [prompt for _, prompt, _ in self._rows])

    def label_free(self, **given: Any) -> list[float | None]:
        log_extra: Callable[[str, list[Any]], None] = given["log_extra"]
        for column in ("question_id", "answer", "path"):
            log_extra(column, [getattr(entry, column) or "" for entry, _, _ in self._rows])
        return [entry.reward for entry, _, _ in self._rows]

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        if self._has_signal:
            return super().compute_loss(model, inputs, *args, **kwargs)
        return torch.zeros((), device=self.accelerator.device, requires_grad=True)  # leaves every gradient None

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *,
        images: Sequence[Prompt],
        **_: Any,
    ) -> tuple[Tensor, Tensor, None]:
        values = torch.zeros(len(input_ids), logits_to_keep, 2, device=input_ids.device)
        if self._has_signal:
            decoder, rows = self._loaded.decoder, input_ids[:, -logits_to_keep:].tolist()
            lengths = attention_mask[:, -logits_to_keep:].sum(1).tolist()
            completions = [(prompt, tuple(ids[:n])) for prompt, ids, n in zip(images, rows, lengths, strict=True)]
            if self._reference_is_active():
                scores = self._reference_values(
                    completions,
                    lambda item: (item[0].key, item[1]),
                    lambda some: score(decoder, some, self.temperature),
                )
            else:
                scores = model(compute=lambda: score(decoder, completions, self.temperature, self._checkpointing))
            values = torch.stack([torch.nn.functional.pad(s, (0, 0, 0, logits_to_keep - len(s))) for s in scores])
            if torch.is_grad_enabled() and not values.requires_grad:  # every completion was masked out
                values = values + 0 * sum(p.sum() for p in model.parameters() if p.requires_grad)
        return values[..., 0], values[..., 1], None

    def _reference_is_active(self) -> bool:
        layer = next(part for part in self._loaded.decoder.layers.modules() if hasattr(part, "disable_adapters"))
        return layer.disable_adapters or layer.active_adapters == ["ref"]
