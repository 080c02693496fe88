"""A run folder is safe to send, and safe to receive."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import plain
import pytest
from test_vllm import flaky_server

import ttrl
from ttrl import UserError
from ttrl.rollouts import vllm
from ttrl.runs import tracking, trust


def edit_state(change):
    state = json.loads(Path("run/state.json").read_text())
    change(state)
    Path("run/state.json").write_text(json.dumps(state))


def test_no_password_or_key_is_written_or_printed(quick, capfd, monkeypatch):
    monkeypatch.setattr(vllm, "RETRY_DELAYS", ())
    with flaky_server(quick["model"], [200]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        secret = {"vllm_url": f"http://me:hunter2@127.0.0.1:{server.server_port}", "vllm_args": "--api-key sk-hunter2"}
        settings = quick | secret | {"engine": "vllm", "n": 1, "batch_size": 1, "limit": 2, "repair": "none"}
        words = "eval", *plain.flags(settings | {"wandb": "offline", "output": "run"})
        monkeypatch.setattr("sys.argv", ["ttrl", *words])
        with pytest.raises(SystemExit):
            plain.main(*words)
        server.statuses = iter([200])
        plain.main("eval", "--output", "run", "--resume", *plain.flags(secret))
        server.shutdown()
    printed = "".join(capfd.readouterr())
    assert "failed on /v1/chat" in printed and "hunter2" not in printed
    assert [path for path in Path("run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


@pytest.mark.parametrize("url", ["http://a:p%40@ss@host:1/v1", "a:p@ss@host", "http://host/v1?key=ss"])
def test_every_secret_part_of_an_address_is_hidden(url):
    hidden = trust.without_secrets({"vllm_url": url, "vllm_args": '--hf-token=ss --x \'{"key": "ss"}\''})
    assert "ss" not in str(hidden.values()) and "host" in hidden["vllm_url"]


@pytest.mark.parametrize(
    "stored",
    [
        {"reader": "marks.py:read"},
        {"selector": "marks.read"},
        {"method": "marks.py:read"},
        {"engine": "marks.py:read"},
        {"selector": "prm", "prm": "marks.py:read"},
        {"engine": "vllm", "vllm_url": "http://127.0.0.1:1"},
        {"engine": "vllm", "vllm_args": "--middleware marks.read"},
        {"wandb": "online"},
    ],
    ids=lambda stored: list(stored)[-1],
)
def test_a_stored_setting_that_imports_or_reaches_out_needs_its_flag_again(quick, capsys, monkeypatch, stored):
    Path("marks.py").write_text("open('imported', 'w').close()\ndef read(*_):\n    return 'A'\n")
    ttrl.evaluate(**quick, limit=2, n=2, output="run")
    edit_state(lambda state: state["identity"]["settings"].update(stored))
    Path("run/config.yaml").write_text(json.dumps(quick | stored))
    monkeypatch.setattr(vllm.VllmEngine, "__init__", lambda *_: pytest.fail("a server was reached"))
    monkeypatch.setattr(tracking, "check_login", lambda mode: mode != "online" or pytest.fail("W&B was reached"))
    flag = f"--{list(stored)[-1]} "
    for words in (["--output", "run", "--resume"], ["--config", "run/config.yaml"]):
        with pytest.raises(SystemExit):
            plain.main("eval", *words)
        assert flag in capsys.readouterr().err
    plain.main("rescore", "run")
    try:
        plain.main("rescore", "run", "--k", 1)
    except SystemExit:
        assert flag in capsys.readouterr().err
    assert not Path("imported").exists()
    assert json.loads(Path("run-rescored/state.json").read_text())["identity"]["settings"]["wandb"] != "online"


def test_nothing_stored_can_write_outside_the_folder(quick):
    ttrl.train(**quick, limit=2, epochs=1, output="run")
    Path("precious").write_text("mine")
    for name in ("rollouts.jsonl", "summary.json.partial", "adapter/README.md"):
        Path("run", name).touch()
        Path("run", name).rename("aside")
        Path("run", name).symlink_to(Path("precious").resolve())
        with pytest.raises(UserError, match=f"{name} is a link"):
            ttrl.train(output="run", resume=True)
        Path("aside").replace(Path("run", name))
    config = json.loads(Path("run/adapter/adapter_config.json").read_text())
    Path("run/adapter/adapter_config.json").write_text(json.dumps(config | {"megatron_config": {"a": 1}}))
    with pytest.raises(UserError, match="not a plain LoRA"):
        ttrl.evaluate(**quick, adapter="run")
    edit_state(lambda state: state["identity"]["settings"].update(output="elsewhere", grpo={"output_dir": "elsewhere"}))
    with pytest.raises(UserError, match="output"):
        ttrl.train(output="run", resume=True)
    edit_state(lambda state: state["notes"].update(checkpoint="../../precious"))
    with pytest.raises(UserError, match="no plain name"):
        ttrl.train(output="run", resume=True)
    assert Path("precious").read_text() == "mine" and not Path("elsewhere").exists()


def test_a_stored_login_is_found_under_an_offline_mode(tmp_path):
    Path("netrc").write_text(f"machine 127.0.0.1:1\n  login user\n  password {'a' * 40}\n")
    settings = {"NETRC": str(tmp_path / "netrc"), "WANDB_MODE": "offline", "WANDB_BASE_URL": "http://127.0.0.1:1"}
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_API_KEY"} | settings
    script = "from ttrl.runs.tracking import check_login; check_login('online')"
    subprocess.run([sys.executable, "-c", script], env=environment | {"WANDB_ERROR_REPORTING": "false"}, check=True)
