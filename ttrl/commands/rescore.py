"""`ttrl rescore`: a finished run against answers given later, or with another selector, into a new folder."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ttrl.commands import evaluate
from ttrl.commands.checks import check_evaluation
from ttrl.commands.engines import Engines, prompter_of
from ttrl.commands.parsing import Settings, from_mapping
from ttrl.commands.plan import wording_of
from ttrl.commands.run import finish, locked
from ttrl.config import EvalConfig
from ttrl.data.load import load_questions, read_digests
from ttrl.data.types import Question
from ttrl.errors import UserError
from ttrl.eval.selectors import SELECTORS, Judge
from ttrl.journal import EVIDENCE, PREDICTIONS, ROLLOUTS, Row
from ttrl.models.adapter_folder import ASKING, find_adapter
from ttrl.plugins import find_part
from ttrl.report import card
from ttrl.report.answer_file import read_answers
from ttrl.report.answers import given_answers
from ttrl.report.sheet import check_for_imageclef
from ttrl.rewards.panel import AFTER, EVALUATION, conclude
from ttrl.rollouts.checked import UNITS, CheckedEngine, Ledger
from ttrl.rollouts.policy import needing_repair, read_reply
from ttrl.rollouts.types import Rollout
from ttrl.runs import files, tracking, trust
from ttrl.runs.folder import RunFolder, new_folder, refuse_if_used
from ttrl.runs.migrate import current_evidence
from ttrl.runs.records import Records, as_resumed, read_records, stored_question_rows

_BATCH = 16
_FOR_ANY_RUN = {"answers", "metric", "shares", "output", "wandb"}
_NO_SELECTION = _FOR_ANY_RUN | {"imageclef", "data", "engine", "vllm_url", "vllm_args", "prm_url"}
_REPAIRS = ["none", "all-unreadable", "every"]


def rescore(path: Path, given: Settings) -> dict[str, Any]:
    original, changes = read_records(path), {name: v for name, v in given.items() if v is not None}
    if original.command == "train" and changes.keys() - _FOR_ANY_RUN:
        raise UserError(
            f"{path} is a training run: give only --answers, --metric or --shares. To select anew, use `ttrl eval`."
        )
    selects, file = bool(changes.keys() - _NO_SELECTION), changes.pop("answers", None)
    answers = read_answers(Path(file).expanduser(), original) if file else original.answers
    if changes.get("imageclef"):
        check_for_imageclef(original.data)
    output = changes.pop("output", None)
    changes.setdefault("wandb", "off" if original.settings["wandb"] == "off" else tracking.default_mode())
    tracking.check_login(changes["wandb"])
    config = _selecting(original, changes) if selects else None

    stored = original.state.identity
    settings = trust.without_secrets(
        stored.settings | changes | ({"consult": "none", "teacher": None} if selects else {})
    )
    identity = replace(stored, settings=settings, given=list(dict.fromkeys([*stored.given, *changes])))
    folder = Path(output).expanduser() if output else new_folder(f"{path.resolve()}-rescored")
    refuse_if_used(folder, resume=False, resumable=False)
    with locked(folder, identity, resume=False, resumable=False) as run:
        run.write(files.QUESTIONS, files.json_lines(stored_question_rows(original.stored)))
        run.write(files.THUMBNAILS, files.json_lines(files.read_lines(path / files.THUMBNAILS)))
        run.write(files.ANSWERS, files.json_lines(answers.values()))
        if config:
            _select_again(original, config, run)
        else:
            run.seconds.update(original.state.seconds)
            run.append(ROLLOUTS, files.read_lines(path / ROLLOUTS))
            run.append(EVIDENCE, map(current_evidence, files.read_lines(path / EVIDENCE)))
            stored_rows = files.read_lines(path / PREDICTIONS)
            run.append(PREDICTIONS, _corrected(replace(original, answers=answers), run) if file else stored_rows)
        if (path / files.ADAPTER).is_dir():
            shutil.copytree(path / files.ADAPTER, folder / files.ADAPTER)
            if (folder / files.ADAPTER / ASKING).exists():  # its card is written anew, with these figures
                (folder / files.ADAPTER / card.CARD).unlink(missing_ok=True)
        run.commit(
            **vars(original.progress) | {"rescored_from": path.resolve().name} | ({"teachers": {}} if selects else {})
        )
        with tracking.tracked(run, changes["wandb"]):
            return finish(run)


def _corrected(records: Records, run: RunFolder) -> Iterator[Row]:
    """The vote again, with these answers. If they cover every question they are a key, and there is none to correct."""
    answers = {} if records.is_answered else given_answers(records.answers)
    questions = [question for question in records.data.questions if question.id in records.predictions]
    votes = conclude(questions, run.read(EVIDENCE), [AFTER, EVALUATION], answers)
    for row in files.read_lines(records.path / PREDICTIONS):
        vote = votes.get(row["question_id"])
        was_corrected = row.pop("uncorrected", None)
        yield row | vote.decision() if vote and (was_corrected or vote.uncorrected) else row


def _selecting(original: Records, changes: dict[str, Any]) -> EvalConfig:
    """Of the stored settings that import code or reach a server, those that will be used must be given again."""
    settings = original.settings | changes
    selector = SELECTORS.get(settings["selector"])
    used = ["selector", "reader"]
    if isinstance(selector, Judge):
        used += ["prm", "prm_url", "vllm_args"] if selector.needs_prm else ["engine", "vllm_url", "vllm_args"]
    trust.require_again({name: original.settings[name] for name in used}, changes, original.path)
    plain = asdict(EvalConfig())
    unused = {name: plain[name] for name in trust.risky(settings) if name not in used and name not in changes}
    config = EvalConfig(**from_mapping(EvalConfig, settings | unused))
    check_evaluation(config)
    if _REPAIRS.index(config.repair) > _REPAIRS.index(original.settings["repair"]):
        raise UserError(f"The run was made with --repair {original.settings['repair']}; more repair needs sampling.")
    return config


def _select_again(original: Records, config: EvalConfig, run: RunFolder) -> None:
    data, ledger, selector = original.data, Ledger(), SELECTORS.get(config.selector)
    with contextlib.ExitStack() as stack:
        if isinstance(selector, Judge):  # it needs the images themselves
            read_digests(data := load_questions(config, tolerant=True))
            data = as_resumed(data, original.path, original.progress.lost)

        def engine() -> CheckedEngine:
            adapter = find_adapter(config.adapter) if config.adapter else None
            return CheckedEngine(Engines(stack, config, prompter_of(config), run.path).for_inference(adapter), ledger)

        with run.timing("load"):
            prm = None
            if isinstance(selector, Judge) and selector.needs_prm:
                prompter: Any = evaluate.prm_prompter(config)
                prm = evaluate.open_prm(Engines(stack, config, prompter, run.path), data, ledger, prompter)
            selection = evaluate.build_selection(config, ledger, engine, prm)
        scored = [question for question in data.questions if question.id in original.predictions]
        with run.timing("select"), run.meter("Selecting", len(scored)) as bar:
            for questions in (scored[start : start + _BATCH] for start in range(0, len(scored), _BATCH)):
                pools = [_read_again(original, config, question) for question in questions]
                for question in questions:
                    sampled = original.predictions[question.id]["sampling"]
                    ledger.by_question[question.id].update({unit: sampled[unit] for unit in UNITS})
                for name, rows in selection.rows(questions, pools).items():
                    run.append(name, rows)
                bar.update(len(questions))


def _read_again(original: Records, config: EvalConfig, question: Question) -> Sequence[Rollout]:
    reader = find_part(config.reader, "--reader") if config.reader else None
    was_judged = isinstance(SELECTORS.get(original.settings["selector"]), Judge)  # else a score is a search's own
    stored, pool = original.phases["eval"].get(question.id, []), []
    for entry in stored:
        is_name = config.ask == "names" and entry.answer and not entry.repaired and not reader  # ranked, not written
        written = entry.text, entry.shift, entry.truncated
        answer = entry.answer if is_name else read_reply(wording_of(config), question, *written, reader)
        pool.append(replace(entry, answer=answer, repaired=False, score=None if was_judged else entry.score))
    for at in needing_repair(pool, config.repair):
        if stored[at].repaired:
            pool[at] = replace(pool[at], answer=stored[at].answer, repaired=True)
    return pool
