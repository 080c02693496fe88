"""Starts `vllm serve` on loopback for the length of a run."""

import contextlib
import ctypes
import json
import logging
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from ttrl.config import RunConfig
from ttrl.errors import UserError
from ttrl.models.prompts import Prompter

_SECONDS_TO_START = 1800
_SECONDS_TO_STOP = 20
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PR_SET_PDEATHSIG = 1

logger = logging.getLogger(__name__)


def server_flags(prompter: Prompter, lora_rank: int) -> list[str]:
    """What any server needs in order to give this run's replies."""
    flags = ["--generation-config", "vllm"]
    if prompter.image_settings:
        flags += ["--mm-processor-kwargs", json.dumps(prompter.image_settings)]
    if lora_rank:
        rank = next((rank for rank in _LORA_RANKS if rank >= lora_rank), lora_rank)
        flags += ["--enable-lora", "--max-lora-rank", str(rank)]
    return flags


@contextlib.contextmanager
def serve(config: RunConfig, prompter: Prompter, log: Path, gpu_share: float, lora_rank: int) -> Iterator[str]:
    """Yields the server's URL."""
    program = shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)
    if not program:
        raise UserError("--engine vllm needs the `vllm` command (ttrl's `vllm` extra), or a server's --vllm_url.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = prompter.max_prompt_tokens + 4 * (config.max_new_tokens or 1024)
    context = min(context, getattr(prompter.config.get_text_config(), "max_position_embeddings", context))
    command = [program, "serve", config.model, "--host", "127.0.0.1", "--port", str(port), "--dtype", config.dtype]
    command += ["--max-model-len", str(context), "--gpu-memory-utilization", str(gpu_share)]
    command += server_flags(prompter, lora_rank) + shlex.split(config.vllm_args)
    # The server must not take itself for one of the launcher's ranks.
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("RANK", "LOCAL_", "WORLD_", "MASTER_", "TORCHELASTIC"))
    }
    private = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    logger.info("Starting vLLM; its log is %s.", log)
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=inherited | private | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
            start_new_session=True,
            preexec_fn=_die_with_parent if sys.platform == "linux" else None,
        )
    try:
        url = f"http://127.0.0.1:{port}"
        _wait_until_healthy(process, url, log)
        yield url
    finally:
        for stop in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop)
                process.wait(_SECONDS_TO_STOP)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # covers a SIGKILL, which no `finally` sees


def _wait_until_healthy(process: "subprocess.Popen[bytes]", url: str, log: Path) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return
        time.sleep(0.5)
    raise UserError(f"vLLM did not start. Its log ends:\n{log.read_text(errors='replace')[-1500:]}")
