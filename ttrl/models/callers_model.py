"""A model that the caller has loaded. It is used in place, and handed back as it was or with the new adapter."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch

from ttrl.errors import UserError
from ttrl.models import digests
from ttrl.models.adapters import weights_of
from ttrl.models.encoder import DiskCache
from ttrl.models.families import family_of
from ttrl.models.load import LoadedModel, base_of, load_prompter, wrap_model
from ttrl.models.prompts import Prompter
from ttrl.processes import world

# For each model that `train` has adapted: the weights that its own adapter had, or None if it had no adapter.
_ADAPTED: "weakref.WeakKeyDictionary[Any, dict[str, torch.Tensor] | None]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class CallersModel:
    module: Any
    processor: Any = None

    def __post_init__(self) -> None:
        if not hasattr(base_of(self.module), "get_output_embeddings"):
            raise UserError(f"model must be a name or a transformers model, not a {type(self.module).__name__}.")
        if len({weight.device for weight in self.module.parameters()}) > 1:
            raise UserError("The model lies on several devices. Load it on one, in 4 bits if need be.")

    @property
    def name(self) -> str:
        return base_of(self.module).name_or_path

    @property
    def has_adapter(self) -> bool:
        return bool(getattr(self.module, "peft_config", None))

    @property
    def digest(self) -> str:
        return digests.of_tensors(self.module.parameters())

    def prompter(self, **settings: Any) -> Prompter:
        config = base_of(self.module).config
        if self.processor is None and not self.name:
            raise UserError("A model that was not loaded by name needs its processor too.")
        processor = self.processor or load_prompter(self.name).processor
        if family_of(config).sees_images and not hasattr(processor, "image_processor"):
            raise UserError("This model reads images, so it needs its processor, not a tokenizer alone.")
        return Prompter(config, copy.deepcopy(processor), **settings)  # the trainer sets fields of the tokenizer

    @contextlib.contextmanager
    def borrowed(self, prompter: Prompter, store: DiskCache | None) -> Iterator[LoadedModel]:
        with self.restored():
            for part in self.module.modules():
                for flag in ("gradient_checkpointing", "activation_checkpointing"):
                    if vars(part).get(flag) is True:  # a layer that checkpoints itself drops its memory
                        setattr(part, flag, False)
            yield wrap_model(self.module, prompter, store)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Undoes all that happens inside: modes, hooks, settings, added layers and changes to its adapter."""
        base, parts = base_of(self.module), list(self.module.modules())
        configs = [part.config for part in parts if hasattr(part, "config")]
        configs += [base.generation_config] if base.can_generate() else []
        saved = [
            (part, {name: copy.copy(value) if type(value) is dict else value for name, value in vars(part).items()})
            for part in (*parts, *configs)
        ]
        gradients = [(weight, weight.requires_grad, weight.grad) for weight in self.module.parameters()]
        hooks = [(part._forward_hooks, dict(part._forward_hooks)) for part in parts]
        adapter = [(weight, weight.data.clone()) for name, weight in base.named_parameters() if "lora_" in name]
        try:
            yield
        finally:
            for part, fields in saved:
                vars(part).clear()
                vars(part).update(fields)
            for weight, requires_grad, gradient in gradients:
                weight.requires_grad_(requires_grad).grad = gradient
            for live, before in hooks:
                live.clear()
                live.update(before)
            for weight, data in adapter:
                weight.data = data

    def _rewind(self) -> None:
        """Take back what an earlier `train` left, so that a cell that is run twice gives one result."""
        if self.module not in _ADAPTED:
            return
        if (weights := _ADAPTED[self.module]) is not None:
            peft.set_peft_model_state_dict(self.module, weights)
            return
        for name, part in list(self.module.named_modules()):
            if hasattr(part, "get_base_layer"):
                self.module.set_submodule(name, part.get_base_layer())
        vars(self.module).pop("peft_config", None)
        self.module._hf_peft_config_loaded = False

    @contextlib.contextmanager
    def for_training(self) -> Iterator[None]:
        with self.restored():
            self._rewind()
            self._check_trainable(world().device)
            yield

    def _check_trainable(self, device: torch.device) -> None:
        if ((own := self.module.device).type, own.index or 0) != (device.type, device.index or 0):
            raise UserError(
                f"Training runs on {device}, and the model is on {own}. Move it, or set CUDA_VISIBLE_DEVICES."
            )
        is_plain_peft = isinstance(self.module, peft.PeftModel) and list(self.module.peft_config) == ["default"]
        if self.has_adapter and not is_plain_peft:
            raise UserError("To go on from an adapter, give a PeftModel with that one alone, or the base and adapter=.")

    def adopt(self, adapter: Path) -> None:
        self._rewind()
        if self.has_adapter:
            _ADAPTED[self.module] = {name: weight.clone() for name, weight in weights_of(self.module).items()}
            peft.set_peft_model_state_dict(self.module, peft.load_peft_weights(str(adapter), device="cpu"))
            return
        _ADAPTED[self.module] = None
        gradients = [(weight, weight.requires_grad) for weight in self.module.parameters()]
        modes = [(part, part.training) for part in self.module.modules()]
        peft.PeftModel.from_pretrained(self.module, adapter)  # puts the layers into the model itself, in fp32
        for part, training in modes:
            part.training = training
        self.module._hf_peft_config_loaded = True  # so that its own save_pretrained and disable_adapters know
        for weight, requires_grad in gradients:
            weight.requires_grad_(requires_grad)
