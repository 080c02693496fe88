"""Where a run's settings come from besides the user: the run that is resumed, or the adapter that is named."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from ttrl.commands.parsing import Given, from_mapping
from ttrl.config import RunConfig
from ttrl.data.classes import as_setting, read_classes
from ttrl.data.load import load_questions
from ttrl.data.types import QuestionSet
from ttrl.errors import UserError
from ttrl.models.adapter_folder import ASKING, find_adapter, read_adapter_config, read_object
from ttrl.runs import trust
from ttrl.runs.files import STATE
from ttrl.runs.state import read_state

Run = TypeVar("Run", bound=RunConfig)

OF_THE_MODEL = ("model", "max_pixels", "thinking", "reasoning", "ask")
OF_THE_TASK = ("question", "choices")
_LOCAL_PATHS = ("source", "image_root", "model", "adapter", "prm", "prm_system_prompt")


@dataclass(frozen=True)
class Start(Generic[Run]):
    config: Run
    stated: Collection[str]  # by the user, now or when the run began
    task: dict[str, Any]  # the adapter's question and options, for data that has none


def start_from(given: Given[Run], command: str) -> Start[Run]:
    values = given.values
    stated = Given(given.kind, {name: value for name, value in values.items() if value is not None})
    if values.get("resume"):
        if not values.get("output"):
            raise UserError("--resume needs --output, the folder of the run.")
        path = Path(values["output"]).expanduser()
        if not (path / STATE).exists():
            raise UserError(f"There is no run to resume in {path}. To start one there, leave --resume out.")
        stored = read_state(path).identity
        if stored.command != command:
            raise UserError(f"Cannot resume {path}: it was a `ttrl {stored.command}` run.")
        trust.require_again(stored.settings, values, path)
        settings = from_mapping(given.kind, stored.settings).values
        return Start(_anchored(stated.over(settings)), {*stored.given, *stated.values}, {})
    brought = brought_by(find_adapter(values["adapter"])) if values.get("adapter") else {}
    if values.get("adapter") and "data" not in values and brought.get("data") != "demo":
        raise UserError("Say what to run the adapter on: --data, with a file or a folder; or --data demo, for shapes.")
    config = stated.over(from_mapping(given.kind, {n: brought[n] for n in OF_THE_MODEL if brought.get(n)}).values)
    task = {name: brought[name] for name in OF_THE_TASK if brought.get(name) and name not in stated.values}
    if "choices" in task:  # as they were asked then
        names, labels = task["choices"], brought.get("labels") or task["choices"]
        task["choices"] = as_setting(names if isinstance(names, dict) else dict(zip(labels, names, strict=False)))
    return Start(_anchored(config), set(stated.values), from_mapping(given.kind, task).values)


def brought_by(adapter: Path) -> dict[str, Any]:
    """The settings that an adapter was trained under, as far as it tells."""
    if (adapter / ASKING).exists():
        return read_object(adapter / ASKING)
    if adapter.with_name(STATE).exists():  # format 1 kept them in the run folder alone
        return read_state(adapter.parent).identity.settings
    return {"model": read_adapter_config(adapter).get("base_model_name_or_path")}


def _anchored(config: Run) -> Run:
    """So that the saved settings work from any directory."""
    changes: dict[str, Any] = {"choices": as_setting(read_classes(config.choices))} if config.choices else {}
    for name in (*_LOCAL_PATHS, "data", "score_on"):
        if (value := getattr(config, name, None)) and (path := Path(value).expanduser()).exists():
            changes[name] = str(path.resolve() if name in _LOCAL_PATHS else path.absolute())
    mode = {"online": "online", "disabled": "off"}.get(os.environ.get("WANDB_MODE", ""), "offline")
    return replace(config, wandb=config.wandb or mode, **changes)  # type: ignore[arg-type]


def load_data(config: Run, task: dict[str, Any], held: Any, tolerant: bool) -> tuple[Run, QuestionSet]:
    """With the adapter's question and options, if the data has no questions of its own."""
    if not task or config.data == "demo":
        return config, load_questions(config, held, tolerant)
    try:
        return replace(config, **task), load_questions(replace(config, **task), held, tolerant)
    except UserError:
        with contextlib.suppress(UserError) if Path(config.data).is_dir() else contextlib.nullcontext():
            data = load_questions(config, held, tolerant)
            if "choices" in task and all(q.text == task.get("question") and not q.choices for q in data.questions):
                return load_data(replace(config, choices=task["choices"]), {}, held, tolerant)
            return config, data
        raise
