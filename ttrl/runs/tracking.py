"""W&B: one run for each run folder, kept inside it unless the user asks for `online`."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from ttrl.errors import UserError
from ttrl.runs.folder import RunFolder

MAX_TABLE_ROWS = 10_000


def default_mode() -> Literal["offline", "online", "off"]:
    mode = os.environ.get("WANDB_MODE")
    return "online" if mode == "online" else "off" if mode == "disabled" else "offline"


def check_login(mode: str) -> None:
    """W&B would stop and prompt for a key."""
    if mode == "online":
        import wandb

        settings = wandb.setup().settings
        before, settings.mode = settings.mode, "online"  # under WANDB_MODE=offline it finds no key
        try:
            has_key = os.environ.get("WANDB_API_KEY") or wandb.login(prompt=False, verify=False)
        finally:
            settings.mode = before
        if not has_key:
            raise UserError("--wandb online needs a key: run `wandb login`, or set WANDB_API_KEY.")


@contextlib.contextmanager
def tracked(run: RunFolder, mode: str | None, group: str | None = None) -> Iterator[None]:
    if mode == "off" or not run.is_writer:
        yield
        return
    os.environ["WANDB_ERROR_REPORTING"] = "false"  # its crash reports go out even from an offline run
    import wandb

    session = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "ttrl"),
        name=run.path.name,
        group=os.environ.get("WANDB_RUN_GROUP") or group,  # W&B itself reads the environment only once
        id=run.state.id,
        resume="allow",  # offline too, or `wandb sync` would replace a resumed run's first part
        mode="online" if mode == "online" else "offline",
        dir=run.path.resolve(),  # W&B's service keeps the working directory that it started in
        job_type=run.state.identity.command,
        config={"ttrl": run.state.identity.settings},
        settings=wandb.Settings(
            silent=mode == "offline", console="off", x_disable_meta=True
        ),  # it would log the command line, keys and all
    )
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # a full disk must not hide the first error
            session.finish(exit_code=1)
        raise
    session.finish()


def log_results(mode: str, figures: Mapping[str, Any], rollouts: Sequence[Mapping[str, Any]]) -> None:
    if mode == "off":
        return
    import wandb

    wandb.define_metric("guard/*", step_metric="guard/step")
    for check in figures.get("training", {}).get("checks", ()):
        wandb.log(_numbers(check, "guard/"))
    texts, numbers = ["question_id", "phase", "path", "text", "answer"], ["step", "reward"]
    rows = [[*(row[name] or "" for name in texts), *map(row.get, numbers)] for row in rollouts[:MAX_TABLE_ROWS]]
    wandb.log({**_numbers(figures), "rollouts": wandb.Table(columns=texts + numbers, data=rows)})
    wandb.summary.update(dict(figures))


def _numbers(figures: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    numbers: dict[str, float] = {}
    for name, value in figures.items():
        if isinstance(value, Mapping):
            numbers |= _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            numbers[prefix + name] = value
    return numbers
