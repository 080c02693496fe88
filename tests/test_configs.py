"""Flags, YAML, and every shipped recipe."""

import json
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import plain
import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file

import ttrl
from ttrl import EvalConfig, TrainConfig, UserError
from ttrl.commands.parsing import from_arguments
from ttrl.commands.plan import MEASURED_RATE, plan_evaluation, plan_training
from ttrl.commands.sources import InMemory
from ttrl.commands.sweep import read_sweep
from ttrl.config import RescoreConfig
from ttrl.data.benchmarks import BENCHMARKS

ROOT = Path(__file__).parents[1]
PAPERS = sorted(
    path for folder in ("exams-v", "architectural-sampling") for path in ROOT.glob(f"configs/{folder}/*.yaml")
)
SWEEPS = [path for path in PAPERS if "grid:" in path.read_text()]


def parse(*words, kind=TrainConfig):
    return kind(**from_arguments(kind, [str(word) for word in words]))


def used(run):
    return json.loads(Path(run, "state.json").read_text())["identity"]["settings"]


def test_every_recipe_parses_and_names_its_command_and_a_benchmark(small):
    runs = [(command, given) for command, runs, _ in map(read_sweep, SWEEPS) for given in runs.values()]
    assert len(runs) == 66
    for command, given in runs:
        assert given["data"] in BENCHMARKS
        given |= {
            "model": small["model"],
            "data": small["data"],
            "paths": "auto",
            "max_pixels": 1024,
            "engine": "transformers",
        }
        given = {name: value for name, value in given.items() if not name.startswith(("subset", "split"))}
        plan = (
            plan_training(given, InMemory())[0] if command == "train" else plan_evaluation(command, given, InMemory())
        )
        assert plan.pool.size == given.get("n", plan.pool.size)
    for path in set(ROOT.glob("configs/**/*.yaml")) - set(ROOT.glob("configs/accelerate/*")):
        assert yaml.safe_load(path.read_text())["command"] in ("train", "eval")
    for shown in ("exams-v/qwen3.5-4b-best", "architectural-sampling/table1-coverage/qwen3-vl-8b-arch"):
        assert parse("--config", f"configs/{shown}.yaml", kind=EvalConfig).data in BENCHMARKS, "from any directory"
    launchers = sorted(ROOT.glob("configs/accelerate/*"))
    assert [load_config_from_file(str(path)).num_machines for path in launchers] == [1, 2]


@pytest.mark.parametrize("name", ["table1-qwen2.5-vl-7b", "table3", "table4", "table5"])
def test_each_kind_of_recipe_runs_on_a_tiny_model(small, checkpoint, name):
    (path,) = (path for path in SWEEPS if path.stem == name)
    brief = {"description_tokens": 3, "step_tokens": 2, "beam_depth": 3, "prm": checkpoint("qwen2.5-vl")}
    settings = small | {"limit": 2} | ({"epochs": 1, "preflight": False} if name == "table5" else brief)
    plain.main("sweep", path, "--output", "sweep", *plain.flags(settings))
    result = json.loads(Path("sweep/comparison.json").read_text())
    assert len(result["arms"]) == len(read_sweep(path, plain.flags(settings))[1]) > 1 and not result["failures"]


def test_the_defaults_and_the_papers_recipe(small):
    def trained(**settings):
        run = ttrl.train(**small | settings, limit=2, preflight=False, guard=False, grpo={"max_steps": 1})["output"]
        names = "ask", "consult", "gradient", "n", "adapt", "epochs", "learning_rate", "lora_dropout"
        return [used(run)[name] for name in names]

    assert trained() == ["names", "blank", "exact", 6, 20, 3, 2 * MEASURED_RATE, 0.0]
    assert trained(config="configs/papers-recipe.yaml") == ["letters", "none", "sampled", 6, 20, 3, 1e-5, 0.05]
    assert trained(ask="letters")[:3] == ["letters", "names,blank", "exact"]
    assert trained(reasoning=True, max_new_tokens=2)[:3] == ["letters", "names,blank", "sampled"]
    settings = used(ttrl.evaluate(**small, limit=2)["output"])
    assert [settings[name] for name in ("ask", "consult", "n", "rotate")] == ["letters", "none", 9, False]


def test_a_saved_config_holds_only_what_was_given(quick):
    ttrl.train(**quick, limit=2, epochs=1, preflight=False, output="run")
    assert yaml.safe_load(Path("run/config.yaml").read_text()).keys() == {*quick, "limit", "epochs", "preflight"}
    assert "# votes: 6" in Path("run/config.yaml").read_text()
    plain.main("train", "--config", "run/config.yaml", "--n", 8, "--output", "more")
    plain.main("train", "--config", "run/config.yaml", "-n", 4, "--rotate", "false", "--output", "fewer")
    assert [(used(run)["votes"], used(run)["balance"]) for run in ("more", "fewer")] == [(8, True), (4, False)]
    for command in ("eval", "predict"):
        plain.main(command, "--config", "run/config.yaml", "--output", command)
        assert used(command)["model"] == quick["model"]

    ttrl.evaluate(**quick, limit=1, method="cot", output="cot")
    plain.main("eval", "--config", "cot/config.yaml", "--method", "sc", "--output", "sc")
    assert (used("sc")["n"], used("sc")["reasoning"]) == (9, False)


@pytest.mark.parametrize(("n", "expected"), [(None, (16, 4, 4)), (3, (3, 1, 3)), (8, (8, 4, 2)), (6, (6, 2, 3))])
def test_describe_makes_as_many_chains_as_were_asked_for(small, n, expected):
    config = plan_evaluation("eval", small | {"method": "describe", "n": n}, InMemory()).config
    assert (config.n, config.descriptions, config.chains) == expected


def test_a_reward_named_by_its_module_is_the_built_in_one(quick):
    for name, reward in {"short": "majority", "long": "ttrl.rewards.functions:majority"}.items():
        ttrl.train(**quick, limit=3, epochs=1, guard=False, base_vote=False, reward=reward, output=name)
    assert plain.adapter_bytes("short") == plain.adapter_bytes("long")


def test_an_adapter_brings_its_model_budget_question_options_and_way_of_asking(small, capsys):
    Path("data/questions.jsonl").unlink()
    task = {"question": "Which?", "choices": ["cat", "water_lily"]}
    ttrl.train(**small | task | {"data": "data"}, limit=3, epochs=1, preflight=False, output="run")
    with pytest.raises(UserError, match="Say what to run the adapter on"):
        ttrl.evaluate(adapter="run")
    Path("run/adapter").rename("shipped")
    ttrl.evaluate(adapter="shipped", data="data", limit=2, wandb="off", output="same")
    expected = task | {"model": small["model"], "max_pixels": 1024, "ask": "names"}
    assert expected.items() <= used("same").items()
    ttrl.evaluate(
        adapter="shipped", data="data", limit=2, wandb="off", choices=["ant", "bee"], ask="letters", output="other"
    )
    assert (expected | {"choices": ["ant", "bee"], "ask": "letters"}).items() <= used("other").items()
    summary = ttrl.evaluate(adapter="shipped", data="demo", limit=1, n=1, wandb="off")
    assert summary["verdict"].startswith("This is the demo")


def test_help_is_quick_grouped_and_opens_with_an_example():
    script = (
        "import sys, contextlib; from ttrl.commands.cli import main\n"
        "for words in ('train --help', 'predict -h', 'rescore --help', 'sweep --help', '--help', '--version'):\n"
        "    with contextlib.suppress(SystemExit): main(words.split())\n"
        "assert 'torch' not in sys.modules"
    )
    text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert text.startswith("Example:\n  ttrl train") and re.search(r"^ttrl \d+\.\d+", text, re.MULTILINE)
    assert "\nThe model:\n" in text and re.search(r"--learning_rate \w+\s+Default: the paper", text)
    assert all(f"  --{one.name} " in text for kind in (TrainConfig, EvalConfig, RescoreConfig) for one in fields(kind))


def test_later_files_and_flags_win():
    Path("a.yaml").write_text("epochs: 5\nadapt: 7\nseed: 1\ngrpo:\n  learning_rate: 2e-5\n  beta: 0.1\n")
    Path("b.yaml").write_text("\ufeffadapt: 8\ngrpo: {beta: 0.2}\n")
    config = parse("--seed", 2, "--config", "a.yaml", "--config", "b.yaml", "--grpo.warmup-steps=3")
    assert (config.epochs, config.adapt, config.seed, config.learning_rate) == (5, 8, 2, 2e-5)
    assert config.grpo == {"beta": 0.2, "warmup_steps": 3}
    Path("c.yaml").write_text("grpo: {num_generations: 4}\n")
    assert parse("--config", "c.yaml", "--n", 8).n == 8 and parse("--resume", "--guard", "false").resume


def test_what_yaml_would_respell_stays_as_typed():
    Path("a.yaml").write_text("choices: [yes, no, 007]\npaths: 6:8\nquestion: 1.50\nwandb: off\n")
    config = parse("--config", "a.yaml")
    assert (config.choices, config.paths, config.question, config.wandb) == (["yes", "no", "007"], "6:8", "1.50", "off")
    for words in (["yes,no,007"], ["yes", "no", "007"], ["[yes, no, 007]"], ['["yes", "no", "007"]']):
        assert parse("--choices", *words).choices == ["yes", "no", "007"]
    for text in ("Cat or dog: which?", "[1]", "${HOME} #1", "- why?", "yes"):
        assert parse("--question", text).question == text
    assert parse("--vllm_args", "--enforce-eager").vllm_args == "--enforce-eager"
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
        ("train --n 8 --grpo.num_generations 4", "are one setting"),
        ("train --gradient exact --reward format", "answer_only"),
        ("train --consult neighbors", "'neighbors' is unknown. Use names, caption"),
        ("eval --method cot --n 4", "gives one reply"),
        ("eval --method describe --n 3 --chains 4", "--n cannot be 3"),
        ("eval --method cot --reasoning false", "always reasons"),
        ("eval --ask names --reasoning", "needs written replies"),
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
    Path("a.yaml").write_text("limit:\nseed:\n")
    with pytest.raises(UserError, match="seed needs a value"):
        parse("--config", "a.yaml")


def test_the_docs_name_only_flags_that_exist():
    known = {field.name for kind in (TrainConfig, EvalConfig, RescoreConfig) for field in fields(kind)}
    known |= {"config", "help", "json", "version"}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        # Other programs' flags are on the lines that name those programs, or in the tables of results.
        lines = (
            line
            for line in page.read_text().splitlines()
            if not re.search(r"benchmarks/|vllm serve|torchrun|--config_file|--machine_rank", line)
        )
        assert set(re.findall(r"(?<![\w-])--([a-z_]+)(?![\w-])", "\n".join(lines))) <= known, page
