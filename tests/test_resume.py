"""Kills, interrupts, a full disk, two processes and W&B, all with real processes."""

import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import plain
import pytest
from conftest import read_lines, save_noise, write_lines

import ttrl
from ttrl.runs.folder import RunFolder
from ttrl.training import guard

# A reward and a reader that signal their own process at the call which the file `fuse` names.
FUSE = """
import os, pathlib
from ttrl import extract_answer
from ttrl.rewards.functions import majority
calls = {"reward": 0, "reader": 0}

def tick(kind):
    calls[kind] += 1
    fuse = pathlib.Path("fuse")
    if fuse.exists() and fuse.read_text().split()[:2] == [kind, str(calls[kind])]:
        os.kill(os.getpid(), int(fuse.read_text().split()[2]))

def reward(question, rollouts):
    tick("reward")
    return majority(question, rollouts)

def reader(text, choices, kind):
    tick("reader")
    return extract_answer(text, choices, kind)
"""


@pytest.fixture
def training(quick):
    Path("fused.py").write_text(FUSE)
    return quick | {"adapt": 4, "limit": 8, "epochs": 2, "check_every": 2, "batch_size": 2, "threads": 1}


def records(run):
    summary = json.loads(Path(run, "summary.json").read_text())
    files = [path.read_bytes() for path in sorted(Path(run).glob("*.jsonl"))]
    return files, summary | {"seconds": None, "preflight": None}


def test_a_killed_and_interrupted_training_run_ends_as_an_unbroken_one(training):
    settings = training | {
        "reward": "fused.py:reward",
        "rollouts": "arch",
        "rotate": False,
        "balance": True,
        "adapt": 7,
    }
    ttrl.train(**settings, output="whole")
    Path("fuse").write_text(f"reward 14 {signal.SIGKILL.value}")  # 8 pools of preflight, then the sixth step
    plain.run_command("train", *plain.flags(settings | {"wandb": "offline"}), "--output", "run", expect=-signal.SIGKILL)
    assert json.loads(Path("run/state.json").read_text())["notes"]["checkpoint"] == "checkpoint-4"
    Path("fuse").write_text(f"reward 6 {signal.SIGINT.value}")
    again = "train", "--output", "run", "--resume", "--reward", "fused.py:reward"
    assert "--resume --reward ..." in plain.run_command(*again, expect=130).stderr
    Path("fuse").unlink()
    plain.run_command(*again, stdin=subprocess.DEVNULL)
    assert plain.adapter_bytes("run") == plain.adapter_bytes("whole")
    assert records("run") == records("whole")
    logs = list(Path("run").glob("wandb/offline-run-*/*.wandb"))
    assert len(logs) == 3 and len({log.name for log in logs}) == 1, "each attempt continues one W&B run"
    logged = b"".join(log.read_bytes() for log in logs)
    keys = ["train/reward", "train/agreement", "train/unreadable", "train/kl", "after/greedy", "table/completions"]
    assert [key for key in keys if key.encode() not in logged] == []


@pytest.mark.parametrize(
    "way", [{}, {"ask": "names", "consult": "auto", "revote": True}, {"consult": "auto", "gradient": "sampled"}]
)
def test_a_failure_at_any_write_of_the_state_loses_nothing(training, monkeypatch, way):
    """Stops just before each commit in turn, when files have been written that the state does not know of."""
    settings = training | {"adapt": 3, "limit": 4, "epochs": 2} | way
    ttrl.train(**settings, output="whole")
    commit, allowance = RunFolder.commit, iter(())

    def failing(run, **notes):
        is_progress = any(getattr(run.progress, name) != value for name, value in notes.items())
        if is_progress and not next(allowance, False):
            raise KeyboardInterrupt
        commit(run, **notes)

    monkeypatch.setattr(RunFolder, "commit", failing)
    stops = 0
    while not Path("run/summary.json").exists():
        allowance = iter([True])
        try:
            ttrl.train(**settings, output="run", resume=Path("run").exists())
        except KeyboardInterrupt:
            stops += 1
    assert stops >= 6
    assert plain.adapter_bytes("run") == plain.adapter_bytes("whole") and records("run") == records("whole")


def test_the_guard_falls_back_past_a_doubtful_check_also_after_a_resume(training, monkeypatch):
    def probes(*letter_shares):
        shares = iter(letter_shares)

        def probe(*_):
            if (share := next(shares, None)) is None:
                raise KeyboardInterrupt
            return guard.Vitals(20, 20, 0.0, 0.3, share, 0.9)

        monkeypatch.setattr("ttrl.training.learn.probe", probe)

    probes(0.3, 0.33, 0.4)
    with pytest.raises(KeyboardInterrupt):
        ttrl.train(**training, output="run")
    probes(0.6)
    outcome = ttrl.train(**training, output="run", resume=True)["training"]
    assert (outcome["steps"], outcome["kept_step"]) == (6, 2)
    probes(0, 0)
    ttrl.train(**training, guard=False, grpo={"max_steps": 2}, output="cut")
    assert plain.adapter_bytes("run") == plain.adapter_bytes("cut")


def test_a_killed_evaluation_ends_as_an_unbroken_one(training, quick):
    settings = quick | {
        "reader": "fused.py:reader",
        "batch_size": 2,
        "rollouts": "arch",
        "paths": "paper",
        "threads": 1,
    }
    ttrl.evaluate(**settings, output="whole")
    Path("fuse").write_text(f"reader 50 {signal.SIGKILL.value}")
    plain.run_command("eval", *plain.flags(settings), "--output", "run", expect=-signal.SIGKILL)
    assert len(read_lines("run/rollouts.jsonl")) == 36
    with Path("run/rollouts.jsonl").open("a") as file:
        file.write('{"question_id": "q4", "te')
    Path("fuse").unlink()
    plain.main("eval", "--output", "run", "--resume", "--reader", "fused.py:reader")
    assert records("run") == records("whole")


def test_a_run_that_cannot_write_says_so_and_resumes(training):
    ttrl.train(**training, output="whole")

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))  # less than a checkpoint

    done = plain.run_command("train", *plain.flags(training), "--output", "run", expect=1, preexec_fn=small_disk)
    assert "Free some space" in done.stderr and "Traceback" not in done.stderr
    plain.main("train", "--output", "run", "--resume", "true")
    assert plain.adapter_bytes("run") == plain.adapter_bytes("whole") and records("run") == records("whole")


def test_a_used_folder_and_a_changed_resume_are_refused_and_nothing_is_touched(quick):
    ttrl.evaluate(**quick, n=2, output="run")
    before = records("run")

    def refused(message, run=ttrl.evaluate, **settings):
        with pytest.raises(ttrl.UserError, match=message):
            run(**quick | {"n": 2, "output": "run", "resume": True} | settings)

    refused("already used", resume=False)
    refused("temperature was 0.6 and is now 0.9", temperature=0.9)
    refused("it was a `ttrl eval` run", ttrl.train)
    refused("already used", output="data", resume=False)
    refused("no run to resume", output="mistyped")
    save_noise(Path("data/3.png"), seed=99)
    refused("the data's images changed")
    write_lines(quick["data"], [row | {"question": "Which?"} for row in read_lines(quick["data"])])
    refused("the data's questions changed")
    assert records("run") == before


def test_two_runs_cannot_share_a_folder(training, quick):
    Path("fuse").write_text(f"reader 1 {signal.SIGSTOP.value}")
    settings = quick | {"reader": "fused.py:reader", "output": "run", "limit": 2}
    first = subprocess.Popen(plain.command("eval", *plain.flags(settings)))
    try:
        assert os.WIFSTOPPED(os.waitpid(first.pid, os.WUNTRACED)[1])
        Path("fuse").unlink()
        with pytest.raises(ttrl.UserError, match="Another run is using"):
            ttrl.evaluate(**settings, resume=True)
    finally:
        first.kill()
        first.wait()
    assert ttrl.evaluate(**settings, resume=True)["questions"] == 2


def test_online_tracking_without_a_key_is_refused_rather_than_prompted(quick, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("HOME", "NETRC", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "nobody"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    with pytest.raises(ttrl.UserError, match="needs a key"):
        ttrl.evaluate(**quick | {"wandb": "online"})
