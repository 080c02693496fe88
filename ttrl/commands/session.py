"""What every run starts with: checked data and prompts, and a locked folder. No weights are loaded here."""

import contextlib
import json
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import transformers

from ttrl.batches import Batches
from ttrl.commands.claim import claimed
from ttrl.commands.derive import wording_of
from ttrl.commands.engines import Engines, is_local, prompter_of
from ttrl.commands.sources import Start, load_data
from ttrl.config import EvalConfig, RunConfig
from ttrl.data.cells import some_of
from ttrl.data.load import read_digests
from ttrl.data.types import Question, QuestionSet
from ttrl.errors import UserError
from ttrl.journal import Journal
from ttrl.models import digests
from ttrl.models.adapter_folder import find_adapter
from ttrl.models.adapters import check_base, digest_of
from ttrl.models.held import Held
from ttrl.models.load import resolve_dtype
from ttrl.models.prompts import Prompter
from ttrl.plugins import find_part
from ttrl.processes import bound_kernel_cache, from_main, use_threads, world
from ttrl.rollouts import screen
from ttrl.rollouts.checked import CheckedEngine, Ledger
from ttrl.rollouts.paths import STANDARD, LayerPath, check_depth, parse_paths
from ttrl.rollouts.policy import Policy
from ttrl.rollouts.pools import Pool
from ttrl.rollouts.types import Engine, Sampling
from ttrl.rollouts.wording import spoken
from ttrl.runs import files, records, tracking, trust
from ttrl.runs.folder import RunFolder, new_folder, progress_bar, refuse_if_used
from ttrl.runs.state import Identity, read_state
from ttrl.seeds import derive_seed

Config = TypeVar("Config", bound=RunConfig)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InMemory:
    """What a Python caller handed over."""

    data: Any = None
    model: Held | None = None
    processor: Any = None


@dataclass(frozen=True)
class Session(Generic[Config]):
    config: Config
    data: QuestionSet
    prompter: Prompter
    adapter: Path | None
    held: Held | None
    journal: Journal
    ledger: Ledger

    def engines(self, stack: contextlib.ExitStack) -> Engines:
        return Engines(stack, self.config, self.prompter, self.journal.path, self.held)

    def policy(self, engine: Engine, closed: bool) -> Policy:
        reader = find_part(self.config.reader, "--reader") if self.config.reader else None
        return Policy(CheckedEngine(engine, self.ledger), wording_of(self.config, closed), self.config.seed, reader)

    @property
    def batches(self) -> Batches:
        is_cpu_bound = world().device.type == "cpu" and is_local(self.config)
        return Batches(self.journal, self.config.batch_size or (8 if is_cpu_bound else 64), self.ledger.lost)

    def pool(self, policy: Policy, size: int, questions: Sequence[Question]) -> Pool:
        config = self.config
        sampling = Sampling(config.temperature or 0.0, config.top_k, config.top_p)
        return Pool(size, self._paths(policy, size, questions), sampling, bool(config.rotate))

    def _paths(self, policy: Policy, size: int, questions: Sequence[Question]) -> list[LayerPath]:
        config, journal = self.config, self.journal
        if config.rollouts == "temperature":
            return [STANDARD]
        if config.paths != "auto":
            return parse_paths(config.paths, config.reuse, config.tokens)
        if not (found := journal.progress.screen):
            logger.info("Screening layer paths.")
            with journal.timing("screen"):
                sample = sorted(questions, key=lambda question: derive_seed(config.seed, "screen", question.id))
                candidates = screen.candidates(self.prompter.layer_count, config.reuse, config.tokens)
                kept, trials = screen.screen(policy, sample, candidates, size - 1)
            self.ledger.by_question.clear()
            found = {"kept": [str(path) for path in kept], "trials": [trial.to_row() for trial in trials]}
            journal.commit(screen=found)
        logger.info("Layer paths: %s%s", ", ".join(found["kept"]), "" if found["kept"][1:] else " (no other passed)")
        return parse_paths(found["kept"], config.reuse, config.tokens)


@contextlib.contextmanager
def open_session(
    start: Start[Config],
    command: Any,
    memory: InMemory,
    fit: Callable[[Config, QuestionSet, Prompter], Config],
    more_data: Callable[[Config, QuestionSet], QuestionSet] = lambda _, data: data,
    needs_folder: bool = True,
) -> Iterator[Session[Config]]:
    """`fit` derives the settings that depend on the data and the model."""
    config, held = start.config, memory.model
    use_threads(config.threads)
    bound_kernel_cache()
    transformers.logging.disable_progress_bar()
    default = f"runs/{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path(config.output).expanduser() if config.output else from_main(lambda: new_folder(default))
    from_main(lambda: refuse_if_used(path, config.resume))
    from_main(lambda: tracking.check_login(config.wandb if needs_folder and config.wandb else "off"))
    if config.reader:
        find_part(config.reader, "--reader")
    config, data = load_data(config, start.task, memory.data, tolerant=config.resume or command == "predict")
    data = more_data(config, data)
    if needs_folder:
        read_digests(data)
    if config.resume:
        data = records.as_resumed(data, path, read_state(path).notes.lost)
    if len(data.unreadable) == len(data.questions):
        raise UserError(f"None of the images can be read: {next(iter(data.unreadable.values()))}.")
    logger.info("%s%s", "This is the demo, on generated shapes. " * (config.data == "demo"), data.description)
    adapter = find_adapter(config.adapter) if config.adapter else None
    if adapter:
        check_base(adapter, config.model)
    prompter = prompter_of(config, held, memory.processor, adapter)
    config = fit(_with_precision(config, held, adapter), data, prompter)
    if config.paths != "auto":
        check_depth(parse_paths(config.paths), prompter.layer_count)
    wording = wording_of(config)
    prompter.check((q.id, wording.chat(q)) for q in data.questions if q.id not in data.unreadable)
    if first := next((question for question in data.questions if question.choices), None):
        names = list(map(spoken, first.choices)) if wording.by_name(first) else first.choices
        logger.info("Options are asked by %s: %s.", config.ask, some_of([repr(name[:80]) for name in names], 8))

    with contextlib.ExitStack() as stack:
        if needs_folder:
            inputs = records.fingerprints(data) | {"adapter's weights": digest_of(adapter) if adapter else ""}
            inputs["model's weights"] = held.digest if held else digests.of_checkpoint(config.model, prompter.config)
            inputs["PRM's weights"] = digests.of_checkpoint(config.prm) if isinstance(config, EvalConfig) else ""
            inputs |= {"number of processes": str(world().num_processes)} if command == "train" else {}  # sizes a step
            journal: Journal = _open_folder(stack, path, identity_of(command, config, start.stated, inputs), config)
        else:
            journal = Journal(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            journal.meter = partial(progress_bar, shown=world().is_main_process)  # type: ignore[method-assign,assignment]
        ledger = Ledger()
        ledger.lost.update(data.unreadable)
        is_done = journal.progress.sampled and journal.progress.lost.keys() <= data.unreadable.keys()
        journal.commit(layers=prompter.layer_count, benchmark=data.benchmark, sampled=is_done)
        if not is_done and isinstance(journal, RunFolder):  # also on a resume: the images may have moved
            journal.write(files.QUESTIONS, files.json_lines(records.stored_question_rows(data)))
        yield Session(config, data, prompter, adapter, held, journal, ledger)


def _with_precision(config: Config, held: Held | None, adapter: Path | None) -> Config:
    if not held:
        return replace(config, dtype=resolve_dtype(config.dtype, world().device))  # type: ignore[arg-type]
    dtype = str(held.module.dtype).removeprefix("torch.")
    if config.dtype not in ("auto", dtype) or config.quantize or not is_local(config):
        raise UserError("A loaded model is used as it is, so dtype, quantize and engine cannot change it.")
    if adapter and held.has_adapter:
        raise UserError("The loaded model has an adapter already, so it cannot take adapter= too.")
    return replace(config, dtype=dtype if dtype in ("float32", "bfloat16") else "auto")  # type: ignore[arg-type]


def identity_of(command: Any, config: RunConfig, stated: Any, inputs: dict[str, str]) -> Identity:
    settings = {name: value for name, value in asdict(config).items() if name not in ("output", "resume")}
    given = [name for name in settings if name in stated]
    return Identity(command, json.loads(json.dumps(trust.without_secrets(settings))), given, inputs)


def _open_folder(stack: contextlib.ExitStack, path: Path, identity: Identity, config: RunConfig) -> RunFolder:
    run = stack.enter_context(claimed(path, identity, config.resume))
    logger.info("Run folder: %s", path)
    stack.enter_context(tracking.tracked(run, config.wandb or "off"))
    return run
