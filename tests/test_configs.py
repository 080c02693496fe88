"""Flags, YAML, and every shipped recipe."""

import re
from dataclasses import fields, replace
from pathlib import Path

import plain
import pytest
from accelerate.commands.config.config_args import load_config_from_file

import ttrl
from ttrl import EvalConfig, TrainConfig, UserError
from ttrl.commands.parsing import from_arguments
from ttrl.commands.rescore import RescoreConfig
from ttrl.commands.resolve import resolve_evaluation, resolve_training
from ttrl.data.benchmarks import BENCHMARKS

ROOT = Path(__file__).parents[1]
RECIPES = sorted(path for path in ROOT.glob("configs/**/*.yaml") if path.parent.name != "accelerate")


def parse(*words, kind=TrainConfig):
    return from_arguments(kind, "test", [str(word) for word in words])


def recipe(path):
    if "training" in path.parent.name:
        return resolve_training(parse("--config", path))
    return resolve_evaluation(parse("--config", path, kind=EvalConfig))


def test_every_recipe_parses_and_names_a_benchmark():
    assert len(RECIPES) == 52
    assert all(recipe(path).data in BENCHMARKS for path in RECIPES)
    launchers = sorted(ROOT.glob("configs/accelerate/*"))
    assert [load_config_from_file(str(path)).num_machines for path in launchers] == [1, 2]


@pytest.mark.parametrize(
    "path",
    [
        p
        for p in RECIPES
        if re.search("exams-v/qwen2.5|best|table[34]|table5.*2b|1-coverage/qwen3-vl-2b|arch-0.0", str(p))
    ],
    ids=lambda path: path.stem,
)
def test_each_kind_of_recipe_runs_on_a_tiny_model(quick, checkpoint, path):
    config = replace(recipe(path), **quick, limit=2)
    if isinstance(config, TrainConfig):
        assert ttrl.train(config, epochs=1, preflight=False)["training"]["steps"] == 2
        return
    small = {"description_tokens": 3, "step_tokens": 2, "beam_depth": 3, "prm": checkpoint("qwen2.5-vl")}
    summary = ttrl.evaluate(config, **small)
    assert summary["questions"] == 2 and summary["cost"]["calls"] >= config.n
    assert ("greedy" if config.n == 1 else "majority") in summary["metrics"]


def test_the_defaults_are_the_recipes():
    training, evaluation = resolve_training(parse()), resolve_evaluation(parse(kind=EvalConfig))
    assert (training.n, training.rotate, training.adapt, training.epochs, training.temperature) == (6, True, 20, 3, 0.6)
    assert (evaluation.n, evaluation.rotate, evaluation.paths, evaluation.wandb) == (9, False, "auto", "offline")


def test_later_files_and_flags_win():
    Path("a.yaml").write_text("epochs: 5\nadapt: 7\nseed: 1\ngrpo:\n  learning_rate: 2e-5\n  beta: 0.1\n")
    Path("b.yaml").write_text("\ufeffadapt: 8\ngrpo: {beta: 0.2}\n")
    config = parse("--seed", 2, "--config", "a.yaml", "--config", "b.yaml", "--grpo.warmup-steps=3")
    assert (config.epochs, config.adapt, config.seed) == (5, 8, 2)
    assert config.grpo == {"learning_rate": 2e-5, "beta": 0.2, "warmup_steps": 3}


def test_what_yaml_would_respell_stays_as_typed():
    Path("a.yaml").write_text("choices: [yes, no, 007]\npaths: 6:8\nquestion: 1.50\nwandb: off\n")
    config = parse("--config", "a.yaml")
    assert (config.choices, config.paths, config.question, config.wandb) == (["yes", "no", "007"], "6:8", "1.50", "off")
    for words in (["yes,no,007"], ["yes", "no", "007"], ["[yes, no, 007]"], ['["yes", "no", "007"]']):
        assert parse("--choices", *words).choices == ["yes", "no", "007"]
    for text in ("Cat or dog: which?", "[1]", "${HOME} #1", "- why?", "yes"):
        assert parse("--question", text).question == text
    assert parse("--paths", "6:8").paths == "6:8" and parse("--output", "2026").output == "2026"
    assert parse("--columns.question", "Text").columns == {"question": "Text"}


@pytest.mark.parametrize(
    "text",
    ["epoch: 3", "epochs: three", "rotate: flase", "grpo: {learning_rte: 1}", "grpo: {beta: high}", "[1]", "a: ["],
)
def test_an_unknown_key_or_a_wrong_type_is_an_error(text):
    Path("a.yaml").write_text(text)
    with pytest.raises(UserError, match="a.yaml"):
        parse("--config", "a.yaml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --epoch 3", "--epoch"),
        ("train --n 1", "at least 2"),
        ("train --paths paper", "add --rollouts arch"),
        ("train --rollouts arch --engine vllm", "one KV cache"),
        ("train --rollouts arch --paths 7:9", "does not fit a model of 8 layers"),
        ("train --reward best", "majority, frequency"),
        ("train --grpo.use_vllm true", "--engine vllm"),
        ("eval --k 10", "more than the 9"),
        ("eval --method cot --rollouts arch", "no pool to vary"),
        ("eval --resume true", "needs --output"),
        ("eval --data nothing.jsonl", "is not a file"),
    ],
)
def test_settings_that_cannot_work_are_refused_early(quick, capsys, words, message):
    command, *rest = words.split()
    with pytest.raises(SystemExit):
        plain.main(command, *plain.flags(quick), *rest)
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_a_setting_left_blank_is_an_error_unless_it_is_optional():
    Path("a.yaml").write_text("limit:\nepochs:\n")
    with pytest.raises(UserError, match="epochs needs a value"):
        parse("--config", "a.yaml")


def test_the_docs_name_only_flags_that_exist():
    known = {field.name for kind in (TrainConfig, EvalConfig, RescoreConfig) for field in fields(kind)}
    known |= {"config", "help", "json"}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        # Other programs' flags are on the lines that name those programs, or in the tables of results.
        lines = (
            line
            for line in page.read_text().splitlines()
            if not re.search(r"benchmarks/|vllm serve|torchrun|--config_file|--machine_rank", line)
        )
        assert set(re.findall(r"(?<![\w-])--([a-z_]+)", "\n".join(lines))) <= known, page
