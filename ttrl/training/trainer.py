"""What both of our trainers change in TRL's. The optimiser, DDP, checkpoints and logging stay TRL's."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import datasets
import torch
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback
from trl import GRPOConfig, GRPOTrainer

from ttrl.lru import Lru
from ttrl.models.attention import steady_attention
from ttrl.models.load import LoadedModel
from ttrl.rollouts.types import Entry
from ttrl.seeds import derive_seed
from ttrl.training.groups import Visit

Item = TypeVar("Item")

_REFERENCE_CACHE = "reference_logprobs.pt"


class LabelFreeTrainer(GRPOTrainer):
    def __init__(
        self,
        model: LoadedModel,
        arguments: GRPOConfig,
        visits: Sequence[Visit],
        record: Callable[[Sequence[Entry]], None] = lambda _: None,
        checkpointing: bool | None = None,
    ) -> None:
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        self._loaded, self._visits, self._record, self._checkpointing = model, visits, record, checkpointing
        self._reference: Lru[Tensor] = Lru(1_000_000, len)
        self.on_visit: Callable[[int], None] = lambda epoch: None  # called on all processes, before each batch
        self.loss_is_finite = True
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

    def label_free(self, **_: Any) -> list[float | None]:
        """TRL calls this for the rewards of a trainer that samples."""
        return []

    def _hand_over_rollouts(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        """And this for its rollouts."""
        return {}

    def _send_telemetry(self) -> None:
        """Nothing leaves the machine unasked."""

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL writes one at every checkpoint, which takes longer than the checkpoint."""

    def floating_point_ops(self, inputs: Any) -> int:
        """Nothing reads it, and transformers would walk the whole model for it at every step."""
        return 0

    @property
    def uses_per_generation(self) -> int:
        return self.args.steps_per_generation * self.num_iterations

    @property
    def between_generations(self) -> bool:
        return self._step % self.uses_per_generation == 0

    def _begin_batch(self, rows: Sequence[dict[str, Any]]) -> list[int]:
        """The numbers of this process's visits."""
        numbers = [row["visit"] for row in rows[:: self.num_generations]]
        batch = self.args.generation_batch_size // self.num_generations
        self.on_visit(self._visits[numbers[0] // batch * batch].epoch)
        return numbers

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # Dropout then depends on the step alone, and a resumed run repeats it exactly.
        step = self.state.global_step, self._step % self.args.gradient_accumulation_steps
        torch.manual_seed(derive_seed(self.args.seed, step, self.accelerator.process_index))
        with steady_attention():
            loss = super().training_step(*args, **kwargs)
        self.loss_is_finite &= bool(loss.isfinite())
        return loss

    def _reference_values(
        self, items: Sequence[Item], key: Callable[[Item], Hashable], compute: Callable[[list[Item]], list[Tensor]]
    ) -> list[Tensor]:
        """The starting model's values for `items`, each computed once a run."""
        known = {item: self._reference.values.get(key(item)) for item in items}
        if missing := [item for item, values in known.items() if values is None]:
            with self._loaded.sampling_mode():
                fresh = compute(missing)
            for item, values in zip(missing, fresh, strict=True):
                known[item] = values.to("cpu", copy=True)
                self._reference.put(key(item), known[item])  # type: ignore[arg-type]
        return [known[item].to(self.accelerator.device) for item in items]  # type: ignore[union-attr]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        # Recomputing these in another pack would change their last bits, and with them the adapter.
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        torch.save(list(self._reference.values.items()), self._reference_file(folder))
        self.accelerator.wait_for_everyone()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        for key, values in torch.load(self._reference_file(Path(resume_from_checkpoint)), weights_only=True):
            self._reference.put(key, values)

    def _reference_file(self, folder: Path) -> Path:
        return folder / f"{self.accelerator.process_index}-{_REFERENCE_CACHE}"
