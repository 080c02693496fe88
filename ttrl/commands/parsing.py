"""Flags, YAML files and Python arguments, all through one parser that knows every name and type."""

import argparse
import json
import re
import typing
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import jsonargparse
import yaml

from ttrl.config import TrainConfig
from ttrl.errors import UserError

Config = TypeVar("Config")

_TEXT_SETTINGS = ("question", "choices", "paths")


class Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(message)


def build_parser(kind: type, command: str, with_grpo: bool = True) -> Parser:
    parser = Parser(prog=f"ttrl {command}", description=(kind.__doc__ or "").splitlines()[0], allow_abbrev=False)
    parser.add_argument("--config", action="append", help="A YAML file of settings. May repeat; flags win.")
    parser.add_class_arguments(kind, skip={"grpo"}, as_group=False)
    if kind is TrainConfig and with_grpo:
        from trl import GRPOConfig

        hints = typing.get_type_hints(GRPOConfig)
        for field in fields(GRPOConfig):
            # No default: the recipe's own apply unless the user names the field.
            name, hint = f"--grpo.{field.name}", hints[field.name]
            parser.add_argument(name, type=hint, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        parser.epilog = "--grpo.FIELD sets a field of TRL's GRPOConfig, as in --grpo.learning_rate 2e-5."
    return parser


def _build(kind: type[Config], parsed: jsonargparse.Namespace) -> Config:
    values = json.loads(json.dumps(parsed.as_dict(), default=str))  # enums and paths become plain text
    for field in fields(kind):  # type: ignore[arg-type]
        if field.default is not None and values.get(field.name, ...) is None:  # the parser lets any setting be null
            raise UserError(f"The setting {field.name} needs a value.")
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})  # type: ignore[arg-type]


def from_mapping(kind: type[Config], settings: Mapping[str, Any]) -> Config:
    plain = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
    parser = build_parser(kind, "", bool(plain.get("grpo")))
    return _build(kind, parser.parse_object({name: value for name, value in plain.items() if value != {}}))


def from_arguments(
    kind: type[Config], command: str, arguments: Sequence[str], base: Mapping[str, Any] | None = None
) -> Config:
    """`base`, then each --config file, then the flags."""
    arguments, files = _tidy(arguments)
    settings = dict(base or {})
    for file in files:
        for name, value in read_yaml(Path(file)).items():
            merges = isinstance(value, dict) and isinstance(settings.get(name), dict)
            settings[name] = settings[name] | value if merges else value
    needs_trl = bool(settings.get("grpo")) or any(word.startswith(("--grpo", "-h", "--help")) for word in arguments)
    parser = build_parser(kind, command, needs_trl)
    try:
        stated = parser.parse_object({name: value for name, value in settings.items() if value != {}})
    except UserError as error:
        raise UserError(f"{', '.join(files)}: {error}") from None
    return _build(kind, parser.parse_args(arguments, namespace=stated))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        settings = yaml.safe_load(text) or {}
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UserError(f"--config {path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"--config {path} must hold `name: value` lines.")
    # YAML would turn the options [yes, no] into booleans, 007 into 7, and the path 6:8 into 368.
    written = yaml.load(text, yaml.BaseLoader) or {}
    settings |= {name: written[name] for name in _TEXT_SETTINGS if settings.get(name) is not None}
    if isinstance(settings.get("choices"), str):
        settings["choices"] = _split_choices([settings["choices"]])
    if settings.get("wandb") is False:  # a bare `off`
        settings["wandb"] = "off"
    return settings


def _split_choices(words: Sequence[str]) -> list[str]:
    from ttrl.data.options import as_list

    if len(words) == 1:
        separator = "|" if "|" in words[0] else ","
        words = as_list(words[0]) or words[0].removeprefix("[").removesuffix("]").split(separator)
    return [str(word).strip() for word in words]


def _tidy(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Accepts --max-pixels for --max_pixels and `--choices a b`, and sets the --config files apart."""
    flags: list[list[str]] = [[]]
    for word in arguments:
        if flag := re.fullmatch(r"--([a-z][\w.-]*)(?:=(.*))?", word, re.DOTALL):
            flags.append(["--" + flag[1].replace("-", "_"), *([] if flag[2] is None else [flag[2]])])
        else:
            flags[-1].append(word)
    tidied, files = flags[0], []
    for name, *values in flags[1:]:
        if name == "--config" and values:
            files += values
        elif name == "--choices" and values:
            tidied += [name, json.dumps(_split_choices(values))]
        elif name == "--paths" and values:
            tidied += [name, ",".join(values).replace("[", "").replace("]", "").replace('"', "")]
        else:
            tidied += [name, *values]
    return tidied, files
