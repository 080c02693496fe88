"""The `ttrl` command. Each subcommand imports what it needs, so that --help and `ttrl data` load no model library."""

import argparse
import importlib.metadata
import inspect
import json
import logging
import os
import re
import sys
import typing
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ttrl.config import EvalConfig, RescoreConfig, TrainConfig
from ttrl.data.types import DataConfig
from ttrl.errors import NOISY_LOGGERS, UserError, printable, terminal_handler

_SETTINGS = {
    "train": TrainConfig,
    "eval": EvalConfig,
    "predict": EvalConfig,
    "rescore": RescoreConfig,
    "data": DataConfig,
}
USAGE = """usage: ttrl COMMAND [--help]

  ttrl predict --data photos/ --question "What bird is this?" --choices birds.txt

  predict   label questions or photos, into a spreadsheet
  train     train a LoRA adapter on unlabelled questions
  export    merge a run's adapter into its model
  eval      evaluate a model or an adapter with test-time scaling
  rescore   score a finished run against answers, or with another selector
  sweep     run a grid of settings, and compare the runs
  compare   set runs side by side
  data      print the questions as they are read

  --version"""
_EXAMPLES = {
    "train": 'ttrl train --data photos/ --question "What bird is this?" --choices birds.txt --output runs/birds',
    "predict": 'ttrl predict --data photos/ --question "What bird is this?" --choices birds.txt',
    "eval": "ttrl eval --data questions.jsonl --adapter runs/mine --method sc",
    "rescore": "ttrl rescore runs/birds --answers answers.csv",
    "data": "ttrl data --data questions.csv --limit 3",
}


def _given(command: str, arguments: Sequence[str]) -> Any:
    from ttrl.commands.parsing import from_arguments

    return from_arguments(_SETTINGS[command], arguments)


def _run(command: str, arguments: Sequence[str]) -> None:
    given = _given(command, arguments)

    from ttrl.commands.launch import run_or_fail

    run_or_fail(command, given)


def _rescore(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        raise UserError("Name the run first: ttrl rescore RUN --answers answers.csv")
    given = _given("rescore", arguments[1:])
    from ttrl.commands.rescore import rescore

    rescore(Path(arguments[0]), given)


def _parser(command: str, example: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"ttrl {command}", usage=f"ttrl {command} {example}", allow_abbrev=False)


def _export(arguments: Sequence[str]) -> None:
    parser = _parser("export", "runs/birds --output birds-model")
    parser.add_argument("run", metavar="RUN", help="a training run, or an adapter")
    parser.add_argument("--output", type=Path, required=True, help="a new folder for the merged model")
    parser.add_argument("--model", help="the base model, if it has moved")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: the smaller, if it keeps what training did"
    )
    options = parser.parse_args(arguments)
    from ttrl.commands.export import export

    export(options.run, options.output.expanduser(), options.model, options.dtype)


def _compare(arguments: Sequence[str]) -> None:
    parser = _parser("compare", "runs/a runs/b --output tables")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders, or a sweep's folder")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--output", type=Path, help="write the table as Markdown, CSV and LaTeX, and figures, here")
    options = parser.parse_args(arguments)
    from ttrl.commands.sweep import run_comparison

    run_comparison(options.runs, options.output, options.json)


def _sweep(arguments: Sequence[str]) -> None:
    parser = _parser("sweep", "sweep.yaml --output runs/sweep [flags for every run]")
    parser.add_argument("file", metavar="FILE", help="YAML with command, base and grid")
    parser.add_argument("--output", type=Path, required=True, help="its folder; give it again to go on")
    options, flags = parser.parse_known_args(arguments)
    from ttrl.commands.sweep import run_sweep

    if run_sweep(options.file, options.output.expanduser(), flags):
        sys.exit(1)


def _data(arguments: Sequence[str]) -> None:
    from ttrl.data.load import load_questions
    from ttrl.runs.records import question_row

    data = load_questions(DataConfig(**_given("data", arguments)))
    logging.getLogger("ttrl").info("%s", data.description)
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    for question in data.questions:
        row = question_row(data, question)
        extras = {name: value for name, value in data.strata.get(question.id, {}).items() if name not in row}
        print(json.dumps(row | extras, ensure_ascii=False))


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "predict": partial(_run, "predict"),
    "train": partial(_run, "train"),
    "export": _export,
    "eval": partial(_run, "eval"),
    "rescore": _rescore,
    "sweep": _sweep,
    "compare": _compare,
    "data": _data,
}


def _set_up_output() -> None:
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY"):
        os.environ.setdefault(name, "1")
    for name in NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    logger = logging.getLogger("ttrl")
    logger.handlers = [terminal_handler()]
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if "--version" in (command, *rest[:1]):
        print(f"ttrl {importlib.metadata.version('ttrl')}")
        return
    if command not in COMMANDS:
        asked = command in ("-h", "--help")
        print(USAGE, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    _set_up_output()
    try:
        if command in _SETTINGS and {"-h", "--help"} & set(rest):
            print(help_text(command, _SETTINGS[command]), flush=True)
            sys.exit(0)
        COMMANDS[command](rest)
        if processes := sys.modules.get("ttrl.processes"):
            processes.part()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # `ttrl data | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        print(f"ttrl: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)


def help_text(command: str, kind: type) -> str:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
    defaults, hints = {one.name: one.default for one in fields(kind)}, typing.get_type_hints(kind)
    for part in filter(is_dataclass, reversed(kind.__mro__)):
        title, _, listing = inspect.cleandoc(part.__doc__ or "").partition("\n\nArgs:")
        group = parser.add_argument_group(title.removesuffix("."))
        for name, text in re.findall(r"^    (\w+): (.*(?:\n        .*)*)", listing, re.MULTILINE):
            default = defaults[name]
            if isinstance(default, int | float | str) and default != "":
                text += f" Default: {str(default).lower() if isinstance(default, bool) else default}."
            group.add_argument(f"--{name}", metavar=_placeholder(name, hints[name]), help=text.replace("%", "%%"))
    closing = "Any of these can stand in a YAML file for --config FILE, which may repeat. Flags win."
    return f"Example:\n  {_EXAMPLES[command]}\n\n{parser.format_help()}\n{closing}"


def _placeholder(name: str, hint: object) -> str:
    for option in (hint, *typing.get_args(hint)):
        if typing.get_origin(option) is typing.Literal:
            return "|".join(typing.get_args(option))
        if option is bool:
            return "[true|false]"
    return name.upper()
