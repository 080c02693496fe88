"""LoRA adapters, in plain PEFT's format."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import peft
import torch

from ttrl.errors import UserError
from ttrl.models.load import LoadedModel
from ttrl.models.lora import use_lean_lora


def lora_config(model: LoadedModel, rank: int, alpha: int, dropout: float) -> peft.LoraConfig:
    """For every projection inside the decoder layers."""
    projections = {name for layer in model.decoder.layers for name, part in layer.named_modules() if _is_linear(part)}
    # Anchored at the decoder: the vision tower has projections of the same names.
    pattern = rf"{re.escape(model.prompter.family.decoder)}\.layers\.\d+\.({'|'.join(sorted(projections))})"
    return peft.LoraConfig(
        r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=pattern, task_type="CAUSAL_LM"
    )


def add_adapter(model: LoadedModel, rank: int, alpha: int, dropout: float, seed: int) -> None:
    """PEFT keeps a new adapter's weights in fp32."""
    config = lora_config(model, rank, alpha, dropout)
    torch.manual_seed(seed)
    model.module = peft.get_peft_model(model.module, config).eval()
    use_lean_lora(model.module)


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear)


def find_adapter(name: str) -> Path:
    """The folder of an adapter that is given as a folder, a run folder or a Hub id."""
    folder = Path(name).expanduser()
    if not folder.exists():
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=["adapter_*"]))
        except (OSError, ValueError) as error:
            raise UserError(f"The adapter {name} is neither a folder nor a reachable Hub id.") from error
    for candidate in (folder, folder / "adapter"):
        if (candidate / "adapter_config.json").is_file():
            return candidate.resolve()
    raise UserError(f"{name} holds no adapter: adapter_config.json is missing.")


def _settings(adapter: Path) -> dict[str, Any]:
    return json.loads((adapter / "adapter_config.json").read_bytes())


def rank_of(adapter: Path) -> int:
    return _settings(adapter)["r"]


def check_base(adapter: Path, model_name: str) -> None:
    """Refuse an adapter that was trained on another model. Equal shapes would let it load, and mislead."""
    base = _settings(adapter).get("base_model_name_or_path")
    if base and not _same_checkpoint(base, model_name):
        raise UserError(
            f"The adapter {adapter} was trained on {base}, not on {model_name}. Pass --model {base}; or, if these are "
            "the same weights, correct base_model_name_or_path in its adapter_config.json."
        )


def _same_checkpoint(first: str, second: str) -> bool:
    if Path(first).is_dir() and Path(second).is_dir():
        return Path(first).samefile(second)
    if Path(first).is_absolute() or Path(second).is_absolute():  # a download, or a folder that has moved
        return _short_name(first) == _short_name(second)
    return first.casefold() == second.casefold()


def _short_name(name: str) -> str:
    cached = re.search(r"models--[^/]+--([^/]+)/snapshots/", name)
    return (cached[1] if cached else Path(name).name).casefold()


def load_adapter(model: LoadedModel, adapter: Path, trainable: bool = False) -> None:
    try:
        model.module = peft.PeftModel.from_pretrained(model.module, adapter, is_trainable=trainable).eval()
    except (RuntimeError, ValueError) as error:
        raise UserError(f"The adapter {adapter} does not fit this model: {str(error)[:300]}") from error
    use_lean_lora(model.module)


def save_adapter(model: LoadedModel, folder: Path) -> None:
    model.module.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)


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
    current = {name: weight.clone() for name, weight in _weights(model).items()}
    restore_adapter(model, start)
    try:
        yield
    finally:
        peft.set_peft_model_state_dict(model.module, current)


def _weights(model: LoadedModel) -> dict[str, torch.Tensor]:
    return peft.get_peft_model_state_dict(model.module, save_embedding_layers=False)
