"""Checkpoints, from the Hub or a folder."""

import contextlib
import importlib.util
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ttrl.errors import NotFinite, UserError
from ttrl.models.decode import DecodeBatch
from ttrl.models.decoder import Decoder, Unfit
from ttrl.models.encoder import DiskCache, ImageEncoder
from ttrl.models.families import family_of
from ttrl.models.kernels import CPU_HAS_BF16, attention_for, packed_for_inference, steady_attention
from ttrl.models.kv_cache import KVCache
from ttrl.models.own_forward import OwnForward
from ttrl.models.paths import STANDARD
from ttrl.models.prefill import Prefill
from ttrl.models.prompts import Chat, Prompter, plain_picture

_NEXT_TOKEN = 70
_LEAST_TOLERANCE = 0.02
logger = logging.getLogger(__name__)


@dataclass
class LoadedModel:
    module: Any  # the transformers model, or its PEFT wrapper once it has an adapter
    prompter: Prompter
    decoder: Decoder | OwnForward
    end_ids: list[int]

    @contextlib.contextmanager
    def sampling_mode(self) -> Iterator[None]:
        """No dropout and no gradients, also when called from inside a training step."""
        # Not `eval()` and `train()`, which take 40 ms for a model with an adapter.
        training = [vars(part) for part in self.module.modules() if part.training] if self.module.training else []
        for part in training:
            part["training"] = False
        try:
            with torch.no_grad(), steady_attention():
                yield
        finally:
            for part in training:
                part["training"] = True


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
        # Not frozen: torch would then copy a weight of SigLIP's head for each token.
        for part, forward in packed_for_inference(list(module.modules())).items():
            part.forward = forward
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
    if quantize and not getattr(prompter.config, "quantization_config", None):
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
    if base._supports_sdpa:
        base.set_attn_implementation(attention_for(base.config, base.device, base.dtype))
    with torch.no_grad(), steady_attention():
        decoder = _fastest_decoder(base, prompter, ImageEncoder(base, prompter, store))
    ends = base.generation_config.eos_token_id
    end_ids = {*(ends if isinstance(ends, list) else [ends]), prompter.tokenizer.eos_token_id} - {None}
    return LoadedModel(module, prompter, decoder, sorted(end_ids))


def _fastest_decoder(model: Any, prompter: Prompter, encoder: ImageEncoder) -> Decoder | OwnForward:
    """The fast engine's, if it gives the model's own logits on a prompt with an image and on a decode step."""
    plain, side = OwnForward(model, prompter, encoder), min(112, math.isqrt(prompter.max_pixels))
    # Two, if the data has such prompts: LLaVA-OneVision, for one, tiles a picture only when it stands alone.
    count = min(2, prompter.most_images) * prompter.family.sees_images
    chat = Chat(("What is this?",), (plain_picture("olive", side, side // 2 + 1),) * count)
    expected = model(**plain.inputs(chat, _NEXT_TOKEN), use_cache=False).logits[0, -2:].float()
    if not expected.isfinite().all():
        raise NotFinite("The model gives logits that are not finite. Its weights may be damaged; or try --dtype.")
    was_known, prompter.expands = prompter.expands or not chat.images, True
    try:
        decoder, prompts = Decoder(model, prompter.family, encoder), [prompter.prompt(chat)]
        if prompts[0].ids != tuple(plain.inputs(chat)["input_ids"][0].tolist()):
            raise Unfit("a picture's tokens depend on the rest of the prompt")
        state = Prefill(decoder, use_cache=True).run({STANDARD: prompts})[STANDARD]
        if any(isinstance(cache, KVCache) and not cache.length for _, cache in state.caches):
            raise Unfit("a layer keeps no keys of its own")
        first = (batch := DecodeBatch(decoder, [(state, prompts)], STANDARD, 1)).logits
        batch.feed(torch.tensor([_NEXT_TOKEN], device=decoder.device))
        # A masked and an unmasked call may take different kernels, whose rounding adds up over the layers.
        rounding = max(_LEAST_TOLERANCE, 3 * torch.finfo(decoder.dtype).eps * math.sqrt(len(decoder.layers)))
        if not ((torch.cat([first, batch.logits]) - expected).norm(dim=1) / expected.norm(dim=1)).max() < rounding:
            raise Unfit("calling its layers in order does not give its logits")
    except (Unfit, AttributeError, TypeError, LookupError, ValueError, RuntimeError) as reason:
        if isinstance(reason, torch.OutOfMemoryError):
            raise
        logger.warning("The model runs through its own forward, which is slower: %s.", str(reason)[:200].rstrip("."))
        prompter.expands = False
        prompter.prompts.clear()
        return plain
    decoder.fused.forget()
    if not was_known:
        logger.info("ttrl does not know %s, but its fast engine gives the model's own logits.", prompter.family.name)
    return decoder


def _four_bit(precision: torch.dtype) -> Any:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError("--quantize 4bit needs bitsandbytes: install ttrl with its `qlora` extra.")
    vision = [
        "model.embed_vision",
        "model.audio_tower",
        "model.visual",
        "model.vision_model",
        "model.vision_tower",
        "model.connector",
    ]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=precision,
        llm_int8_skip_modules=[*vision, "model.multi_modal_projector", "lm_head"],
    )
