"""Keeps a run folder safe to send and to receive."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from ttrl.errors import UserError

HIDDEN = "***"
_SERVERS = ("vllm_url", "prm_url", "teacher_url")
_PARTS = ("reader", "reward", "method", "selector", "engine", "consult")
_GRPO_THAT_REACH_OUT = ("report_to", "trackio", "logging_dir", "accelerator_config", "log_completions_hub", "debug")


def without_password(url: str) -> str:
    return re.sub(r"\?.*", f"?{HIDDEN}", re.sub(r"^(\w+://)?.*@", rf"\1{HIDDEN}@", url, flags=re.DOTALL))


def _words(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments)
    except ValueError as error:
        raise UserError(f"--vllm_args cannot be read: {error}.") from None


def secrets_in(arguments: str) -> list[str]:
    """Every value among a server's flags: any of them could be a key."""
    words = (word.partition("=")[2] if word.startswith("--") else word for word in _words(arguments))
    return [word for word in words if word]


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    safe = dict(settings) | {name: without_password(settings[name]) for name in _SERVERS if settings.get(name)}
    if arguments := settings.get("vllm_args"):
        flags = (
            re.sub(r"=.*", f"={HIDDEN}", w, flags=re.S) if w.startswith("--") else HIDDEN for w in _words(arguments)
        )
        safe["vllm_args"] = " ".join(flags)
    return safe


def risky(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that import code, reach a server or upload."""
    found = {name: settings[name] for name in (*_SERVERS, "vllm_args") if settings.get(name)}
    found |= {name: settings[name] for name in _PARTS if re.search(r"[:.]", str(settings.get(name) or ""))}
    found |= {name: settings[name] for name in ("prm", "teacher") if ":" in str(settings.get(name))}
    if settings.get("wandb") == "online":
        found["wandb"] = "online"
    grpo = settings.get("grpo") or {}
    return found | {f"grpo.{name}": value for name, value in grpo.items() if name.startswith(_GRPO_THAT_REACH_OUT)}


def require_again(stored: Mapping[str, Any], given: Mapping[str, Any], source: object) -> None:
    repeated = {*given, *(f"grpo.{name}" for name in given.get("grpo") or ())}
    if missing := {name: value for name, value in risky(without_secrets(stored)).items() if name not in repeated}:
        values = ((name, value if isinstance(value, list) else [value]) for name, value in missing.items())
        flags = " ".join(f"--{name} {shlex.join(map(str, words))}" for name, words in values)
        raise UserError(
            f"{source} holds settings that import code or reach a server, and ttrl acts on those only when you give "
            f"them yourself. If you trust them, add: {flags}"
        )
