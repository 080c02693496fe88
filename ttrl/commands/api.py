"""The commands as Python calls. They import torch only when called."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any, cast

from ttrl.config import EvalConfig, TrainConfig
from ttrl.data.settings import IN_MEMORY
from ttrl.errors import UserError, terminal_handler
from ttrl.predictions import Prediction
from ttrl.rollouts.paths import Reuse, Tokens, parse_paths

if TYPE_CHECKING:
    from ttrl.commands.parsing import Given
    from ttrl.commands.session import InMemory


def train(config: TrainConfig | str | os.PathLike[str] | None = None, **settings: Any) -> dict[str, Any]:
    """`ttrl train`. Returns summary.json, with the run folder under "output".

    Keyword arguments override `config`, which may be a YAML file. `data` may also be a Dataset or a list of dicts,
    paths or PIL images, and `model` a loaded model, with its `processor`. That model has the adapter afterwards.
    """
    with _as_a_guest():
        from ttrl.commands.train import run_training

        return run_training(*_split(TrainConfig, config, settings))


def evaluate(config: EvalConfig | str | os.PathLike[str] | None = None, **settings: Any) -> dict[str, Any]:
    """`ttrl eval`. It takes what `train` takes, leaves a loaded model as it was, and returns summary.json."""
    with _as_a_guest():
        from ttrl.commands.evaluate import run_evaluation

        given, held = _split(EvalConfig, config, settings)
        return run_evaluation(given, "eval", held)[1]


def predict(config: EvalConfig | str | os.PathLike[str] | None = None, **settings: Any) -> list[Prediction]:
    """`ttrl predict`. It takes what `evaluate` takes, and makes a run folder only if given `output`."""
    with _as_a_guest():
        from ttrl.commands.evaluate import run_evaluation

        given, held = _split(EvalConfig, config, settings)
        return run_evaluation(given, "predict", held, needs_folder=bool(given.values.get("output")))[0]


def reuse(
    model: Any, path: str, reuse: Reuse = "prompt", tokens: Tokens = "all"
) -> contextlib.AbstractContextManager[None]:
    """Inside the `with`, the model's own `forward` and `generate` take the layer path, such as "6:8x2"."""
    from ttrl.rollouts.reuse import reusing

    paths = parse_paths(path, reuse, tokens)
    if len(paths) > 2 or reuse not in cast(Any, Reuse).__args__ or tokens not in cast(Any, Tokens).__args__:
        raise UserError("reuse takes one path, such as 6:8x2; and reuse= and tokens= take what their flags take.")
    return reusing(model, paths[-1])


@contextlib.contextmanager
def _as_a_guest() -> Iterator[None]:
    """Says what the command would say, and leaves the process's random states, threads and logging as they were."""
    import random

    import huggingface_hub.utils as hub
    import numpy
    import torch
    from transformers import logging as library

    logger = logging.getLogger("ttrl")
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(hub.disable_progress_bars if hub.are_progress_bars_disabled() else hub.enable_progress_bars)
        undo.callback(library.enable_progress_bar if library.is_progress_bar_enabled() else lambda: None)
        undo.callback(library.set_verbosity, library.get_verbosity())
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logger.level or (logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR))
        if not logger.hasHandlers():
            logger.addHandler(handler := terminal_handler())
            undo.callback(logger.removeHandler, handler)
        yield


def _split(kind: type, config: Any, settings: dict[str, Any]) -> "tuple[Given[Any], InMemory]":
    """Settings, and the objects that no file could hold."""
    from ttrl.commands.parsing import from_mapping, merged, with_files
    from ttrl.commands.session import InMemory
    from ttrl.models.held import Held

    files = [os.fspath(config)] if isinstance(config, str | os.PathLike) else []
    if config is not None and not files:
        ours, plain = {one.name for one in fields(kind)}, vars(type(config)())
        changed = {name: value for name, value in vars(config).items() if name in ours and value != plain[name]}
        settings = merged(changed, settings)
    data, model, processor = settings.get("data"), settings.get("model"), settings.pop("processor", None)
    if data is None or isinstance(data, str | os.PathLike):
        data = None
    else:
        settings["data"] = IN_MEMORY
    held = None if model is None or isinstance(model, str | os.PathLike) else Held(model, processor)
    if held:
        settings["model"] = held.name or IN_MEMORY
    return with_files(from_mapping(kind, settings), files), InMemory(data, held, processor)
