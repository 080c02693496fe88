"""Builds the engines that a run's settings ask for."""

import contextlib
import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ttrl.config import RunConfig
from ttrl.errors import UserError
from ttrl.models.adapters import load_adapter, rank_of, save_adapter, use_initial_adapter
from ttrl.models.load import LoadedModel, load_model
from ttrl.models.prompts import Prompter
from ttrl.plugins import load_plugin
from ttrl.processes import from_main, world
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.types import Engine
from ttrl.rollouts.vllm import VllmEngine
from ttrl.rollouts.vllm_server import serve


def load_weights(config: RunConfig, prompter: Prompter) -> LoadedModel:
    return load_model(config.model, prompter, world().device, config.dtype, config.quantize)


def remote_factory(
    stack: contextlib.ExitStack, config: RunConfig, prompter: Prompter, folder: Path, gpu_share: float, rank: int = 0
) -> Callable[[Path | None], Any]:
    """Makes engines that hold their own weights, each with an adapter or none."""
    url = config.vllm_url
    if config.engine == "vllm" and not url:
        if from_main(socket.gethostname) != socket.gethostname():
            raise UserError("On several machines, start a vLLM server that all of them reach, and give --vllm_url.")
        log = folder / f"vllm-{Path(config.model).name}.log"
        url = from_main(lambda: stack.enter_context(serve(config, prompter, log, gpu_share, rank)))

    def make(adapter: Path | None) -> Any:
        if url:
            engine = stack.enter_context(contextlib.closing(VllmEngine(url, config.model, prompter)))
        else:
            engine = load_plugin(config.engine, "--engine", ("transformers", "vllm"))(config, prompter)
        if adapter:
            engine.load_adapter(adapter)
        return engine

    return make


def open_engine(
    stack: contextlib.ExitStack,
    config: RunConfig,
    prompter: Prompter,
    adapter: Path | None,
    folder: Path,
    gpu_share: float = 0.85,
) -> Engine:
    if config.engine != "transformers":
        return remote_factory(stack, config, prompter, folder, gpu_share, rank_of(adapter) if adapter else 0)(adapter)
    model = load_weights(config, prompter)
    if adapter:
        load_adapter(model, adapter)
    return TransformersEngine(model)


@dataclass(frozen=True)
class Policies:
    current: Engine
    initial: Engine  # the model as the run found it
    publish: Callable[[], None]  # call when the adapter has changed


def open_policies(
    stack: contextlib.ExitStack, config: RunConfig, model: LoadedModel, start: Path | None, scratch: Path
) -> Policies:
    if config.engine == "transformers":
        initial_weights = partial(use_initial_adapter, model, start)
        return Policies(TransformersEngine(model), TransformersEngine(model, initial_weights), lambda: None)

    make = remote_factory(stack, config, model.prompter, scratch.parent, 0.4, model.module.peft_config["default"].r)
    current = make(start)
    if not hasattr(current, "load_adapter"):
        raise UserError(f"To train, the engine {config.engine} needs a load_adapter(folder) method.")
    folder = scratch.resolve() / f"served-{world().process_index}"
    stack.callback(shutil.rmtree, folder, ignore_errors=True)

    def publish() -> None:
        shutil.rmtree(folder, ignore_errors=True)  # the server may still have the old file mapped
        save_adapter(model, folder)
        current.load_adapter(folder)

    return Policies(current, make(start), publish)
