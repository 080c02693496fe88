"""The `ttrl` command. Each subcommand imports what it needs, so that `ttrl data` loads no model library."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from ttrl.commands.parsing import from_arguments
from ttrl.commands.resolve import check_ranges
from ttrl.config import EvalConfig, TrainConfig
from ttrl.data.settings import DataConfig
from ttrl.errors import UserError
from ttrl.runs.folder import STATE, read_state

Run = TypeVar("Run", TrainConfig, EvalConfig)

USAGE = """usage: ttrl COMMAND [--help]

  train     train a LoRA adapter on unlabelled questions
  eval      evaluate a model or an adapter with test-time scaling
  rescore   apply another selector, k or answer reader to a finished evaluation
  compare   set runs side by side on the questions that they share
  data      print the questions as they are read"""


def _run_config(kind: type[Run], command: str, arguments: Sequence[str]) -> Run:
    config = from_arguments(kind, command, arguments)
    if config.resume and config.output and Path(config.output, STATE).exists():
        stored = read_state(Path(config.output))["identity"]
        if stored["command"] == command:  # the run's own settings need not be typed again
            config = from_arguments(kind, command, arguments, stored["settings"])
    _quieten_libraries()
    return config


def _quieten_libraries() -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    logging.getLogger("transformers.trainer_utils").setLevel(logging.ERROR)  # a notice about token ids that we set


def _train(arguments: Sequence[str]) -> None:
    config = _run_config(TrainConfig, "train", arguments)
    from ttrl.commands.train import run_training

    run_training(config)


def _evaluate(arguments: Sequence[str]) -> None:
    config = _run_config(EvalConfig, "eval", arguments)
    from ttrl.commands.evaluate import run_evaluation

    run_evaluation(config)


def _rescore(arguments: Sequence[str]) -> None:
    from ttrl.commands.rescore import rescore_command

    _quieten_libraries()
    rescore_command(arguments)


def _compare(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="ttrl compare", description="Set runs side by side.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options = parser.parse_args(arguments)
    if len(options.runs) < 2:
        raise UserError("Name at least two runs.")
    from ttrl.eval.compare import compare
    from ttrl.report.terminal import print_comparison
    from ttrl.runs.records import read_records

    result = compare([read_records(path) for path in options.runs])
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        print_comparison(result)


def _data(arguments: Sequence[str]) -> None:
    from ttrl.data.load import load_questions
    from ttrl.runs.records import question_row

    data = load_questions(check_ranges(from_arguments(DataConfig, "data", arguments)))
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    for question in data.questions:
        row = question_row(data, question)
        extras = {name: value for name, value in data.strata.get(question.id, {}).items() if name not in row}
        print(json.dumps(row | extras, ensure_ascii=False))


COMMANDS = {"train": _train, "eval": _evaluate, "rescore": _rescore, "compare": _compare, "data": _data}


def main(arguments: Sequence[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command not in COMMANDS:
        asked = command in ("-h", "--help")
        print(USAGE, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY"):
        os.environ.setdefault(name, "1")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # PEFT imports it, and it warns of optional kernels
    logger = logging.getLogger("ttrl")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        COMMANDS[command](rest)
    except UserError as error:
        print(f"ttrl: {error}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # `ttrl data | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
