"""Checkpoints, from the Hub or a folder."""

import contextlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ttrl.errors import UserError
from ttrl.models.decoder import Decoder
from ttrl.models.encoder import ImageEncoder
from ttrl.models.families import family_of
from ttrl.models.prompts import Prompter


@dataclass
class LoadedModel:
    module: Any  # the transformers model, or its PEFT wrapper once it has an adapter
    prompter: Prompter
    decoder: Decoder
    end_ids: list[int]

    @contextlib.contextmanager
    def sampling_mode(self) -> Iterator[None]:
        """No dropout and no gradients, also when called from inside a training step."""
        was_training = self.module.training
        if was_training:
            self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            if was_training:
                self.module.train()


def load_prompter(name: str, **settings: Any) -> Prompter:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loader = transformers.AutoProcessor if family_of(config).sees_images else transformers.AutoTokenizer
        processor = loader.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"The model {name} cannot be loaded: {str(error).strip().splitlines()[0]}") from error
    return Prompter(config, processor, **settings)


def resolve_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def load_model(
    name: str, prompter: Prompter, device: torch.device, dtype: str = "auto", quantize: str | None = None
) -> LoadedModel:
    precision = getattr(torch, resolve_dtype(dtype, device))
    options: dict[str, Any] = {"dtype": precision, "device_map": {"": device}}
    if getattr(prompter.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    if quantize:
        options["quantization_config"] = _four_bit(precision)
    sees_images = prompter.family.sees_images
    loader = transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM
    try:
        module = loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"The model {name} cannot be loaded: {str(error).strip().splitlines()[0]}") from error
    return wrap_model(module, prompter)


def wrap_model(module: Any, prompter: Prompter) -> LoadedModel:
    module.eval().requires_grad_(False)
    for part in module.modules():
        if hasattr(part, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack 4-bit weights at their first eval-mode call, into a form with no backward.
            part.support_avx512bf16_for_cpu = False
    decoder = Decoder(module, prompter.family, ImageEncoder(module, prompter))
    decoder.check_against_stock()
    ends = module.generation_config.eos_token_id
    end_ids = {*(ends if isinstance(ends, list) else [ends]), prompter.tokenizer.eos_token_id} - {None}
    return LoadedModel(module, prompter, decoder, sorted(end_ids))


def _four_bit(precision: torch.dtype) -> Any:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError("--quantize 4bit needs bitsandbytes: install ttrl with its `qlora` extra.")
    vision = ["model.visual", "model.vision_model", "model.vision_tower", "model.connector"]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=precision,
        llm_int8_skip_modules=[*vision, "model.multi_modal_projector", "lm_head"],
    )
