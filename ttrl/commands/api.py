"""The commands as Python calls. They import torch only when called."""

import contextlib
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, get_args

from ttrl.config import EvalConfig, RunConfig, TrainConfig
from ttrl.data.types import IN_MEMORY
from ttrl.errors import NOISY_LOGGERS, UserError, terminal_handler
from ttrl.models.paths import Reuse, Tokens, parse_paths
from ttrl.predictions import Prediction

if TYPE_CHECKING:
    from ttrl.commands.sources import InMemory

Keywords = ParamSpec("Keywords")
_Result = TypeVar("_Result", covariant=True)
Location = str | os.PathLike[str]


@dataclass
class _FromPython:
    """The settings that take more from Python than from a flag."""

    data: Location | Iterable[Any] = "demo"
    model: Any = TrainConfig.model
    processor: Any = None
    choices: Location | Sequence[str] | Mapping[Any, str] | None = None
    adapter: Location | None = None
    output: Location | None = None
    image_root: Location | None = None
    answers: Location | None = None
    teacher: Location | Sequence[Location] | None = None
    quiet: bool = False


@dataclass
class _Training(_FromPython, TrainConfig):  # type: ignore[misc]
    pass


@dataclass
class _Evaluation(_FromPython, EvalConfig):  # type: ignore[misc]
    pass


class _Command(Protocol[Keywords, _Result]):
    def __call__(
        self, config: RunConfig | Location | None = None, *_: Keywords.args, **settings: Keywords.kwargs
    ) -> _Result: ...


def _takes(kind: Callable[Keywords, Any]) -> Callable[[Callable[..., _Result]], _Command[Keywords, _Result]]:
    """Gives a function the fields of `kind` as its keywords, for editors and type checkers."""

    def declare(function: Any) -> Any:
        signature = inspect.signature(function)
        keywords = [one.replace(kind=one.KEYWORD_ONLY) for one in inspect.signature(kind).parameters.values()]
        function.__signature__ = signature.replace(parameters=[signature.parameters["config"], *keywords])
        return function

    return declare


@_takes(_Training)
def train(config: RunConfig | Location | None = None, **settings: Any) -> dict[str, Any]:
    """`ttrl train`. Returns summary.json, with the run folder under "output".

    Keyword arguments override `config`, which may be a YAML file. `data` may also be a Dataset, a DataFrame, or a list
    of dicts, paths or PIL images, and `model` a loaded model, with its `processor`. That model has the adapter
    afterwards. With `quiet`, only warnings are shown.
    """
    with _as_a_guest(settings.pop("quiet", False)):
        from ttrl.commands.plan import plan_training
        from ttrl.commands.train import run_training

        given, memory = _split(TrainConfig, config, settings)
        with memory.model.for_training() if memory.model else contextlib.nullcontext():
            summary = run_training(*plan_training(given, memory))
        if memory.model:
            memory.model.adopt(Path(summary["output"], "adapter"))
        return summary


@_takes(_Evaluation)
def evaluate(config: RunConfig | Location | None = None, **settings: Any) -> dict[str, Any]:
    """`ttrl eval`. It takes what `train` takes, leaves a loaded model as it was, and returns summary.json."""
    return _evaluate("eval", config, settings)[1]


@_takes(_Evaluation)
def predict(config: RunConfig | Location | None = None, **settings: Any) -> list[Prediction]:
    """`ttrl predict`. It takes what `evaluate` takes, and makes a run folder only if given `output`."""
    return _evaluate("predict", config, settings)[0]


def _evaluate(command: Any, config: Any, settings: dict[str, Any]) -> tuple[list[Prediction], dict[str, Any]]:
    with _as_a_guest(settings.pop("quiet", False)):
        from ttrl.commands.evaluate import run_evaluation
        from ttrl.commands.plan import plan_evaluation

        given, memory = _split(EvalConfig, config, settings)
        has_folder = command == "eval" or bool(given.get("output"))
        return run_evaluation(plan_evaluation(command, given, memory, has_folder), has_folder)


def reuse(
    model: Any, path: str, reuse: Reuse = "prompt", tokens: Tokens = "all"
) -> contextlib.AbstractContextManager[None]:
    """Inside the `with`, the model's own `forward` and `generate` take the layer path, such as "6:8x2"."""
    from ttrl.models.layer_reuse import reusing
    from ttrl.models.load import base_of

    paths = parse_paths(path, reuse, tokens)
    if len(paths) > 2 or reuse not in get_args(Reuse) or tokens not in get_args(Tokens):
        raise UserError("reuse takes one path, such as 6:8x2; and reuse= and tokens= take what their flags take.")
    return reusing(base_of(model), paths[-1])


@contextlib.contextmanager
def _as_a_guest(quiet: bool) -> Iterator[None]:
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
        for one in (logger, *map(logging.getLogger, NOISY_LOGGERS)):
            undo.callback(one.setLevel, one.level)
            one.setLevel(one.level if one is logger else logging.ERROR)
        logger.setLevel(logging.WARNING if quiet else logger.level or logging.INFO)
        if not logger.hasHandlers():
            logger.addHandler(handler := terminal_handler())
            undo.callback(logger.removeHandler, handler)
        yield


def _split(kind: type, config: Any, settings: dict[str, Any]) -> "tuple[dict[str, Any], InMemory]":
    """Keywords, and the objects that no file could hold."""
    from ttrl.commands.parsing import from_mapping, merged, with_files
    from ttrl.commands.sources import InMemory
    from ttrl.models.callers_model import CallersModel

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
    held = None if model is None or isinstance(model, str | os.PathLike) else CallersModel(model, processor)
    if held:
        settings["model"] = held.name or IN_MEMORY
    return with_files(kind, from_mapping(kind, settings), files), InMemory(data, held, processor)
