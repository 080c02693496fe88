"""`ttrl export`: a model with the adapter merged in, for tools that know nothing of ttrl or PEFT."""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers

from ttrl.commands.sources import brought_by
from ttrl.errors import UserError
from ttrl.models.adapter_folder import ASKING, find_adapter
from ttrl.models.adapters import check_base, load_adapter
from ttrl.models.load import load_model, load_prompter
from ttrl.report import card


def export(run: str, output: Path, model_name: str | None = None, dtype: str | None = None) -> None:
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} is already used: choose another --output.")
    adapter = find_adapter(run)
    trained = brought_by(adapter)
    name = model_name or trained.get("model") or ""
    check_base(adapter, name)
    transformers.logging.disable_progress_bar()
    prompter = load_prompter(name, max_pixels=trained.get("max_pixels"))
    model = load_model(name, prompter, torch.device("cpu"), "float32")  # so that the sum is rounded only once
    load_adapter(model, adapter)
    precision = dtype or ("bfloat16" if trained.get("dtype") == "bfloat16" else "float32")
    merged = model.module.merge_and_unload().to(getattr(torch, precision))
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}-") as scratch:
        folder = Path(scratch, "model")  # so that a folder under the final name is always whole
        merged.save_pretrained(folder)
        card.save_processor(prompter, folder)
        if (adapter / ASKING).exists():
            shutil.copy(adapter / ASKING, folder)
            (folder / card.CARD).write_text(card.model_card(trained, merged=True), encoding="utf-8")
        folder.replace(output)
    print(f"Model: {output}")
