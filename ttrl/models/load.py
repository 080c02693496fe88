"""Checkpoints, from the Hub or a folder."""

import contextlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ttrl.errors import UserError
from ttrl.models.attention import steady_attention
from ttrl.models.check import check_against_stock
from ttrl.models.decoder import Decoder
from ttrl.models.encoder import ImageEncoder
from ttrl.models.families import family_of
from ttrl.models.prompts import Prompter
from ttrl.models.store import Store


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
            with torch.no_grad(), steady_attention():
                yield
        finally:
            if was_training:
                self.module.train()


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"The model {name} cannot be loaded: {str(error).strip().splitlines()[0]}") from error


def load_prompter(name: str, processor: Any = None, **settings: Any) -> Prompter:
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loader = transformers.AutoProcessor if family_of(config).sees_images else transformers.AutoTokenizer
        processor = processor or loader.from_pretrained(name, trust_remote_code=False)
    return Prompter(config, processor, **settings)


def resolve_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def auto_class(prompter: Prompter) -> Any:
    return (
        transformers.AutoModelForImageTextToText if prompter.family.sees_images else transformers.AutoModelForCausalLM
    )


def attention_for(config: Any) -> str:
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else "sdpa"


def weight_bytes(prompter: Prompter, dtype: str) -> int:
    with torch.device("meta"):
        count = auto_class(prompter).from_config(prompter.config).num_parameters()
    return count * (4 if dtype == "float32" else 2)


def load_model(
    name: str,
    prompter: Prompter,
    device: torch.device,
    dtype: str = "auto",
    quantize: str | None = None,
    store: Store | None = None,
) -> LoadedModel:
    precision = getattr(torch, resolve_dtype(dtype, device))
    options: dict[str, Any] = {"dtype": precision, "device_map": {"": device}}
    if attention_for(prompter.config) == "eager":
        options["attn_implementation"] = "eager"
    if quantize:
        options["quantization_config"] = _four_bit(precision)
    with loading(name):
        module = auto_class(prompter).from_pretrained(name, trust_remote_code=False, **options)
    return wrap_model(module, prompter, store)


def base_of(module: Any) -> Any:
    """The transformers model, also from inside a PEFT wrapper."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def wrap_model(module: Any, prompter: Prompter, store: Store | None = None) -> LoadedModel:
    module.eval().requires_grad_(False)
    for part in module.modules():
        if hasattr(part, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack 4-bit weights at their first eval-mode call, into a form with no backward.
            part.support_avx512bf16_for_cpu = False
    base = base_of(module)
    decoder = Decoder(base, prompter.family, ImageEncoder(base, prompter, store))
    with steady_attention():
        check_against_stock(decoder, prompter)
    ends = base.generation_config.eos_token_id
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
