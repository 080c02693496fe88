"""Reads what earlier formats stored as the current one. Nothing is rewritten on disk unless the run is resumed."""

import contextlib
from pathlib import Path
from typing import Any

from ttrl.data.formats.classes import as_setting

_CONTROLS = {
    "random": "rewards were random",
    "format": "only readability was rewarded",
    "gold": "gold answers set the rewards",
}
_REASONED = ("math-500", "aime-2024", "gsm8k")
_REPLACED = ("grpo", "limit", "max_pixels")
_OWN_SIZE = ("zero-shot", "cot", "describe", "prm-bas")  # methods that set n and reasoning themselves


def current_state(state: dict[str, Any]) -> dict[str, Any]:
    if state["format"] == 1:
        state = _state_from_format_1(state)
    if state["format"] == 2 and (choices := state["identity"]["settings"].get("choices")):
        # A class was then asked just as it was listed.
        state["identity"]["settings"]["choices"] = as_setting(dict(zip(choices, choices, strict=True)))
    state["identity"]["settings"].setdefault("wording", "classic")
    if state["identity"]["command"] == "train":
        processes = int(state["identity"]["inputs"].get("number of processes", 1))
        added = {"loss": "grpo", "final_vote": True, "questions_per_step": processes}
        state["identity"]["settings"] = added | state["identity"]["settings"]
    return state | {"format": 3}


def current_evidence(row: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had a field for each voter."""
    if "said" in row:
        return row
    voters = {"own": "pool", "look": "neighbours", **{name: name for name in ("names", "caption", "blank")}}
    named = {"question_id": row.get("prediction", row)["question_id"], "phase": "eval"}
    return named | row | {"said": {voter: row[name] for name, voter in voters.items() if name in row}}


def _state_from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    identity = state["identity"]
    settings = settings_from_format_1(identity["settings"])
    facts = {"control": _CONTROLS.get(settings.get("reward", "")), "greedy": settings.get("method") in _OWN_SIZE[:2]}
    identity = identity | {"settings": settings, "given": list(given_in_format_1(settings))}
    return state | {"format": 2, "identity": identity, "notes": state["notes"] | facts}


def settings_from_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """With every setting that has come since at the value which gives the run as it was."""
    added: dict[str, Any] = {"ask": "letters", "consult": "none", "cache_gb": 5.0}
    if "reward" in settings:
        grpo = dict(settings.get("grpo") or {})
        added |= {"gradient": "sampled", "learning_rate": grpo.pop("learning_rate", 1e-5), "grpo": grpo}
        added |= {"split_seed": settings.get("seed", 0), "score_on": None, "revote": False}
    if settings.get("data") == "demo" and not settings.get("limit"):
        added["limit"] = 60
    if not settings.get("max_pixels") and _is_internvl(settings.get("model", "")):
        added["max_pixels"] = 1_003_520
    return settings | {name: value for name, value in added.items() if name not in settings or name in _REPLACED}


def given_in_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """It stored derived values as if they were given. These are the ones that follow from others."""
    derived = {"votes": settings.get("n"), "balance": settings.get("rotate")}
    if settings.get("method") in _OWN_SIZE:
        derived |= {name: settings.get(name) for name in ("n", "reasoning")}
        derived["descriptions"] = {"describe": 4, "prm-bas": 2}.get(settings["method"])
    derived |= {"chains": 4, "n": derived.get("n", 9 if "method" in settings else None)}
    if not settings.get("reasoning") and settings.get("data") not in _REASONED:
        derived["reasoning"] = False
    return {name: value for name, value in settings.items() if value is not None and derived.get(name, ...) != value}


def _is_internvl(model: str) -> bool:
    with contextlib.suppress(OSError):
        model = Path(model, "config.json").read_text()
    return "internvl" in model.lower()
