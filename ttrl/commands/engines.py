"""Builds the engines that a run's settings ask for."""

import contextlib
import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ttrl.config import RunConfig
from ttrl.errors import UserError
from ttrl.models.adapter_folder import chat_template_of
from ttrl.models.adapters import load_adapter, rank_of, save_adapter, use_initial_adapter
from ttrl.models.callers_model import CallersModel
from ttrl.models.encoder import DiskCache, cache_folder
from ttrl.models.load import LoadedModel, load_model, load_prompter, weight_bytes
from ttrl.models.prompts import Prompter
from ttrl.plugins import find_part
from ttrl.processes import from_main, world
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.types import Engine, Offers, offers_of
from ttrl.rollouts.vllm import VllmEngine
from ttrl.rollouts.vllm_server import Server, gpu_share, serve
from ttrl.runs.trust import secrets_in

ENGINES = {"transformers": TransformersEngine, "vllm": VllmEngine}


def _factory(config: RunConfig) -> Any:
    return find_part(config.engine, "--engine", ENGINES)


def offers(config: RunConfig) -> Offers:
    return offers_of(_factory(config))


def is_local(config: RunConfig) -> bool:
    return _factory(config) is TransformersEngine


def is_served(config: RunConfig) -> bool:
    return _factory(config) is VllmEngine


def prompter_of(
    config: RunConfig, callers_model: CallersModel | None = None, processor: Any = None, adapter: Path | None = None
) -> Prompter:
    settings = {name: getattr(config, name) for name in ("max_pixels", "max_prompt_tokens", "thinking")}
    settings["template"] = chat_template_of(adapter) if adapter else None
    return callers_model.prompter(**settings) if callers_model else load_prompter(config.model, processor, **settings)


@dataclass(frozen=True)
class Engines:
    """Opens what holds weights. All of it is closed, or handed back, with `stack`."""

    stack: contextlib.ExitStack
    config: RunConfig
    prompter: Prompter
    folder: Path
    callers_model: CallersModel | None = None

    def weights(self) -> LoadedModel:
        config = self.config
        store = DiskCache(cache_folder(), int(config.cache_gb * 1e9)) if config.cache_gb else None
        if self.callers_model:
            model = self.stack.enter_context(self.callers_model.borrowed(self.prompter, store))
        else:
            model = load_model(config.model, self.prompter, world().device, config.dtype, config.quantize, store)
        self.stack.callback(model.decoder.encoder.close)
        return model

    def for_inference(self, adapter: Path | None, beside: Prompter | None = None) -> Engine:
        """`beside` is another model that will share the card."""
        if not is_local(self.config):
            return self._remote(rank_of(adapter) if adapter else 0, beside)(adapter)
        model = self.weights()
        if adapter:
            load_adapter(model, adapter)
        return TransformersEngine(model)

    def for_training(self, model: LoadedModel, start: Path | None) -> tuple[Engine, Engine, Callable[[], None]]:
        """The model as it is trained, the model as the run found it, and what to call when the adapter changes."""
        if is_local(self.config):
            initial = TransformersEngine(model, partial(use_initial_adapter, model, start))
            return TransformersEngine(model), initial, lambda: None
        make = self._remote(model.module.peft_config["default"].r, self.prompter)
        current = make(start)
        if not hasattr(current, "load_adapter"):
            raise UserError(f"To train, the engine {self.config.engine} needs a load_adapter(folder) method.")
        served = self.folder.resolve() / "checkpoints" / f"served-{world().process_index}"
        self.stack.callback(shutil.rmtree, served, ignore_errors=True)

        def publish() -> None:
            shutil.rmtree(served, ignore_errors=True)  # the server may still have the old file mapped
            save_adapter(model, served)
            current.load_adapter(served)

        return current, make(start), publish

    def _remote(self, rank: int, beside: Prompter | None) -> Callable[[Path | None], Any]:
        """Makes engines that hold their own weights, each with an adapter or none."""
        config = self.config
        url = (config.vllm_url or self._start_server(rank, beside)) if is_served(config) else None

        def make(adapter: Path | None) -> Any:
            if url:
                engine = self.stack.enter_context(contextlib.closing(VllmEngine(url, config.model, self.prompter)))
            else:
                engine = _factory(config)(config, self.prompter)
            if adapter:
                engine.load_adapter(adapter)
            return engine

        return make

    def _start_server(self, rank: int, beside: Prompter | None) -> str:
        config, share = self.config, Server.gpu_share
        if from_main(socket.gethostname) != socket.gethostname():
            raise UserError("On several machines, start a vLLM server that all of them reach, and give --vllm_url.")
        if world().device.type == "cuda" and "parallel" not in config.vllm_args:
            ours, theirs = (weight_bytes(one, config.dtype) if one else 0 for one in (self.prompter, beside))
            theirs //= 3 if config.quantize else 1
            share = gpu_share(ours, torch.cuda.get_device_properties(world().device).total_memory, theirs)
        flags, hidden = config.vllm_args, tuple(secrets_in(config.vllm_args))
        server = Server(config.model, config.dtype, config.max_new_tokens or 1024, share, rank, flags, hidden)
        log = self.folder / f"vllm-{Path(config.model).name}.log"
        return from_main(lambda: self.stack.enter_context(serve(server, self.prompter, log)))
