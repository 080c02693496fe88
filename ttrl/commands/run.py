"""What every run has: a locked folder, a policy and a pool; and at its end a summary, a sheet and a report."""

import contextlib
import errno
import json
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import transformers

from ttrl.answers.latex import checker
from ttrl.commands.engines import Engines, is_local
from ttrl.commands.plan import Plan
from ttrl.commands.sources import brought_by
from ttrl.commands.teachers import teach
from ttrl.data.types import Question
from ttrl.errors import CannotWork, UserError
from ttrl.journal import ROLLOUTS, Batches, Journal, Progress
from ttrl.models import digests
from ttrl.models.adapter_folder import ASKING
from ttrl.models.adapters import digest_of
from ttrl.models.limits import GPU, limits_of
from ttrl.models.load import load_config
from ttrl.models.paths import parse_paths
from ttrl.plugins import find_part
from ttrl.processes import from_main, use_threads, world
from ttrl.report import card, sheet
from ttrl.report.answers import given_answers
from ttrl.report.page import render_page
from ttrl.report.sheet import submission
from ttrl.report.summary import summarise
from ttrl.report.terminal import print_summary
from ttrl.rollouts import screen
from ttrl.rollouts.checked import CheckedEngine, Ledger
from ttrl.rollouts.local import is_out_of_memory
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.types import Engine, Pool
from ttrl.runs import files, tracking, trust
from ttrl.runs.folder import RunFolder, new_folder
from ttrl.runs.records import fingerprints, read_records, stored_question_rows, thumbnail_rows
from ttrl.runs.state import Identity
from ttrl.seeds import derive_seed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    plan: Plan[Any]
    batches: Batches
    ledger: Ledger

    @property
    def journal(self) -> Journal:
        return self.batches.journal

    def engines(self, stack: contextlib.ExitStack) -> Engines:
        return Engines(stack, self.plan.config, self.plan.prompter, self.journal.path, self.plan.memory.model)

    def policy(self, engine: Engine) -> Policy:
        config = self.plan.config
        reader = find_part(config.reader, "--reader") if config.reader else None
        return Policy(CheckedEngine(engine, self.ledger), self.plan.wording, config.seed, reader)

    def pool(self, policy: Policy, questions: Sequence[Question]) -> Pool:
        config, pool, journal = self.plan.config, self.plan.pool, self.journal
        if (config.rollouts, config.paths) != ("arch", "auto"):
            return pool
        if not (found := journal.progress.screen):
            logger.info("Screening layer paths.")
            with journal.timing("screen"):
                sample = sorted(questions, key=lambda question: derive_seed(config.seed, "screen", question.id))
                paths = screen.candidates(self.plan.prompter.layer_count, config.reuse, config.tokens)
                kept, trials = screen.screen(policy, sample, paths, pool.size - 1)
            self.ledger.by_question.clear()
            found = {"kept": [str(path) for path in kept], "trials": [trial.to_row() for trial in trials]}
            journal.commit(screen=found)
        logger.info("Layer paths: %s%s", ", ".join(found["kept"]), "" if found["kept"][1:] else " (no other passed)")
        return replace(pool, paths=parse_paths(found["kept"], config.reuse, config.tokens))

    def mark_sampled(self) -> None:
        questions, journal = self.plan.data.questions, cast(RunFolder, self.journal)
        if len(journal.progress.lost) == len(questions):
            raise UserError(f"None of the images can be read any more. {next(iter(journal.progress.lost.values()))}")
        journal.write(files.THUMBNAILS, files.json_lines(thumbnail_rows(questions)))
        journal.commit(sampled=True)


def identity_of(plan: Plan[Any]) -> Identity:
    config, model = plan.config, plan.memory.model
    settings = {name: value for name, value in asdict(config).items() if name not in ("output", "resume")}
    inputs = fingerprints(plan.data) | {
        "adapter's weights": digest_of(plan.adapter) if plan.adapter else "",
        "model's weights": model.digest if model else digests.of_checkpoint(config.model, load_config(config.model)),
        "teachers": " ".join(teacher.digest for teacher in plan.teachers.values()),
        "answers that you gave": str(derive_seed(sorted(given_answers(plan.answers).items()))),
    }
    if plan.command == "train":
        inputs["number of processes"] = str(world().num_processes)  # it sizes a step
    else:
        inputs["PRM's weights"] = digests.of_checkpoint(config.prm)
    given = [name for name in settings if name in plan.stated]
    return Identity(plan.command, json.loads(json.dumps(trust.without_secrets(settings))), given, inputs)


def is_sampled(plan: Plan[Any], progress: Progress) -> bool:
    """Not while a lost picture can be read again."""
    return progress.sampled and progress.lost.keys() <= plan.data.unreadable.keys()


@contextlib.contextmanager
def open_run(plan: Plan[Any], has_folder: bool = True, group: str | None = None) -> Iterator[Run]:
    config, ledger = plan.config, Ledger()
    use_threads(config.threads)
    transformers.logging.disable_progress_bar()
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())  # here, since pictures are read on threads
        warnings.filterwarnings("ignore", module="PIL")
        if has_folder:
            from_main(lambda: tracking.check_login(config.wandb))
            default = f"runs/{plan.command}-{time.strftime('%Y%m%d-%H%M%S')}"
            path = Path(config.output).expanduser() if config.output else from_main(lambda: new_folder(default))
            journal = stack.enter_context(locked(path, identity_of(plan), config.resume))
            if not is_sampled(plan, journal.progress):  # also on a resume: the images may have moved
                journal.write(files.QUESTIONS, files.json_lines(stored_question_rows(plan.data)))
                journal.write(files.ANSWERS, files.json_lines(plan.answers.values()))
            logger.info("Run folder: %s", path)
            stack.enter_context(tracking.tracked(journal, config.wandb, group))
        else:
            journal = cast(RunFolder, Journal(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        ledger.lost.update(plan.data.unreadable)
        journal.commit(
            layers=plan.prompter.layer_count if plan.prompter else 1,
            benchmark=plan.data.benchmark,
            teachers={name: teacher.description for name, teacher in plan.teachers.items()},
            inherited=brought_by(plan.adapter).get("taught_by", []) if plan.adapter else [],
            sampled=is_sampled(plan, journal.progress),
        )
        size = config.batch_size or (limits_of(world().device) if is_local(config) else GPU).questions
        batches = Batches(journal, size, ledger.lost)
        ask_teachers = partial(teach, plan.teachers, plan.data.questions, batches)
        if not journal.progress.sampled:
            ask_teachers()
        yield Run(plan, replace(batches, ask_teachers=ask_teachers), ledger)


@contextlib.contextmanager
def locked(path: Path, identity: Identity, resume: bool, resumable: bool = True) -> Iterator[RunFolder]:
    """Hold the folder, and say how to go on if the run is cut short."""
    owned: list[RunFolder] = []

    def lock() -> Any:
        try:
            owned.append(RunFolder.open(path, identity, resume))
        except OSError as error:
            raise UserError(
                f"Could not write to {path} ({error.strerror}). Free some space, or choose another --output."
            ) from None
        return owned[0].state

    state = from_main(lock)
    run = owned[0] if owned else RunFolder(path, state)
    again = "".join(f" --{name} ..." for name in trust.risky(identity.settings))
    advice = f"Continue with: ttrl {identity.command} --output {path} --resume{again}" if resumable else "Run it again."
    try:
        yield run
    except BaseException as error:
        is_kept = resumable and run.holds_work and not isinstance(error, CannotWork)
        if not resumable or (isinstance(error, UserError) and not is_kept):
            run.discard()
        if isinstance(error, UserError):
            with contextlib.suppress(OSError):
                run.write(files.STOPPED, f"{error}\n")
            if is_kept:
                raise UserError(f"{error}\nWhat was done is saved. {advice}") from error
        if isinstance(error, KeyboardInterrupt):
            logger.warning("Interrupted. %s", advice)
        if is_out_of_memory(error):
            raise UserError(
                "Out of memory. Start anew with a lower --max_pixels or --max_new_tokens, with --quantize 4bit, or "
                f"in training with --grpo.gradient_checkpointing true. Or free some memory. {advice}"
            ) from error
        if _is_disk_full(error):
            raise UserError(f"Could not write to {path} ({error}). Free some space. {advice}") from error
        raise
    finally:
        run.release()


def _is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # safetensors and torch.save raise errors of their own.
    return any(
        sign in str(error) for sign in ("No space left", "File too large", "file write failed", "unexpected pos")
    )


def finish(run: Any, plan: Plan[Any] | None = None) -> dict[str, Any]:
    """Writes the results from the run folder. With a training run's `plan`, its adapter is made ready to ship."""

    def write() -> dict[str, Any]:
        records = read_records(run.path)
        summary = summarise(records, checker.failures)
        checker.failures.clear()
        if plan or (run.path / files.ADAPTER / ASKING).exists():
            card.ship(records, summary, (plan.prompter, plan.wording) if plan else None)
        labels = files.write_unless_edited(run.path, files.SHEET, sheet.as_csv(records))
        run.write(files.REPORT, render_page(records, summary))
        if records.settings.get("imageclef"):
            run.write("submission.zip", submission(records))
        run.write(files.SUMMARY, json.dumps(summary, indent=2) + "\n")
        tracking.log_results(
            records.settings["wandb"], summary, list(islice(run.read(ROLLOUTS), tracking.MAX_TABLE_ROWS))
        )
        if logger.isEnabledFor(logging.INFO):
            print_summary(summary, labels)
        return summary | {"output": str(run.path)}

    return from_main(write)
