"""Flags, YAML files and Python arguments, all through one parser that knows every name and type."""

import argparse
import json
import logging
import math
import os
import re
import typing
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml

from ttrl.config import RANGES, EvalConfig, TrainConfig
from ttrl.data.formats.cells import as_list
from ttrl.errors import UserError
from ttrl.runs import migrate, trust
from ttrl.runs.files import CONFIG, STATE

Settings = dict[str, Any]  # those that the user stated, and nothing else

_TEXT_SETTINGS = ("question", "choices", "paths", "otherwise", "instruction", "system")
# Fields of GRPOConfig that mean the same as one of ours.
_GRPO_ALIASES = {
    "num_generations": "n",
    "num_train_epochs": "epochs",
    "max_completion_length": "max_new_tokens",
    "output_dir": "output",
    "save_steps": "check_every",
    **{name: name for name in ("temperature", "top_k", "top_p", "seed", "learning_rate")},
}
_TRAINING_ONLY = {one.name for one in fields(TrainConfig)} - {one.name for one in fields(EvalConfig)}

logger = logging.getLogger(__name__)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    nested = {
        n: base[n] | v
        for n, v in changes.items()
        if isinstance(v, dict) and isinstance(base.get(n), dict) and n != "choices"
    }
    return {**base, **changes, **nested}


class Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(message)


def _parser(kind: type, with_grpo: bool) -> Parser:
    parser = Parser(prog="ttrl", allow_abbrev=False, add_help=False)
    for name, hint in typing.get_type_hints(kind).items():
        if name != "grpo":
            parser.add_argument(f"--{name}", type=hint)
    if kind is TrainConfig and with_grpo:
        from trl import GRPOConfig

        hints = typing.get_type_hints(GRPOConfig)
        for one in fields(GRPOConfig):
            parser.add_argument(f"--grpo.{one.name}", type=hints[one.name], default=argparse.SUPPRESS)
    return parser


def _layer(kind: type, parsed: jsonargparse.Namespace) -> Settings:
    """One source's settings, under our names."""
    values = json.loads(json.dumps(parsed.as_dict(), default=str))  # enums and paths become plain text
    for one in fields(kind):
        if one.default is not None and values.get(one.name, ...) is None:  # the parser lets any setting be null
            raise UserError(f"The setting {one.name} needs a value.")
    grpo = values.pop("grpo", {})
    for theirs in grpo.keys() & _GRPO_ALIASES.keys():
        ours, value = _GRPO_ALIASES[theirs], grpo.pop(theirs)
        if values.get(ours) not in (None, value):
            raise UserError(f"--{ours} {values[ours]} and --grpo.{theirs} {value} are one setting. Give one of them.")
        if ours in ("epochs", "check_every") and value != int(value):
            raise UserError(f"--{ours} takes a whole number, not {value}.")
        values[ours] = int(value) if ours in ("epochs", "check_every") else value
    for name, (lowest, highest) in RANGES.items():
        if values.get(name) is not None and not lowest <= values[name] <= highest:
            bounds = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
            raise UserError(f"--{name} must be {bounds}, not {values[name]}.")
    return values | ({"grpo": grpo} if grpo else {})


def from_mapping(kind: type, settings: Mapping[str, Any]) -> Settings:
    plain = {name: _plain(value) for name, value in settings.items() if value != {}}
    if isinstance(plain.get("choices"), str):
        plain["choices"] = _split_choices([plain["choices"]])
    elif isinstance(choices := plain.get("choices"), Mapping):  # such as a model's id2label
        plain["choices"] = {str(label): str(name) for label, name in choices.items()}
    return _layer(kind, _parser(kind, "grpo" in plain).parse_object(plain, defaults=False))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def from_arguments(kind: type, arguments: Sequence[str]) -> Settings:
    """Each --config file, then the flags."""
    arguments, files = _tidy(kind, arguments)
    parser = _parser(kind, any(word.startswith("--grpo") for word in arguments))
    return with_files(kind, _layer(kind, parser.parse_args(arguments, defaults=False)), files)


def with_files(kind: type, flags: Settings, files: Sequence[str]) -> Settings:
    settings: Settings = {}
    for path in map(find_config, files):
        stated = read_yaml(path)
        stated.pop("command", None)  # a recipe names its command, for people and for sweeps
        is_stored = path.name == CONFIG and path.with_name(STATE).exists()
        if is_stored and "ask" not in stated and not path.read_text(encoding="utf-8-sig").startswith("# ttrl "):
            stated = migrate.given_in_format_1(migrate.settings_from_format_1(stated))
        if kind is EvalConfig and (ignored := stated.keys() & _TRAINING_ONLY):
            logger.info("%s: left out, as they are for training: %s.", path, ", ".join(sorted(ignored)))
            stated = {name: value for name, value in stated.items() if name not in ignored}
        try:
            layer = from_mapping(kind, stated)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
        if is_stored or _holds_secrets(layer):
            trust.require_again(layer, flags, path)
        settings = merged(settings, layer)
    return merged(settings, flags)


def _holds_secrets(settings: Settings) -> bool:
    return any(trust.HIDDEN in str(value) for value in trust.risky(settings).values())


def find_config(name: str) -> Path:
    """configs/... is also found in an installed ttrl."""
    package = Path(__file__).parents[1]
    places = [
        Path(name).expanduser(),
        *((package / name, package.parent / name) if name.startswith("configs/") else ()),
    ]
    return next((path for path in places if path.exists()), places[0])


def read_yaml(path: Path) -> Settings:
    try:
        text = path.read_text(encoding="utf-8-sig")
        settings = yaml.safe_load(text) or {}
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold `name: value` lines.")
    return _as_typed(settings, yaml.load(text, yaml.BaseLoader) or {})


def _as_typed(value: Any, written: Any, name: str = "") -> Any:
    """YAML would turn the options [yes, no] into booleans, 007 into 7, the path 6:8 into 368, and off into false."""
    if value is not None and (name in _TEXT_SETTINGS or (name == "wandb" and value is False)):
        return "off" if name == "wandb" else written
    if isinstance(value, dict) and len(value) == len(written):
        return {key: _as_typed(part, written[key], key) for key, part in zip(written, value.values(), strict=True)}
    if isinstance(value, list):
        return [_as_typed(part, text) for part, text in zip(value, written, strict=True)]
    return value


def _split_choices(words: Sequence[str]) -> list[str]:
    if words[1:] and any(re.search(r",$|^,|\D,\S", word) for word in words):
        words = [" ".join(words).rstrip(",")]  # a shell cut the list at its spaces
    if len(words) == 1 and not (len(words[0]) < 256 and Path(words[0]).is_file()):
        separator = "|" if "|" in words[0] else ","
        words = as_list(words[0]) or words[0].removeprefix("[").removesuffix("]").split(separator)
    return [str(word).strip() for word in words]


def _tidy(kind: type, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Accepts --max-pixels, -n, a bare --resume and `--choices a b`, and sets the --config files apart."""
    switches = {f"--{name}" for name, hint in typing.get_type_hints(kind).items() if hint in (bool, bool | None)}
    flags: list[list[str]] = [[]]
    for word in arguments:
        if flags[-1] == ["--vllm_args"]:  # its value is flags too
            flags[-1].append(word)
        elif flag := re.fullmatch(r"--([a-z][\w.-]*)(?:=(.*))?", "--n" if word == "-n" else word, re.DOTALL):
            flags.append(["--" + flag[1].replace("-", "_"), *([] if flag[2] is None else [flag[2]])])
        else:
            flags[-1].append(word)
    tidied, files = flags[0], []
    for name, *values in flags[1:]:
        if name in ("--question", "--choices") and any(flag[:1] == [name] and flag[1:] != values for flag in flags):
            raise UserError(f"{name} is given twice. A run asks one question, and takes one list: --choices cat,dog.")
        if name == "--config" and values:
            files += values
        elif name == "--teacher" and values:
            tidied += [name, json.dumps([value for flag in flags if flag[:1] == [name] for value in flag[1:]])]
        elif name == "--choices" and values:
            tidied += [name, json.dumps(_split_choices(values))]
        elif name in ("--paths", "--consult") and values:
            tidied += [name, ",".join(values).replace("[", "").replace("]", "").replace('"', "")]
        elif name == "--vllm_args" and values:
            tidied += [f"{name}={' '.join(values)}"]
        else:
            tidied += [name, *(values or ["true"] * (name in switches))]
    return tidied, files
