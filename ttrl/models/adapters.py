"""LoRA adapters, in plain PEFT's format."""

import contextlib
import hashlib
import logging
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import safetensors
import torch
from transformers.pytorch_utils import Conv1D

from ttrl.errors import CannotWork, UserError
from ttrl.models.adapter_folder import read_adapter_config
from ttrl.models.kernels import use_fast_lora
from ttrl.models.load import LoadedModel

logger = logging.getLogger(__name__)


def lora_config(model: LoadedModel, rank: int, alpha: int, dropout: float) -> peft.LoraConfig:
    """For every projection inside the decoder layers."""
    projections = {
        name
        for layer in model.decoder.layers
        for name, part in layer.named_modules()
        if isinstance(part, torch.nn.Linear | Conv1D)
    }
    # Anchored at the decoder: the vision tower has projections of the same names.
    layers = next(name for name, part in model.decoder.model.named_modules() if part is model.decoder.layers)
    pattern = rf"{re.escape(layers)}\.\d+\.({'|'.join(sorted(projections))})"
    return peft.LoraConfig(
        r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=pattern, task_type="CAUSAL_LM"
    )


def add_adapter(model: LoadedModel, rank: int, alpha: int, dropout: float, seed: int) -> None:
    """PEFT keeps a new adapter's weights in fp32."""
    config = lora_config(model, rank, alpha, dropout)
    torch.manual_seed(seed)
    model.module = peft.get_peft_model(model.module, config).eval()
    use_fast_lora(model.module)


def rank_of(adapter: Path) -> int:
    return read_adapter_config(adapter)["r"]


def check_base(adapter: Path, model_name: str) -> None:
    """Refuse an adapter that was trained on another model. Equal shapes would let it load, and mislead."""
    base = read_adapter_config(adapter).get("base_model_name_or_path")
    if base and not _same_checkpoint(base, model_name):
        raise UserError(
            f"The adapter {adapter} was trained on {base}, not on {model_name}. Pass --model {base}; or, if these are "
            "the same weights, correct base_model_name_or_path in its adapter_config.json."
        )


def _same_checkpoint(first: str, second: str) -> bool:
    if Path(first).is_dir() and Path(second).is_dir():
        return Path(first).samefile(second)
    if Path(first).is_absolute() or Path(second).is_absolute():  # a download, or a folder that has moved
        return short_name(first).casefold() == short_name(second).casefold()
    return first.casefold() == second.casefold()


def short_name(name: str) -> str:
    cached = re.search(r"models--[^/]+--([^/]+)/snapshots/", name)
    return cached[1] if cached else Path(name).name


def load_adapter(model: LoadedModel, adapter: Path, trainable: bool = False) -> None:
    """Whole or not at all. PEFT only warns of the weights that it finds no place for, or lacks."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = peft.PeftModel.from_pretrained(model.module, adapter, is_trainable=trainable).eval()
        stored = peft.load_peft_weights(str(adapter), device="cpu")
    except (OSError, RuntimeError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"The adapter {adapter} does not fit this model: {str(error)[:300]}") from error
    wanted = weights_of(module)
    missing, stray = wanted.keys() - stored.keys(), {name for name in stored if "lora_" in name} - wanted.keys()
    if missing or stray:
        raise UserError(
            f"The adapter {adapter} does not fit this model: it lacks {len(missing)} of {len(wanted)} weights, and "
            f"{len(stray)} of its own have no place (such as {min(stray or missing)})."
        )
    if not all(weight.isfinite().all() for weight in stored.values()):
        raise UserError(f"The adapter {adapter} has weights that are not finite.")
    model.module = module
    ready_adapter(model, trainable)


def ready_adapter(model: LoadedModel, trainable: bool) -> None:
    use_fast_lora(model.module)
    decoder = model.decoder.model.get_decoder()
    head = model.decoder.model.get_output_embeddings()
    if trainable and hasattr(head, "lora_A"):
        raise CannotWork("This adapter covers lm_head, which TRL cannot train. Export it, and train on that model.")
    reached = {id(weight) for part in (decoder, head) for weight in part.parameters()}
    weights = [weight for name, weight in model.module.named_parameters() if "default" in name.split(".")]
    for weight in weights:
        weight.requires_grad_(trainable and id(weight) in reached)
    if outside := sum(id(weight) not in reached for weight in weights):
        model.decoder.encoder.forget()
        if trainable:
            logger.warning("%d of the adapter's weights lie in the vision tower. They apply, and stay frozen.", outside)


def save_adapter(model: LoadedModel, folder: Path) -> None:
    model.module.create_or_update_model_card = lambda _: None  # PEFT's is a blank form
    model.module.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
    share_weights(folder, like="adapter_config.json")


def share_weights(folder: Path, like: str) -> None:
    """safetensors ignores the umask, and writes for its owner alone."""
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / like, file)


def digest_of(adapter: Path) -> str:
    weights = (file.read_bytes() for file in sorted(adapter.glob("adapter_model.*")))
    return hashlib.sha256(b"".join(weights)).hexdigest()


def restore_adapter(model: LoadedModel, folder: Path) -> None:
    peft.set_peft_model_state_dict(model.module, peft.load_peft_weights(str(folder), device="cpu"))


@contextlib.contextmanager
def use_initial_adapter(model: LoadedModel, start: Path | None) -> Iterator[None]:
    """The model as training found it: with no adapter, or with the one in `start`."""
    if not start:
        with model.module.disable_adapter():
            yield
        return
    current = {name: weight.clone() for name, weight in weights_of(model.module).items()}
    restore_adapter(model, start)
    try:
        yield
    finally:
        peft.set_peft_model_state_dict(model.module, current)


def weights_of(module: Any) -> dict[str, torch.Tensor]:
    return peft.get_peft_model_state_dict(module, save_embedding_layers=False)
