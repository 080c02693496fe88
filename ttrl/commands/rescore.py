"""`ttrl rescore`: another selector, k or answer reader on stored rollouts, into a new folder."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ttrl.commands import evaluate
from ttrl.commands.engines import open_engine
from ttrl.commands.finish import finish
from ttrl.commands.parsing import from_arguments
from ttrl.commands.resolve import resolve_evaluation
from ttrl.commands.session import claimed, new_folder, prompter_of, settings_of
from ttrl.config import EvalConfig, SelectionConfig
from ttrl.data.load import load_questions
from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.eval import imageclef
from ttrl.eval.cost import UNITS, Ledger, MeteredEngine
from ttrl.models.adapters import find_adapter
from ttrl.plugins import load_plugin
from ttrl.rollouts.repair import needing_repair
from ttrl.rollouts.sampler import read_reply
from ttrl.rollouts.types import Rollout
from ttrl.runs import folder, tracking
from ttrl.runs.records import Records, fingerprints, read_records

_BATCH = 16


@dataclass
class RescoreConfig(SelectionConfig):
    """ttrl rescore RUN: select again from a finished evaluation's rollouts. The original is kept.

    Args:
        reader: Your own answer reader, as module:function.
        vllm_url: The server for the critic, if the run used vLLM.
        output: The new run folder. Default: beside the original.
    """

    reader: str | None = None
    vllm_url: str | None = None
    output: str | None = None


def rescore_command(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        from_arguments(RescoreConfig, "rescore RUN", [word for word in arguments if word in ("-h", "--help")])
        raise UserError("Name the run first: ttrl rescore RUN --selector confidence")
    original = read_records(Path(arguments[0]))
    if original.command != "eval":
        raise UserError(f"{original.path} is a training run. Evaluate its adapter with ttrl eval, and rescore that.")
    stored = {field.name: original.settings.get(field.name) for field in fields(RescoreConfig)}
    changes = from_arguments(RescoreConfig, "rescore RUN", arguments[1:], stored)
    rescore(original, EvalConfig(**original.settings | asdict(changes)))


def rescore(original: Records, config: EvalConfig) -> dict[str, Any]:
    config = resolve_evaluation(config)
    modes = ["none", "all-unreadable", "every"]
    if modes.index(config.repair) > modes.index(original.settings["repair"]):
        raise UserError(f"The run was made with --repair {original.settings['repair']}; more repair needs sampling.")
    data = original.data
    if config.imageclef:
        imageclef.check_questions(data)
    if config.selector in evaluate.MODEL_SELECTORS:  # a judge needs the images themselves
        data = load_questions(config)
        if not fingerprints(data).items() <= original.state["identity"]["inputs"].items():
            raise UserError(f"{config.data} has changed since the run, so a judge would see other questions.")
    path = Path(config.output) if config.output else new_folder(f"{original.path.resolve()}-rescored")
    identity = original.state["identity"] | {"settings": settings_of(config)}
    ledger = Ledger()
    with claimed(path, identity, resume=False) as run, contextlib.ExitStack() as stack:
        for name in (folder.QUESTIONS, folder.THUMBNAILS):
            run.write(name, (original.path / name).read_bytes())

        def policy() -> MeteredEngine:
            adapter = find_adapter(config.adapter) if config.adapter else None
            return MeteredEngine(open_engine(stack, config, prompter_of(config), adapter, path), ledger)

        with run.timing("load"):
            prm = evaluate.open_prm(stack, config, data, ledger, path) if config.selector == "prm" else None
            selector = evaluate.build_selector(config, policy, prm)
        with run.timing("select"):
            for start in tqdm(range(0, len(data.questions), _BATCH), "Selecting", unit="batch", leave=False):
                questions = data.questions[start : start + _BATCH]
                pools = [_read_again(config, q, original.phases["eval"].get(q.id, [])) for q in questions]
                for question in questions:
                    sampled = original.predictions[question.id]["sampling"]
                    ledger.by_question[question.id].update({unit: sampled[unit] for unit in UNITS})
                for name, rows in evaluate.select(selector, config.k, ledger, questions, pools).items():
                    run.append(name, rows)
        run.commit(**original.notes | {"rescored_from": original.path.name})
        with tracking.tracked(run, config.wandb or "off"):
            return finish(run)


def _read_again(config: EvalConfig, question: Question, stored: Sequence[Rollout]) -> list[Rollout]:
    reader = load_plugin(config.reader, "--reader") if config.reader else None
    pool = [
        replace(r, answer=read_reply(question, r.text, r.shift, r.truncated, reader), repaired=False) for r in stored
    ]
    wanting = {id(rollout) for rollout in needing_repair(question, pool, config.repair)}
    for rollout, old in zip(pool, stored, strict=True):
        if old.repaired and id(rollout) in wanting:
            rollout.answer, rollout.repaired = old.answer, True
        if config.method != "prm-bas":  # there the score is the search's, not a selector's
            rollout.score = None
    return pool
