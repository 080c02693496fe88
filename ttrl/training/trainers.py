"""The steps, for each gradient. The optimiser, DDP, checkpoints and logging stay transformers' and TRL's."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import numpy
import torch
from cachetools import LRUCache
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, Trainer
from trl import GRPOConfig, GRPOTrainer

from ttrl.data.images import UnreadableImage
from ttrl.data.types import Question
from ttrl.journal import Row
from ttrl.models.adapters import restore_adapter
from ttrl.models.kernels import steady_attention
from ttrl.models.load import LoadedModel
from ttrl.models.logprobs import Completion, reply_logprobs, token_logprobs
from ttrl.models.paths import STANDARD
from ttrl.models.prompts import Prompt
from ttrl.predictions import SHOWN_SHARES
from ttrl.processes import everywhere, gather, own_share, world
from ttrl.rollouts.types import Rollout
from ttrl.rollouts.wording import OptionPrompt
from ttrl.seeds import derive_seed
from ttrl.training.loop import ABSENT, Group, Loop, Visit
from ttrl.training.recipe import batch_size

_REFERENCE_CACHE = "reference_logprobs.pt"


class LoopTrainer(Trainer):
    """Takes its batches from a `Loop`."""

    def __init__(
        self,
        model: LoadedModel,
        arguments: GRPOConfig,
        loop: Loop,
        visits: Sequence[Visit],
        record: Callable[[Iterable[Row]], None] = lambda _: None,
        on_visit: Callable[[int], None] = lambda epoch: None,
    ) -> None:
        self._loaded, self._loop, self._visits, self._record, self._on_visit = model, loop, visits, record, on_visit
        self._has_signal = self.loss_is_finite = True
        self._step, self._size = 0, batch_size(arguments, loop.recipe)
        super().__init__(
            model.module, args=arguments, processing_class=model.prompter.tokenizer, **self._parts(arguments)
        )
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

    def _next_groups(self, number: int) -> tuple[list[tuple[Visit, Group]], list[Group]]:
        """This process's part of the batch of that `number`; and the groups of all the processes."""
        visits, exact = self._visits[number * self._size :][: self._size], self._loop.recipe.exact
        self._on_visit(visits[0].epoch)
        own = own_share(visits)
        groups = everywhere(lambda: self._loop.groups(self._with_images(own) if exact else own, exact))
        self._loop.observe(visits, everyones := gather(groups))
        for group in everyones:  # of a thousand options, the leading ones
            kept = (
                sorted(group.rollouts, key=lambda rollout: -rollout.weight)[:SHOWN_SHARES] if exact else group.rollouts
            )
            self._record(replace(r, step=self.state.global_step + 1).to_row() for r in group.rollouts if r in kept)
        self._has_signal = any(group.has_signal for group in everyones)
        return list(zip(own, groups, strict=True)), everyones

    def _with_images(self, visits: Sequence[Visit]) -> Sequence[Visit]:
        """No engine has looked at these in this step, so none would notice that one has gone."""
        for question in (visit.question for visit in visits):
            try:
                list(map(self._loaded.decoder.prepare, question.images))
            except UnreadableImage as error:
                self._loop.policy.engine.lost[question.id] = str(error)
        return visits

    def _no_loss(self) -> Tensor:
        """It leaves every gradient None: with no signal, a step would only replay Adam's momentum."""
        return torch.zeros((), device=self.accelerator.device, requires_grad=True)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # Dropout then depends on the step alone, and a resumed run repeats it exactly.
        step = self.state.global_step, self._step % self.args.gradient_accumulation_steps
        torch.manual_seed(derive_seed(self.args.seed, step, self.accelerator.process_index))
        with steady_attention():
            loss = super().training_step(*args, **kwargs)
        self.loss_is_finite &= bool(loss.isfinite())
        return loss

    @property
    def between_generations(self) -> bool:
        return self._step % (self.args.steps_per_generation * self.args.num_iterations) == 0

    def _save(self, output_dir: str, state_dict: Any = None) -> None:
        """The adapters alone. PEFT's default would ask the Hub about the vocabulary at every checkpoint."""
        if self.args.should_save:
            self._loaded.module.save_pretrained(output_dir, save_embedding_layers=False)

    def floating_point_ops(self, inputs: Any) -> int:
        """Nothing reads it, and transformers would walk the whole model for it at every step."""
        return 0


def _zero(model: Any) -> Any:
    """With a gradient for every weight: the other processes still need this one's."""
    return 0 * sum(weight.sum() for weight in model.parameters() if weight.requires_grad)


def option_logprobs(
    model: LoadedModel, asked: Sequence[tuple[Question, OptionPrompt]], checkpointing: bool | None
) -> Tensor:
    """[prompts, options], padded with `ABSENT`."""
    longest, count = max(len(prompt.replies) // prompt.ways for _, prompt in asked), 0
    places = numpy.full((len(asked), longest, max(prompt.ways for _, prompt in asked)), -1)
    for row, (_, prompt) in zip(places, asked, strict=True):
        own = numpy.arange(count, count := count + len(prompt.replies)).reshape(-1, prompt.ways)
        row[: len(own), : prompt.ways] = own
    wanted = [(model.prompter.prompt(prompt.chat, question.id), prompt.replies) for question, prompt in asked]
    replies = reply_logprobs(model.decoder, {STANDARD: wanted}, checkpointing)[STANDARD]
    padded = torch.nn.functional.pad(replies, (0, 1), value=ABSENT)
    return padded[torch.from_numpy(places).to(replies.device)].logsumexp(2)


class ExactTrainer(LoopTrainer):
    """GRPO's expected gradient. With a closed set of answers one pass gives the whole policy, so nothing is sampled."""

    def _parts(self, arguments: GRPOConfig) -> dict[str, Any]:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self.loss_is_scaled_for_ga = True
        # The rows only count the steps off.
        rows = [{}] * (len(self._visits) // self._size * arguments.generation_batch_size)  # type: ignore[var-annotated]
        return {"train_dataset": rows, "data_collator": lambda _: {"rows": 1}}

    def compute_loss(self, model: Any, *_: Any, **__: Any) -> Tensor:
        parts, part = self.args.gradient_accumulation_steps, self._step % self.args.gradient_accumulation_steps
        if not part:
            self._batch = self._next_groups(self.state.global_step)[0]
        self._step += 1
        if not self._has_signal:
            return self._no_loss()
        # The last part always gets a question.
        if not (batch := [(visit, group) for visit, group in self._batch[parts - 1 - part :: parts] if group.rollouts]):
            return model(compute=lambda: _zero(model))

        score = partial(option_logprobs, self._loaded, checkpointing=self._loop.recipe.checkpointing)
        loss, *figures = model(compute=lambda: self._loop.exact_loss(batch, score, self.args.beta))
        for name, value in zip(("reward", "kl", "agreement"), torch.stack(figures).tolist(), strict=True):
            self._metrics[name].append(value)
        self._metrics["unreadable"] = [0]
        return loss * len(batch) * world().num_processes / self._size

    def log(self, logs: dict[str, float], *args: Any) -> None:
        super().log(logs | {name: fmean(values) for name, values in self._metrics.items()}, *args)
        self._metrics.clear()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        restore_adapter(self._loaded, Path(resume_from_checkpoint))


class SampledTrainer(LoopTrainer, GRPOTrainer):
    """TRL's GRPO loss, fed with our rollouts and our log-probabilities."""

    def _parts(self, arguments: GRPOConfig) -> dict[str, Any]:
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        self._rows: list[tuple[Rollout, Prompt, tuple[int, ...]]] = []
        self._reference: LRUCache[Any, Tensor] = LRUCache(1_000_000, len)
        rows = {"prompt": [visit.question.text for visit in self._visits], "visit": list(range(len(self._visits)))}
        dataset = datasets.Dataset.from_dict(rows)
        return {"reward_funcs": self.label_free, "train_dataset": dataset, "rollout_func": self._hand_over_rollouts}

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        own, everyones = self._next_groups(inputs[0]["visit"] // self._size)
        groups = [group for _, group in own]
        self._rows = [self._row(visit.question, rollout) for visit, group in own for rollout in group.trained]
        for group in groups:
            self._log_metric("agreement", group.agreement)
            self._log_metric("unreadable", fmean(rollout.answer is None for rollout in group.rollouts))
        # A step that spans several batches is never skipped.
        self._has_signal |= bool(
            self.args.steps_per_generation * self.num_iterations % self.args.gradient_accumulation_steps
        )

        # TRL takes a reply that has no end token for one that was cut off, and a lone letter has none.
        self.eos_token_ids, self.mask_truncated_completions = [ids[-1] for _, _, ids in self._rows], False
        batch = super()._generate_and_score_completions(inputs)
        if self._loop.recipe.sft:  # on its own samples, GRPO's gradient is the advantage times that of the likelihood
            targets = [target * len(group.trained) for group in groups for target in group.targets]
            batch["advantages"] = batch["advantages"].new_tensor(targets)
        cut_off = fmean(rollout.truncated for group in everyones for rollout in group.trained)
        self._metrics["train"]["completions/clipped_ratio"][-1] = cut_off
        if self.args.mask_truncated_completions:
            batch["completion_mask"][[rollout.truncated for rollout, _, _ in self._rows]] = 0
            batch["num_items_in_batch"] = self.accelerator.gather(batch["completion_mask"].sum()).sum()
        return batch

    def _row(self, question: Question, rollout: Rollout) -> tuple[Rollout, Prompt, tuple[int, ...]]:
        if not (rollout.token_ids and rollout.request):  # its picture is lost. TRL still needs a row, with no advantage
            return rollout, Prompt(tuple(self._loaded.end_ids[:1])), tuple(self._loaded.end_ids[:1])
        ids = (
            self._loop.policy.answer_ids(question, rollout)
            if self._loop.recipe.traits.answer_only
            else rollout.token_ids
        )
        return rollout, self._loaded.prompter.prompt(rollout.request.chat, question.id), ids

    def _hand_over_rollouts(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        return {
            "prompt_ids": [list(prompt.ids) for _, prompt, _ in self._rows],
            "completion_ids": [list(ids) for _, _, ids in self._rows],
            "logprobs": None,  # a layer path is not the policy, so its log-probabilities are no importance weights
        }

    def _generate(self, prompts: list[str]) -> tuple[Any, ...]:
        # TRL shuffles `images` along with the rows and hands them to the scoring call, so the prompts ride there.
        return (*super()._generate(prompts)[:-1], [prompt for _, prompt, _ in self._rows])

    def label_free(self, log_extra: Callable[[str, list[Any]], None], **_: Any) -> list[float | None]:
        for column in ("question_id", "answer", "path"):
            log_extra(column, [getattr(rollout, column) or "" for rollout, _, _ in self._rows])
        return [rollout.reward for rollout, _, _ in self._rows]

    def compute_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().compute_loss(*args, **kwargs) if self._has_signal else self._no_loss()

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *, images: Any, **_: Any
    ) -> tuple[Tensor, Tensor, None]:
        values = torch.zeros(len(input_ids), logits_to_keep, 2, device=input_ids.device)
        if self._has_signal:
            decoder, rows = self._loaded.decoder, input_ids[:, -logits_to_keep:].tolist()
            lengths = attention_mask[:, -logits_to_keep:].sum(1).tolist()
            completions = [(prompt, tuple(ids[:n])) for prompt, ids, n in zip(images, rows, lengths, strict=True)]
            layer = next(part for part in decoder.layers.modules() if hasattr(part, "disable_adapters"))
            if layer.disable_adapters or layer.active_adapters == ["ref"]:
                scores = self._reference_logprobs(completions)
            else:
                checkpointing = self._loop.recipe.checkpointing if torch.is_grad_enabled() else False
                scores = model(compute=lambda: token_logprobs(decoder, completions, self.temperature, checkpointing))
            values = torch.stack([torch.nn.functional.pad(s, (0, 0, 0, logits_to_keep - len(s))) for s in scores])
            if torch.is_grad_enabled() and not values.requires_grad:  # every completion was masked out
                values = values + _zero(model)
        return values[..., 0], values[..., 1], None

    def _reference_logprobs(self, completions: Sequence[Completion]) -> list[Tensor]:
        """Each is computed once a run."""
        known = {item: self._reference.get((item[0].key, item[1])) for item in completions}
        if missing := [item for item, values in known.items() if values is None]:
            with self._loaded.sampling_mode():
                fresh = token_logprobs(self._loaded.decoder, missing, self.temperature)
            for item, values in zip(missing, fresh, strict=True):
                known[item] = self._reference[item[0].key, item[1]] = values.to("cpu", copy=True)
        return [known[item].to(self.accelerator.device) for item in completions]  # type: ignore[union-attr]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        # Recomputing these in another tree would change their last bits, and with them the adapter.
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        torch.save(list(self._reference.items()), self._reference_file(folder))
        self.accelerator.wait_for_everyone()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._reference.update(torch.load(self._reference_file(Path(resume_from_checkpoint)), weights_only=True))

    def _reference_file(self, folder: Path) -> Path:
        return folder / f"{self.accelerator.process_index}-{_REFERENCE_CACHE}"

    def _send_telemetry(self) -> None:
        """Nothing leaves the machine unasked."""

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL writes one at every checkpoint, which takes longer than the checkpoint."""
