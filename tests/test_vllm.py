"""The vLLM engine. Tests marked `served` need a server with SmolVLM-256M in TTRL_VLLM_URL; see docs/scaling.md."""

import contextlib
import json
import os
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import plain
import psutil
import pytest
import torch
from conftest import read_lines

import ttrl
from ttrl.data.load import load_questions
from ttrl.data.types import DataConfig
from ttrl.models.adapters import add_adapter, save_adapter
from ttrl.models.load import load_prompter
from ttrl.models.prompts import Chat
from ttrl.rewards.judges import Chain, Critic, Prm
from ttrl.rollouts import vllm
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.types import GREEDY, Ranking, Request, Sampling, Variant
from ttrl.rollouts.vllm_server import gpu_share, server_flags, survives_template
from ttrl.rollouts.wording import BY_NAME, Wording

URL, MODEL = os.environ.get("TTRL_VLLM_URL"), ttrl.EvalConfig().model
served = pytest.mark.skipif(not URL, reason="needs a vLLM server in TTRL_VLLM_URL")
REMOTE = {"engine": "vllm", "vllm_url": URL, "dtype": "float32", "wandb": "off"}


@pytest.fixture(scope="module")
def local():
    return TransformersEngine(plain.load(MODEL, max_pixels=None))


@pytest.fixture
def remote(local):
    with contextlib.closing(vllm.VllmEngine(URL, MODEL, local.prompter)) as engine:
        yield engine


def greedy(engine, wording):
    questions = load_questions(DataConfig(limit=2)).questions
    return [pool[0] for pool in plain.policy(engine, wording).sample(questions, [[Variant(sampling=GREEDY)]] * 2)]


def assert_alike(ours, theirs):
    assert [(r.text, r.token_ids, r.truncated) for r in ours] == [(r.text, r.token_ids, r.truncated) for r in theirs]
    assert [r.logprob for r in ours] == pytest.approx([r.logprob for r in theirs], abs=0.02)


@served
@pytest.mark.parametrize("wording", [Wording(), Wording(reasoning=True, max_new_tokens=12)])
def test_greedy_replies_equal_the_transformers_engines(local, remote, wording):
    assert_alike(greedy(remote, wording), greedy(local, wording))


@served
def test_the_judges_score_alike_on_both_engines(local, remote):
    chains = [
        Chain(question, ("I see shapes.", "Answer: A")) for question in load_questions(DataConfig(limit=2)).questions
    ]
    assert Prm(remote)(chains) == pytest.approx(Prm(local)(chains), abs=0.02)
    assert Critic(remote)(chains) == Critic(local)(chains)


@served
def test_an_adapter_update_changes_the_next_rollout(remote, tmp_path):
    model = plain.load(MODEL, max_pixels=None)
    add_adapter(model, 8, 16, 0.0, seed=0)
    seen = [greedy(remote, Wording(max_new_tokens=4))]
    for update in range(2):
        for name, weight in model.module.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.02)
        save_adapter(model, tmp_path / str(update))
        remote.load_adapter(tmp_path / str(update))
        seen.append(greedy(remote, Wording(max_new_tokens=4)))
        assert abs(seen[-1][0].logprob - seen[-2][0].logprob) > 1e-3
        assert_alike(seen[-1], greedy(TransformersEngine(model), Wording(max_new_tokens=4)))


@served
def test_training_samples_from_the_server_and_leaves_no_adapter_on_it():
    settings = {"limit": 2, "epochs": 2, "guard": False, "base_vote": False, "grpo": {"learning_rate": 1e-4}}
    assert ttrl.train(**REMOTE | settings, output="run")["training"]["updates"] > 0
    before, after = (
        [r["logprob"] for r in read_lines("run/rollouts.jsonl") if r["phase"] == p] for p in ("before", "after")
    )
    assert before != pytest.approx(after, abs=1e-3)
    assert len(httpx.get(f"{URL}/v1/models", trust_env=False).json()["data"]) == 1


@served
@pytest.mark.parametrize("method", ["zero-shot", "cot", "sc", "beam", "describe", "prm-bas"])
def test_every_method_runs_on_the_server(method):
    small = {"n": 2} if method in ("sc", "beam") else {}
    small |= {"max_new_tokens": 4, "description_tokens": 6, "descriptions": 1, "chains": 2, "beam_depth": 2}
    summary = ttrl.evaluate(**REMOTE | small, limit=1, method=method, step_tokens=2, prm=MODEL, output="run")
    assert summary["questions"] == 1 and read_lines("run/predictions.jsonl")[0]["answer"] in "ABCD"


@served
@pytest.mark.parametrize("wording", [BY_NAME, Wording(closed=True)])
def test_ranked_options_equal_the_transformers_engines(local, remote, wording):
    question = replace(
        load_questions(DataConfig(limit=2)).questions[1], choices=("red", "red cross", "water_lily", "睡蓮")
    )
    (ours,), (theirs,) = (plain.policy(e, wording).sample([question], [[Variant()]])[0] for e in (remote, local))
    assert ours.option_logprobs == pytest.approx(theirs.option_logprobs, abs=0.03)


@served
def test_a_seed_repeats_a_sampled_reply(remote):
    requests = [Request("q", Chat(("Write a poem.",)), 6, Sampling(1.5), seed=seed) for seed in (1, 2, 1)]
    first, other, again = remote.generate(requests)
    assert first.token_ids == again.token_ids != other.token_ids


@served
def test_a_prompt_sent_as_text_gives_the_same_reply(local, remote, monkeypatch):
    monkeypatch.setattr(vllm, "survives_template", lambda *_: False)
    assert_alike(greedy(remote, Wording()), greedy(local, Wording()))


@served
def test_predict_ranks_names_on_the_server():
    task = REMOTE | {"limit": 10, "question": "What is drawn?", "choices": ["circle", "square", "red cross"]}
    task |= {"data": [question.images[0].load(10**6) for question in load_questions(DataConfig("demo", 10)).questions]}
    remote = ttrl.predict(**task, output="remote")
    local = ttrl.predict(**task | {"engine": "transformers", "vllm_url": None, "dtype": "float32"})
    assert "caption" in Path("remote/evidence.jsonl").read_text()
    assert [p.answer for p in remote] == [p.answer for p in local]
    assert [p.confidence for p in remote] == pytest.approx([p.confidence for p in local], abs=0.02)


@served
def test_other_image_settings_than_the_servers_are_refused():
    with pytest.raises(ttrl.UserError, match="prompt for question .* differs from ours"):
        ttrl.evaluate(**REMOTE, limit=1, n=1, max_pixels=1024 * 1024)


class Flaky(BaseHTTPRequestHandler):
    """Stands in for a server only to fail: each completion takes the next status from `server.statuses`."""

    def do_GET(self):
        self.reply(200, {"data": [{"id": self.server.model}]})

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.reply(next(self.server.statuses, 503), {"choices": [{"token_ids": [70], "finish_reason": "stop"}]})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def flaky_server(model, statuses, port=0):
    server = ThreadingHTTPServer(("127.0.0.1", port), Flaky)
    server.model, server.statuses, server.bodies = model, iter(statuses), []
    return server


@pytest.fixture
def unconnected(checkpoint, monkeypatch):
    """An engine for Qwen3.5, whose template trims a turn and takes its thinking apart."""
    monkeypatch.setattr(vllm.VllmEngine, "_find_model", lambda self, name: name)
    with contextlib.closing(vllm.VllmEngine("http://127.0.0.1:1", "m", load_prompter(checkpoint("qwen3.5")))) as engine:
        yield engine


@pytest.mark.parametrize("prefill", ["", "Answer:", "Rating (1 to 5):\n", "A step.\n\n", "Hm.\n</think>\n\nAnswer:"])
def test_the_server_can_make_our_very_prompt_from_the_body(unconnected, prefill):
    chat, prompter = Chat(("Why {{ 7 * 7 }}?",), prefill=prefill, thought=True), unconnected.prompter
    body = unconnected._body(Request("q", chat, 5, Sampling(0.7, 20, 0.9), seed=2**62))
    options = {name: body[name] for name in ("continue_final_message", "add_generation_prompt")}
    served_text = prompter.processor.apply_chat_template(
        body["messages"], body.get("chat_template"), tokenize=False, **options, **body["chat_template_kwargs"]
    )
    assert served_text == prompter.text(chat) and ("chat_template" in body) == (prefill not in ("", "Answer:"))
    assert [body[name] for name in ("seed", "temperature", "top_k", "top_p")] == [2**62, 0.7, 20, 0.9]
    with pytest.raises(ttrl.UserError, match="differs from ours"):
        unconnected._check_prompt("q", chat, list(prompter.prompt(chat).ids[:-1]))


def test_names_are_ranked_from_the_prefix_cache_with_one_upload_and_within_the_servers_limit(unconnected, tmp_path):
    chat, bodies = Chat(("?",), (plain.picture(tmp_path, 0),), prefill="Answer:"), []
    cat, wide = (unconnected.prompter.continuation(chat, name) for name in ("Cat", "é"))

    def complete(body):
        bodies.append(body)
        top = [{"token": f"token_id:{token}", "logprob": -token} for token in body["logprob_token_ids"]]
        scored = [None, *({str(token): {"logprob": -token}} for token in wide)] * ("prompt_logprobs" in body)
        return {"prompt_logprobs": scored, "choices": [{"logprobs": {"content": [top[0] | {"top_logprobs": top}]}}]}

    unconnected._complete = unconnected._without_pictures = complete
    replies = (*((*cat, token) for token in range(300)), (*wide, 7))
    assert unconnected.rank([Ranking("q", chat, replies)]) == [[-sum(reply) for reply in replies]]
    assert max(len(body["logprob_token_ids"]) for body in bodies) == 128
    assert sum("base64" in json.dumps(body) for body in bodies) == 1
    assert [body["messages"][-1]["content"][0]["text"] for body in bodies if "prompt_logprobs" in body] == ["Answer: é"]


def test_a_server_gets_the_pixel_budget_no_video_and_a_share_that_fits_its_model(unconnected, checkpoint):
    flags = server_flags(unconnected.prompter, 32)
    assert json.loads(flags[flags.index("--mm-processor-kwargs") + 1])["size"]["longest_edge"] >= 1_003_520
    assert '{"video": 0}' in flags and "--trust-request-chat-template" in flags
    assert flags[flags.index("--max-loras") + 1] == "2" and "--api-server-count" in flags
    assert survives_template(load_prompter(checkpoint()), Chat(("?",), prefill="A step.\n\n"))
    assert 17.5e9 / 48e9 < gpu_share(17.5e9, 48e9, beside=17.5e9) < 0.5 and gpu_share(17.5e9, 40e9) == 0.92
    with pytest.raises(ttrl.UserError, match="The GPU has 40 GB"):
        gpu_share(17.5e9, 40e9, beside=17.5e9)


def test_what_vllm_cannot_give_is_refused_with_the_reason(small):
    with pytest.raises(ttrl.UserError, match="--consult neighbours needs what the engine vllm does not give"):
        ttrl.predict(**small, engine="vllm", consult="neighbours")


def test_retries_are_bounded_and_a_dead_server_leaves_a_resumable_run(quick, monkeypatch):
    monkeypatch.setattr(vllm, "RETRY_DELAYS", (0.01, 0.01))
    with flaky_server(quick["model"], [503, 429, 200, 200]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = quick | {"engine": "vllm", "vllm_url": f"http://127.0.0.1:{server.server_port}", "output": "run"}
        settings |= {"n": 1, "batch_size": 1, "limit": 4, "repair": "none"}
        with pytest.raises(ttrl.UserError, match="(?s)failed on /v1/chat/completions.*--resume"):
            ttrl.evaluate(**settings)
        assert len(server.bodies) == 4 + 3
        server.statuses = iter([200, 200])
        ttrl.evaluate(**settings, resume=True)
        server.shutdown()
    assert [row["question_id"] for row in read_lines("run/rollouts.jsonl")] == ["q0", "q1", "q2", "q3"]


def test_a_server_that_ttrl_starts_is_on_loopback_and_is_stopped(quick, tmp_path, monkeypatch):
    Path("vllm").write_text(
        f"#!{sys.executable}\nimport itertools, json, os, sys\nsys.path.append({str(Path(__file__).parent)!r})\n"
        "from test_vllm import flaky_server\n"
        "json.dump([os.getpid(), sys.argv], open('started', 'w'))\n"
        "port = int(sys.argv[sys.argv.index('--port') + 1])\n"
        "flaky_server(sys.argv[2], itertools.repeat(200), port).serve_forever()\n"
    )
    Path("vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    ttrl.evaluate(**quick, engine="vllm", n=1, limit=1, repair="none")
    process, words = json.loads(Path("started").read_text())
    assert words[1:5] == ["serve", quick["model"], "--host", "127.0.0.1"] and not psutil.pid_exists(process)
