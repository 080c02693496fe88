"""What every run starts with: checked data and prompts, and a locked folder. No weights are loaded here."""

import contextlib
import errno
import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from tqdm import tqdm

from ttrl.config import RunConfig, TrainConfig
from ttrl.data.load import load_questions
from ttrl.data.types import Question, QuestionSet
from ttrl.errors import UserError
from ttrl.models.adapters import check_base, digest_of, find_adapter
from ttrl.models.load import load_prompter, resolve_dtype
from ttrl.models.prompts import Prompter
from ttrl.plugins import load_plugin
from ttrl.processes import from_main, spread, use_threads, world
from ttrl.rollouts import screen
from ttrl.rollouts.paths import STANDARD, LayerPath, check_depth, parse_paths
from ttrl.rollouts.pools import Pool
from ttrl.rollouts.sampler import Sampler
from ttrl.rollouts.types import Engine, Sampling
from ttrl.rollouts.wording import Wording
from ttrl.runs import folder, records, tracking
from ttrl.runs.folder import RunFolder
from ttrl.seeds import derive_seed

Config = TypeVar("Config", bound=RunConfig)
Rows = dict[str, list[dict[str, Any]]]  # by file name

logger = logging.getLogger(__name__)


@dataclass
class Session(Generic[Config]):
    config: Config
    data: QuestionSet
    prompter: Prompter
    adapter: Path | None
    run: RunFolder

    def sampler(self, engine: Engine) -> Sampler:
        reader = load_plugin(self.config.reader, "--reader") if self.config.reader else None
        return Sampler(engine, wording_of(self.config), self.config.seed, reader)

    def pool(self, engine: Engine, size: int, questions: Sequence[Question]) -> Pool:
        config = self.config
        sampling = Sampling(config.temperature, config.top_k, config.top_p)
        return Pool(size, self._paths(engine, size, questions), sampling, bool(config.rotate))

    def _paths(self, engine: Engine, size: int, questions: Sequence[Question]) -> list[LayerPath]:
        config = self.config
        if config.rollouts == "temperature":
            return [STANDARD]
        if config.paths != "auto":
            return parse_paths(config.paths, config.reuse, config.tokens)
        if "screen" not in self.run.notes:
            with self.run.timing("screen"):
                sample = sorted(questions, key=lambda question: derive_seed(config.seed, "screen", question.id))
                candidates = screen.candidates(self.prompter.layer_count, config.reuse, config.tokens)
                kept, trials = screen.screen(self.sampler(engine), sample, candidates, size - 1)
            self.run.commit(screen={"kept": [str(path) for path in kept], "trials": [t.to_row() for t in trials]})
        names = self.run.notes["screen"]["kept"]
        logger.info("Layer paths: %s%s", ", ".join(names), "" if names[1:] else " (no other passed the screen)")
        return parse_paths(names, config.reuse, config.tokens)

    def score_in_batches(self, questions: Sequence[Question], work: Callable[[Sequence[Question]], Rows]) -> None:
        """Share each batch among the processes, and save it before the next. A resumed run skips what was saved."""
        is_cpu_bound = world().device.type == "cpu" and self.config.engine == "transformers"
        size = (self.config.batch_size or (8 if is_cpu_bound else 64)) * world().num_processes
        done = self.run.notes.get("scored", 0)
        bar = tqdm(desc="Scoring", total=len(questions), initial=done, unit="question", disable=not self.run.is_writer)
        with bar, self.run.timing("rollouts"):
            for start in range(done, len(questions), size):
                batch = questions[start : start + size]
                results = spread(lambda share: [work(share)], batch)
                for name in results[0]:
                    self.run.append(name, (row for result in results for row in result[name]))
                self.run.commit(scored=start + len(batch))
                bar.update(len(batch))
        if self.run.is_writer:
            self.run.write(folder.THUMBNAILS, folder.json_lines(records.thumbnail_rows(questions)))
        self.run.commit(sampled=True)


def wording_of(config: RunConfig) -> Wording:
    return Wording(bool(config.reasoning), config.max_new_tokens, prefill=not config.thinking)


def prompter_of(config: RunConfig) -> Prompter:
    limits = {"max_pixels": config.max_pixels, "max_prompt_tokens": config.max_prompt_tokens}
    return load_prompter(config.model, thinking=config.thinking, **limits)


def settings_of(config: RunConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name not in ("output", "resume")}


def new_folder(stem: str) -> Path:
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 10_000))
    return next(path for path in map(Path, names) if not path.exists())


@contextlib.contextmanager
def open_session(config: Config, command: str, check: Callable[[QuestionSet], None]) -> Iterator[Session[Config]]:
    use_threads(config.threads)
    default = f"runs/{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path(config.output).expanduser() if config.output else from_main(lambda: new_folder(default))
    from_main(lambda: folder.refuse_if_used(path, config.resume))
    from_main(lambda: tracking.check_login(config.wandb or "off"))
    if config.reader:
        load_plugin(config.reader, "--reader")
    data = load_questions(config)
    check(data)
    adapter = find_adapter(config.adapter) if config.adapter else None
    if adapter:
        check_base(adapter, config.model)
    prompter = prompter_of(config)
    config = replace(
        config,
        reasoning=data.needs_reasoning if config.reasoning is None else config.reasoning,
        dtype=resolve_dtype(config.dtype, world().device),  # type: ignore[arg-type]
    )
    if config.paths != "auto":
        check_depth(parse_paths(config.paths), prompter.layer_count)
    prompter.check((question.id, wording_of(config).chat(question)) for question in data.questions)

    inputs = records.fingerprints(data) | {"adapter's weights": digest_of(adapter) if adapter else ""}
    if isinstance(config, TrainConfig):  # it sets how many questions make a step
        inputs["number of processes"] = str(world().num_processes)
    identity = {"command": command, "settings": settings_of(config), "inputs": inputs}
    with claimed(path, json.loads(json.dumps(identity)), config.resume) as run:
        if run.is_writer and "layers" not in run.notes:
            run.write(folder.QUESTIONS, folder.json_lines(records.stored_question_rows(data)))
        run.commit(layers=prompter.layer_count, benchmark=data.benchmark)
        logger.info("Run folder: %s", path)
        with tracking.tracked(run, config.wandb or "off"):
            yield Session(config, data, prompter, adapter, run)


@contextlib.contextmanager
def claimed(path: Path, identity: dict[str, Any], resume: bool) -> Iterator[RunFolder]:
    """Hold the folder, and say how to go on if the run is cut short."""
    owned = RunFolder.claim(path, identity, resume) if world().is_main_process else None
    state = from_main(lambda: owned.state if owned else {})
    run = owned or RunFolder(path, state)
    advice = f"Continue with: ttrl {identity['command']} --output {path} --resume true"
    try:
        yield run
    except UserError as error:
        if run.holds_work:
            raise UserError(f"{error}\nWhat was done is saved. {advice}") from error
        run.discard()
        raise
    except KeyboardInterrupt:
        logger.warning("Interrupted. %s", advice)
        raise
    except Exception as error:
        if not _is_disk_full(error):
            raise
        raise UserError(f"Could not write to {path} ({error}). Free some space. {advice}") from error
    finally:
        run.release()


def _is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # safetensors and torch.save raise errors of their own.
    return any(
        sign in str(error) for sign in ("No space left", "File too large", "file write failed", "unexpected pos")
    )
