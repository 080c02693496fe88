"""The direction of imports, and what an editor sees of the package."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import ttrl

ROOT = Path(ttrl.__file__).parent
LAYERS = ["answers", "data", "models", "rollouts", "rewards", "training eval", "runs", "report", "commands"]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages.split()}


def imports():
    """Each package of the source, with a module that it imports and the names taken from it."""
    for file in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            package = file.relative_to(ROOT).parts[0]
            if isinstance(node, ast.ImportFrom):
                yield package, node.module, {one.name for one in node.names}
            elif isinstance(node, ast.Import):
                yield from ((package, one.name, set()) for one in node.names)


def test_imports_point_one_way():
    pairs = {(package, module.split(".")[1]) for package, module, _ in imports() if module.startswith("ttrl.")}
    between = {(user, used) for user, used in pairs if user != used and {user, used} <= DEPTH.keys()}
    assert ("training", "rewards") in between and not [pair for pair in between if DEPTH[pair[0]] <= DEPTH[pair[1]]]


def test_nothing_that_samples_rewards_or_trains_can_name_the_answer_key():
    for package, module, names in imports():
        if package in ("models", "rollouts", "rewards", "training", "eval"):
            assert not module.startswith(("ttrl.data.scoring", "ttrl.data.load", "ttrl.data.formats")), package
            assert not names & {"Gold", "AnswerKey", "QuestionSet"}, package


def test_the_source_mocks_nothing():
    assert not [package for package, module, _ in imports() if module.startswith(("unittest", "mock"))]


def test_a_type_checker_knows_the_settings(monkeypatch):
    Path("mine.py").write_text(
        "from pathlib import Path\nimport ttrl\n"
        "ttrl.predict(data=[Path('a.png')], choices=('cat', 'dog'), output=Path('run'), quiet=True)[0].confidence\n"
        "ttrl.train('recipe.yaml', epochs=2)['verdict']\n"
        "ttrl.train(epoch=2)\n"
        "ttrl.evaluate(rollouts='layers')\n"
    )
    monkeypatch.setenv("MYPYPATH", str(ROOT.parent))
    Path("mypy.ini").write_text("[mypy]\nfollow_imports = silent\nno_site_packages = true\n")
    printed = subprocess.run([sys.executable, "-m", "mypy", "mine.py"], capture_output=True, text=True).stdout
    assert re.findall(r"^mine.py:(\d): error", printed, re.MULTILINE) == ["5", "6"], printed
    assert "lora_rank" in inspect.signature(ttrl.train).parameters and (ROOT / "py.typed").exists()
