"""Finds an adapter, and reads what it says of itself. No model library is needed for that."""

import json
from pathlib import Path
from typing import Any

from ttrl.errors import UserError

ASKING = "ttrl.json"  # beside the weights: how the model was asked when it was trained


def find_adapter(name: str) -> Path:
    """The folder of an adapter that is given as a folder, a run folder or a Hub id."""
    folder = Path(name).expanduser()
    if not folder.exists():
        import huggingface_hub

        try:
            folder = Path(
                huggingface_hub.snapshot_download(
                    name, allow_patterns=["adapter_*", "chat_template.*", "tokenizer_config.json", ASKING]
                )
            )
        except (OSError, ValueError) as error:
            raise UserError(f"The adapter {name} is neither a folder nor a reachable Hub id.") from error
    for candidate in (folder, folder / "adapter"):
        if (candidate / "adapter_config.json").is_file():
            read_adapter_config(candidate)
            return candidate.resolve()
    raise UserError(f"{name} holds no adapter: adapter_config.json is missing.")


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is damaged: it holds no JSON object.")
    return content


def read_adapter_config(adapter: Path) -> dict[str, Any]:
    config = read_object(adapter / "adapter_config.json")
    # PEFT imports the module that `megatron_core` names, if `megatron_config` is set.
    if config.get("peft_type") != "LORA" or config.get("megatron_config"):
        raise UserError(f"{adapter} is not a plain LoRA adapter.")
    if not any(adapter.glob("adapter_model.*")):  # PEFT would look for it on the Hub
        raise UserError(f"{adapter} holds no weights: adapter_model.safetensors is missing.")
    return config


def chat_template_of(adapter: Path) -> str | None:
    """The one that was saved with it, in any of the places where transformers has kept it."""
    if (adapter / "chat_template.jinja").is_file():
        return (adapter / "chat_template.jinja").read_text(encoding="utf-8")
    files = [adapter / name for name in ("chat_template.json", "tokenizer_config.json")]
    templates = (read_object(file).get("chat_template") for file in files if file.is_file())
    return next((template for template in templates if isinstance(template, str)), None)
