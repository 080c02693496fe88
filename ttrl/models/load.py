"""Checkpoints, from the Hub or a folder."""

import contextlib
import importlib.util
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ttrl.errors import NotFinite, UserError
from ttrl.models.decode import DecodeBatch
from ttrl.models.decoder import Decoder
from ttrl.models.encoder import DiskCache, ImageEncoder
from ttrl.models.families import family_of, unknown_layout
from ttrl.models.kernels import CPU_HAS_BF16, attention_for, pack_for_inference, steady_attention
from ttrl.models.kv_cache import KVCache
from ttrl.models.paths import STANDARD
from ttrl.models.prefill import Prefill
from ttrl.models.prompts import Chat, Prompter, plain_picture

_NEXT_TOKEN = 70
_LEAST_TOLERANCE = 0.02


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
        reason = " ".join(str(error).strip().splitlines()[: 2 if "gated" in str(error) else 1])  # with its address
        if "contains custom code" in reason:
            reason = f"it needs code of its own, which ttrl does not run. Look for its twin, such as {name}-hf."
        raise UserError(f"The model {name} cannot be loaded: {reason}") from error


def load_config(name: str) -> Any:
    with loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_contrastive(name: str, device: torch.device, dtype: str) -> tuple[Any, Any]:
    """The model and its processor."""
    options = {"dtype": getattr(torch, resolve_dtype(dtype, device)), "device_map": {"": device}}
    with loading(name):
        module = transformers.AutoModel.from_pretrained(name, trust_remote_code=False, **options)
        pack_for_inference(module)  # not frozen: torch would then copy a weight of SigLIP's head for each token
        return module, transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)


def load_prompter(name: str, processor: Any = None, **settings: Any) -> Prompter:
    config = load_config(name)
    with loading(name):
        loader = transformers.AutoProcessor if family_of(config).sees_images else transformers.AutoTokenizer
        processor = processor or loader.from_pretrained(name, trust_remote_code=False)
    return Prompter(config, processor, **settings)


def resolve_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if CPU_HAS_BF16 else "float32"


def auto_class(prompter: Prompter) -> Any:
    return (
        transformers.AutoModelForImageTextToText if prompter.family.sees_images else transformers.AutoModelForCausalLM
    )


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
    store: DiskCache | None = None,
) -> LoadedModel:
    precision = getattr(torch, resolve_dtype(dtype, device))
    options: dict[str, Any] = {"dtype": precision, "device_map": {"": device}}
    if quantize:
        options["quantization_config"] = _four_bit(precision)
    with loading(name):
        module = auto_class(prompter).from_pretrained(name, trust_remote_code=False, **options)
    return wrap_model(module, prompter, store)


def base_of(module: Any) -> Any:
    """The transformers model, also from inside a PEFT wrapper."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def wrap_model(module: Any, prompter: Prompter, store: DiskCache | None = None) -> LoadedModel:
    module.eval().requires_grad_(False)
    for part in module.modules():
        if hasattr(part, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack 4-bit weights at their first eval-mode call, into a form with no backward.
            part.support_avx512bf16_for_cpu = False
    base = base_of(module)
    base.set_attn_implementation(attention_for(base.config, base.device, base.dtype))
    decoder = Decoder(base, prompter.family, ImageEncoder(base, prompter, store))
    with torch.no_grad(), steady_attention():
        _check_against_stock(decoder, prompter)
    ends = base.generation_config.eos_token_id
    end_ids = {*(ends if isinstance(ends, list) else [ends]), prompter.tokenizer.eos_token_id} - {None}
    return LoadedModel(module, prompter, decoder, sorted(end_ids))


def _check_against_stock(decoder: Decoder, prompter: Prompter) -> None:
    """Refuses a model whose own forward differs from the engine's, on a prompt with an image and a decode step."""
    model, side = decoder.model, min(112, math.isqrt(prompter.max_pixels))
    chat = Chat(("What is this?",), (plain_picture("olive", side, side // 2 + 1),) * prompter.family.sees_images)
    inputs = prompter.stock_inputs(chat, _NEXT_TOKEN).to(decoder.device, dtype=decoder.dtype)
    expected = model(**inputs, use_cache=False).logits[0, -2:].float()
    if not expected.isfinite().all():
        raise NotFinite("The model gives logits that are not finite. Its weights may be damaged; or try --dtype.")
    try:
        prompts = [prompter.prompt(chat)]
        state = Prefill(decoder, use_cache=True).run({STANDARD: prompts})[STANDARD]
        if any(isinstance(cache, KVCache) and not cache.length for _, cache in state.caches):
            raise AttributeError("a layer keeps no keys of its own")
        first = (batch := DecodeBatch(decoder, [(state, prompts)], STANDARD, 1)).logits
        batch.feed(torch.tensor([_NEXT_TOKEN], device=decoder.device))
    except (AttributeError, TypeError, IndexError) as failure:
        raise unknown_layout(model.config, str(failure)) from failure
    # A masked and an unmasked call may take different kernels, whose rounding adds up over the layers.
    rounding = max(_LEAST_TOLERANCE, 3 * torch.finfo(decoder.dtype).eps * math.sqrt(len(decoder.layers)))
    if not ((torch.cat([first, batch.logits]) - expected).norm(dim=1) / expected.norm(dim=1)).max() < rounding:
        raise unknown_layout(model.config, "calling its layers in order does not give its logits")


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
