"""--help, from the docstrings of the settings."""

import argparse
import inspect
import re
import typing
from dataclasses import fields, is_dataclass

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
