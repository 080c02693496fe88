"""`ttrl export`: a model with the adapter merged in, for tools that know nothing of ttrl or PEFT."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import safetensors
import torch
import transformers
from torch import Tensor

from ttrl.commands.sources import brought_by
from ttrl.data.demo import demo_rows
from ttrl.errors import UserError
from ttrl.models.adapter_folder import ASKING, chat_template_of, find_adapter
from ttrl.models.adapters import check_base, load_adapter, share_weights, short_name
from ttrl.models.load import LoadedModel, load_model, load_prompter
from ttrl.models.prompts import Chat, Prompter
from ttrl.report import card
from ttrl.report.verdict import without_file_names
from ttrl.rollouts.wording import ANSWER_CUE

_TRIALS, _LIKELIEST = 4, 20  # prompts; and the tokens that are compared after each
_MOST_ERROR = 0.05  # of the adapter's own effect
_ROUNDING = 1e-3  # of a log-probability in fp32


def export(run: str, output: Path, model_name: str | None = None, dtype: str | None = None) -> None:
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} is already used: choose another --output.")
    adapter = find_adapter(run)
    trained = brought_by(adapter)
    name = model_name or trained.get("model") or ""
    check_base(adapter, name)
    transformers.logging.disable_progress_bar()
    with _written_whole(output.resolve()) as folder:
        prompter = load_prompter(name, max_pixels=trained.get("max_pixels"), template=chat_template_of(adapter))
        is_quantized = bool(trained.get("quantize") or getattr(prompter.config, "quantization_config", None))
        stored = "bfloat16" if prompter.config.dtype == torch.bfloat16 and not is_quantized else "float32"
        model = load_model(name, prompter, torch.device("cpu"), stored, trained.get("quantize"))
        if is_quantized:  # the weights that it was measured on
            model.module.dequantize()
        _in_fp32_on_disk(model.module, folder)
        merged, figures = _merge(model, adapter, trained.get("question"))
        is_enough = figures["bfloat16_error"] <= _MOST_ERROR
        precision = dtype or ("bfloat16" if is_enough and trained.get("dtype") == "bfloat16" else "float32")
        for part in (part for part in merged.modules() if hasattr(part, "config")):
            part.config.dtype = getattr(torch, precision)  # each part is loaded as its own config says
        merged.to(getattr(torch, precision)).save_pretrained(folder, max_shard_size="2GB")
        share_weights(folder, like="config.json")
        card.save_processor(prompter, folder)
        if "usage" in trained:
            asking = trained | {
                "export": figures | {"dtype": precision, "is_faithful": is_enough or precision == "float32"}
            }
            asking["verdict"] = without_file_names(trained["verdict"])
            asking["model"] = short_name(trained["model"]) if Path(trained["model"]).is_absolute() else trained["model"]
            (folder / ASKING).write_text(json.dumps(asking, indent=1) + "\n")
            (folder / card.CARD).write_text(card.model_card(asking), encoding="utf-8")
    print(f"In bfloat16, it keeps {figures['bfloat16_keeps']:.0%} of the adapter's effect.")
    print(f"Model, in {precision}: {output}")


@contextlib.contextmanager
def _written_whole(output: Path) -> Iterator[Path]:
    """A folder that gets its name at the end. What a killed export leaves is in plain sight, and the next clears it."""
    folder = output.with_name(f"{output.name}.ttrl-partial")
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        yield folder
        folder.replace(output)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Could not write to {output} ({error}). Free some space, or choose another --output."
        ) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _in_fp32_on_disk(model: Any, folder: Path) -> None:
    """Mapped from a file, the weights need not all be in memory at once."""
    weights = list(model.parameters())
    with tempfile.TemporaryFile(dir=folder) as file:
        for weight in weights:
            file.write(weight.data.float().contiguous().numpy())
        mapped = torch.from_numpy(numpy.memmap(file, "float32", "r+"))
    for weight, values in zip(weights, mapped.split([weight.numel() for weight in weights]), strict=True):
        weight.data = torch.from_numpy(values.numpy()).view_as(
            weight
        )  # a storage of its own, or it would count as tied


@torch.no_grad()
def _merge(model: LoadedModel, adapter: Path, question: str | None) -> tuple[Any, dict[str, float]]:
    """The merged model in fp32, and what rounding it to bf16 does to the adapter's effect."""
    base, trials = model.module, _trials(model.prompter, question)

    def logprobs() -> Tensor:
        return torch.stack([base(**inputs, use_cache=False).logits[0, -1] for inputs in trials]).log_softmax(-1)

    untrained = logprobs()
    load_adapter(model, adapter)
    _untie(base)
    adapted = logprobs()
    likeliest = adapted.topk(_LIKELIEST).indices
    effect = (adapted - untrained).gather(1, likeliest).flatten()
    base = model.module.merge_and_unload()
    if (logprobs() - adapted).gather(1, likeliest).abs().max() > max(
        _ROUNDING, _MOST_ERROR * float(effect.abs().max())
    ):
        raise UserError(f"Merging {adapter} gives a model that answers otherwise. Use it as an adapter, with PEFT.")
    with _in_bfloat16(base):
        error = (logprobs() - adapted).gather(1, likeliest).flatten()
    size = max(float(effect.norm()), _ROUNDING)
    kept = min(1.0, max(0.0, 1 + float(error @ effect) / size**2))
    return base, {"bfloat16_keeps": kept, "bfloat16_error": float(error.norm()) / size}


def _trials(prompter: Prompter, question: str | None) -> list[Any]:
    """On drawn shapes: the user's photos need not be at hand."""
    rows, has_images = [row.cells for row in demo_rows(_TRIALS)], prompter.family.sees_images
    texts = [question if question and has_images else row["question"] for row in rows]
    chats = [
        Chat((text,), (row["image"],) * has_images, prefill=ANSWER_CUE) for text, row in zip(texts, rows, strict=True)
    ]
    return [prompter.stock_inputs(chat) for chat in chats]


def _untie(model: Any) -> None:
    """Merging into a tied head would change the embeddings too, and the reverse."""
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if any(type(part).__module__.startswith("peft") for part in (head, embeddings)):
        for part in (head, embeddings):
            layer = part.get_base_layer() if hasattr(part, "get_base_layer") else part
            if "weight" in layer._parameters:
                layer.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


@contextlib.contextmanager
def _in_bfloat16(model: Any) -> Iterator[None]:
    """Each module's weights are rounded only while it runs, so that no second copy of the model is held."""
    exact: dict[Any, Tensor] = {}

    def round_off(part: Any, _: Any) -> None:
        for weight in part.parameters(recurse=False):
            exact[weight], weight.data = weight.data, weight.data.bfloat16().float()

    def restore(part: Any, *_: Any) -> None:
        for weight in part.parameters(recurse=False):
            weight.data = exact.pop(weight)

    with contextlib.ExitStack() as hooks:
        for part in model.modules():
            hooks.enter_context(part.register_forward_pre_hook(round_off))
            hooks.enter_context(part.register_forward_hook(restore))
        yield
