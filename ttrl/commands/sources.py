"""What a run starts from: the settings given, the run that is resumed or the adapter that is named, and the data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ttrl.commands.parsing import Settings, from_mapping, merged
from ttrl.config import EvalConfig, TrainConfig
from ttrl.data.formats.classes import as_setting, read_classes
from ttrl.data.load import load_questions
from ttrl.data.types import QuestionSet
from ttrl.errors import UserError
from ttrl.models.adapter_folder import ASKING, find_adapter, read_adapter_config, read_object
from ttrl.models.callers_model import CallersModel
from ttrl.runs import tracking, trust
from ttrl.runs.files import STATE
from ttrl.runs.state import read_state

AnyConfig = TypeVar("AnyConfig", TrainConfig, EvalConfig)
SCORED = "score_on:"  # before the ids of a second file, which may well repeat the first's
_OF_THE_MODEL = ("model", "max_pixels", "thinking", "reasoning", "ask", "instruction", "system", "wording")
_LOCAL_PATHS = ("source", "image_root", "model", "adapter", "prm", "prm_system_prompt", "answers")


@dataclass(frozen=True)
class InMemory:
    """What a Python caller handed over."""

    data: Any = None
    model: CallersModel | None = None
    processor: Any = None


def starting_config(
    kind: type[AnyConfig], command: str, given: Settings, memory: InMemory
) -> tuple[AnyConfig, set[str]]:
    """With the names of the settings that the user stated, now or when the run began."""
    stated = {name: value for name, value in given.items() if value is not None}
    if given.get("resume"):
        if not given.get("output"):
            raise UserError("--resume needs --output, the folder of the run.")
        path = Path(given["output"]).expanduser()
        if not (path / STATE).exists():
            raise UserError(f"There is no run to resume in {path}. To start one there, leave --resume out.")
        stored = read_state(path).identity
        if stored.command != command:
            raise UserError(f"Cannot resume {path}: it was a `ttrl {stored.command}` run.")
        trust.require_again(stored.settings, given, path)
        return _anchored(kind(**merged(from_mapping(kind, stored.settings), stated))), set(stored.given) | set(stated)
    brought = brought_by(find_adapter(given["adapter"])) if given.get("adapter") else {}
    if given.get("adapter") and "data" not in given and brought.get("data") != "demo":
        raise UserError("Say what to run the adapter on: --data, with a file or a folder; or --data demo, for shapes.")
    is_loaded_here: bool = not memory.model and given.get("engine") in (None, "transformers")
    names = (*_OF_THE_MODEL, *["quantize"] * is_loaded_here)
    base = from_mapping(kind, {name: brought[name] for name in names if brought.get(name) not in (None, False)})
    return _anchored(kind(**base | stated)), set(stated)


def brought_by(adapter: Path) -> dict[str, Any]:
    """The settings that an adapter was trained under, as far as it tells."""
    if (adapter / ASKING).exists():
        return {"wording": "classic"} | read_object(adapter / ASKING)
    if adapter.with_name(STATE).exists():  # format 1 kept them in the run folder alone
        return read_state(adapter.parent).identity.settings
    return {"model": read_adapter_config(adapter).get("base_model_name_or_path")}


def _anchored(config: AnyConfig) -> AnyConfig:
    """So that the saved settings work from any directory."""
    changes: dict[str, Any] = {"choices": as_setting(read_classes(config.choices))} if config.choices else {}
    for name in (*_LOCAL_PATHS, "data", "score_on"):
        if (value := getattr(config, name, None)) and (path := Path(value).expanduser()).exists():
            changes[name] = str(path.resolve() if name in _LOCAL_PATHS else path.absolute())
    if config.teacher:
        teachers = [config.teacher] if isinstance(config.teacher, str) else config.teacher
        changes["teacher"] = [
            str(p.resolve()) if (p := Path(name).expanduser()).exists() else name for name in teachers
        ]
    changes |= {"quantize": None} if config.quantize == "none" else {}
    return replace(config, wandb=config.wandb or tracking.default_mode(), **changes)


def load_data(config: AnyConfig, held: Any, tolerant: bool) -> tuple[AnyConfig, QuestionSet]:
    """With the adapter's question and options, if the data has no questions of its own."""
    task = _task_of(config) if config.adapter and not config.resume and config.data != "demo" else {}
    try:
        config, data = replace(config, **task), load_questions(replace(config, **task), held, tolerant)
    except UserError as error:
        if not task:
            raise
        try:
            data = load_questions(config, held, tolerant)
        except UserError as plain:
            raise (error if Path(config.data).is_dir() else plain) from None
        if "choices" in task and all(q.text == task.get("question") and not q.choices for q in data.questions):
            data = load_questions(config := replace(config, choices=task["choices"]), held, tolerant)
    return config, _with_scored_set(config, data) if isinstance(config, TrainConfig) and config.score_on else data


def _task_of(config: AnyConfig) -> Settings:
    brought = brought_by(find_adapter(config.adapter or ""))
    task = {
        name: brought[name]
        for name in ("question", "choices", "otherwise")
        if brought.get(name) and not getattr(config, name)
    }
    if isinstance(names := (task := from_mapping(EvalConfig, task)).get("choices"), list):  # as they were asked then
        task["choices"] = as_setting(dict(zip(brought.get("labels") or names, names, strict=False)))
    return task


def _with_scored_set(config: TrainConfig, data: QuestionSet) -> QuestionSet:
    more = load_questions(replace(config, data=config.score_on or "", limit=None, subset=None), tolerant=config.resume)
    by_id: dict[str, Any] = {
        name: {**getattr(data, name), **{SCORED + key: value for key, value in getattr(more, name).items()}}
        for name in ("key", "strata", "unreadable")
    }
    questions = [*data.questions, *(replace(question, id=SCORED + question.id) for question in more.questions)]
    return replace(
        data, questions=questions, description=f"{data.description} To score on: {more.description}", **by_id
    )
