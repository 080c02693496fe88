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
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import jinja2

from ttrl.errors import UserError
from ttrl.models.prompts import Chat, Prompter
from ttrl.processes import world

_SECONDS_TO_START = 1800
_SECONDS_TO_STOP = 20
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PR_SET_PDEATHSIG = 1
_SHORTEST_SECRET = 5
_WORKING_BYTES = 3 << 30  # a server's activations, graphs and least KV cache
_ROUNDING = 1.5  # over the budget: pictures come shrunk, and the server must round their sides as we do

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Server:
    model: str
    dtype: str = "auto"
    reply_tokens: int = 1024
    gpu_share: float = 0.85
    lora_rank: int = 0
    more_flags: str = ""
    secrets: tuple[str, ...] = ()  # kept out of the log


def gpu_share(weights: int, card: int, beside: int = 0) -> float:
    """The server's share of a card of `card` bytes, beside other weights there. What is spare is split evenly."""
    spare = 0.92 * card - weights - beside - _WORKING_BYTES * (2 if beside else 1)
    if spare < 0:
        raise UserError(
            f"The GPU has {card / 1e9:.0f} GB, and this needs about {(card - spare) / 1e9:.0f}. Start a vLLM server on "
            "other GPUs and give --vllm_url, or use --engine transformers."
        )
    return round((weights + _WORKING_BYTES + spare / (2 if beside else 1)) / card, 2)


def survives_template(prompter: Prompter, chat: Chat) -> bool:
    """Whether a server, which continues a reply as the last turn of the template, makes the same prompt as we do."""
    if not chat.prefill:
        return True
    messages = [*prompter.messages(chat), prompter.message("assistant", prompter.prefill(chat))]
    options = {"enable_thinking": prompter.thinking} if "enable_thinking" in prompter.processor.chat_template else {}
    try:
        text = prompter.processor.apply_chat_template(messages, continue_final_message=True, tokenize=False, **options)
    except (ValueError, jinja2.TemplateError):
        return False
    return text == prompter.text(chat)


def server_flags(prompter: Prompter, lora_rank: int) -> list[str]:
    """What any server needs in order to give this run's replies."""
    flags = ["--generation-config", "vllm"]
    if prompter.family.sees_images:
        limit = prompter.family.image_limit(prompter.processor.image_processor, int(_ROUNDING * prompter.max_pixels))
        if settings := prompter.image_settings | limit:
            flags += ["--mm-processor-kwargs", json.dumps(settings)]
        flags += ["--limit-mm-per-prompt", json.dumps({"video": 0})]  # else memory is set aside for the longest
    prefills = ("Answer:", "A step.\n\n", "A thought.\n</think>\n\nAnswer:")
    if not all(survives_template(prompter, Chat(("?",), prefill=text, thought=True)) for text in prefills):
        flags.append("--trust-request-chat-template")
    if lora_rank:
        rank = next((rank for rank in _LORA_RANKS if rank >= lora_rank), lora_rank)
        flags += ["--enable-lora", "--max-lora-rank", str(rank), "--max-loras", str(2 * world().num_processes)]
        flags += ["--api-server-count", "1"]  # adapters cannot be loaded into several
    return flags


@contextlib.contextmanager
def serve(server: Server, prompter: Prompter, log: Path) -> Iterator[str]:
    """Yields the server's URL."""
    program = shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)
    if not program:
        raise UserError("--engine vllm needs the `vllm` command (ttrl's `vllm` extra), or a server's --vllm_url.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = prompter.max_prompt_tokens + 4 * server.reply_tokens
    context = min(context, getattr(prompter.config.get_text_config(), "max_position_embeddings", context))
    command = [program, "serve", server.model, "--host", "127.0.0.1", "--port", str(port), "--dtype", server.dtype]
    command += ["--max-model-len", str(context), "--gpu-memory-utilization", str(server.gpu_share)]
    command += server_flags(prompter, server.lora_rank) + shlex.split(server.more_flags)
    # The server must not take itself for one of the launcher's ranks.
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("RANK", "LOCAL_", "WORLD_", "MASTER_", "TORCHELASTIC"))
    }
    private = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    logger.info("Starting vLLM; its log is %s.", log)
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=inherited | private | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(server.lora_rank > 0))},
        start_new_session=True,
        preexec_fn=_die_with_parent if sys.platform == "linux" else None,
    )
    copier = threading.Thread(target=_copy_log, args=(process.stdout, log, server.secrets), daemon=True)
    copier.start()
    try:
        url = f"http://127.0.0.1:{port}"
        if not _comes_up(process, url):
            copier.join(_SECONDS_TO_STOP)
            raise UserError(f"vLLM did not start. Its log ends:\n{log.read_text(errors='replace')[-1500:]}")
        yield url
    finally:
        for stop in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, stop)
                process.wait(_SECONDS_TO_STOP)


def _copy_log(lines: Iterable[bytes], log: Path, secrets: Iterable[str]) -> None:
    """vLLM logs its own flags."""
    hidden = [secret.encode() for secret in secrets if len(secret) >= _SHORTEST_SECRET]
    for line in lines:
        for secret in hidden:
            line = line.replace(secret, b"***")
        with contextlib.suppress(OSError), log.open("ab") as file:  # the server would block if we stopped reading
            file.write(line)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # covers a SIGKILL, which no `finally` sees


def _comes_up(process: "subprocess.Popen[bytes]", url: str) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return True
        time.sleep(0.5)
    return False
