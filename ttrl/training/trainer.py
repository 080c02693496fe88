"""TRL's GRPO, fed with our rollouts and our log-probabilities. Loss, optimiser, DDP and logging stay TRL's."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback
from trl import GRPOConfig, GRPOTrainer

from ttrl.lru import Lru
from ttrl.models.load import LoadedModel
from ttrl.models.prompts import Prompt
from ttrl.processes import gather
from ttrl.rewards.vote import vote
from ttrl.rollouts.types import Rollout
from ttrl.seeds import derive_seed
from ttrl.training.groups import GroupSampler, Visit, has_signal, trained
from ttrl.training.scoring import Completion, score

_REFERENCE_CACHE = "reference_logprobs.pt"


class LabelFreeTrainer(GRPOTrainer):
    def __init__(
        self,
        model: LoadedModel,
        arguments: GRPOConfig,
        groups: GroupSampler,
        visits: Sequence[Visit],
        record: Callable[[Sequence[Rollout]], None] = lambda _: None,
        checkpointing: bool | None = None,
    ) -> None:
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        self._loaded, self._groups, self._visits, self._record = model, groups, visits, record
        self._checkpointing = checkpointing
        self._rollouts: list[Rollout] = []
        self._has_signal = True
        self._reference: Lru[Tensor] = Lru(1_000_000, len)
        rows = {"prompt": [visit.question.text for visit in visits], "visit": list(range(len(visits)))}
        super().__init__(
            model=model.module,
            reward_funcs=self.label_free,
            args=arguments,
            train_dataset=datasets.Dataset.from_dict(rows),
            processing_class=model.prompter.tokenizer,
            rollout_func=self._hand_over_rollouts,
        )
        self.eos_token_ids = model.end_ids
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        for parameter in model.module.parameters():
            if parameter.requires_grad:  # TRL casts a QLoRA adapter to bf16, in which steps of 1e-5 vanish
                parameter.data = parameter.data.float()
        # DDP syncs only gradients that flow through its own forward call, so scoring has to be reachable from there.
        base = model.decoder.model
        plain_forward = base.forward

        def forward(*args: Any, compute: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            return compute() if compute else plain_forward(*args, **kwargs)

        base.forward = functools.wraps(plain_forward)(forward)

    def _send_telemetry(self) -> None:
        """Nothing leaves the machine unasked."""

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL writes one at every checkpoint, which takes longer than the checkpoint."""

    @property
    def uses_per_generation(self) -> int:
        return self.args.steps_per_generation * self.num_iterations

    @property
    def between_generations(self) -> bool:
        return self._step % self.uses_per_generation == 0

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # Dropout then depends on the step alone, and a resumed run repeats it exactly.
        step = self.state.global_step, self._step % self.args.gradient_accumulation_steps
        torch.manual_seed(derive_seed(self.args.seed, step, self.accelerator.process_index))
        return super().training_step(*args, **kwargs)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        numbers = [row["visit"] for row in inputs[:: self.num_generations]]
        groups = self._groups.sample([self._visits[number] for number in numbers])
        self._rollouts = [rollout for group in groups for rollout in trained(group)]
        for group in groups:
            for rollout in group:
                rollout.step = self.state.global_step + 1
            self._log_metric("agreement", vote(group).agreement)
            self._log_metric("unreadable", sum(rollout.answer is None for rollout in group) / len(group))

        all_numbers, all_groups = zip(*gather(list(zip(numbers, groups, strict=True))), strict=True)
        self._groups.observe([self._visits[number] for number in all_numbers], all_groups)
        self._record([rollout for group in all_groups for rollout in group])
        # With no signal, a step would only replay Adam's momentum. One that spans several batches is never skipped.
        spans_batches = self.uses_per_generation % self.args.gradient_accumulation_steps
        self._has_signal = bool(spans_batches) or any(has_signal(group) for group in all_groups)
        return super()._generate_and_score_completions(inputs)

    def _prompts(self) -> list[Prompt]:
        prompter = self._loaded.prompter
        return [prompter.prompt(r.request.chat, r.question_id) for r in self._rollouts if r.request]

    def _hand_over_rollouts(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        return {
            "prompt_ids": [list(prompt.ids) for prompt in self._prompts()],
            "completion_ids": [list(rollout.token_ids) for rollout in self._rollouts],
            "logprobs": None,  # a layer path is not the policy, so its log-probabilities are no importance weights
        }

    def _generate(self, prompts: list[str]) -> tuple[Any, ...]:
        # TRL shuffles `images` along with the rows and hands them to the scoring call, so the prompts ride there.
        return (*super()._generate(prompts)[:-1], self._prompts())

    def label_free(self, log_extra: Callable[[str, list[Any]], None], **_: Any) -> list[float | None]:
        for column in ("question_id", "answer", "path"):
            log_extra(column, [getattr(rollout, column) or "" for rollout in self._rollouts])
        return [rollout.reward for rollout in self._rollouts]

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
            rows = input_ids[:, -logits_to_keep:].tolist()
            lengths = attention_mask[:, -logits_to_keep:].sum(1).tolist()
            completions = [(prompt, tuple(ids[:n])) for prompt, ids, n in zip(images, rows, lengths, strict=True)]
            if self._reference_is_active():
                scores = self._reference_scores(completions)
            else:
                decoder = self._loaded.decoder
                scores = model(compute=lambda: score(decoder, completions, self.temperature, self._checkpointing))
            values = torch.stack([torch.nn.functional.pad(s, (0, 0, 0, logits_to_keep - len(s))) for s in scores])
            if torch.is_grad_enabled() and not values.requires_grad:  # every completion was masked out
                values = values + 0 * sum(p.sum() for p in model.parameters() if p.requires_grad)
        return values[..., 0], values[..., 1], None

    def _reference_is_active(self) -> bool:
        layer = next(part for part in self._loaded.decoder.layers.modules() if hasattr(part, "disable_adapters"))
        return layer.disable_adapters or layer.active_adapters == ["ref"]

    def _reference_scores(self, completions: Sequence[Completion]) -> list[Tensor]:
        known = {item: self._reference.values.get((item[0].key, item[1])) for item in completions}
        if missing := [item for item, scores in known.items() if scores is None]:
            with self._loaded.sampling_mode():
                fresh = score(self._loaded.decoder, missing, self.temperature)
            for item, scores in zip(missing, fresh, strict=True):
                known[item] = scores.to("cpu", copy=True)
                self._reference.put((item[0].key, item[1]), known[item])  # type: ignore[arg-type]
        return [known[item].to(self.accelerator.device) for item in completions]  # type: ignore[union-attr]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        # Recomputing these in another pack would change their last bits, and with them the adapter.
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        torch.save(list(self._reference.values.items()), self._reference_file(folder))
        self.accelerator.wait_for_everyone()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        for key, scores in torch.load(self._reference_file(Path(resume_from_checkpoint))):
            self._reference.put(key, scores)

    def _reference_file(self, folder: Path) -> Path:
        return folder / f"{self.accelerator.process_index}-{_REFERENCE_CACHE}"
