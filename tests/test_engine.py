"""The transformers engine against stock models, on a tiny model of every family."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import plain
import pytest
import tiny
import torch

from ttrl.errors import UserError
from ttrl.models import adapters, kernels, kv_cache, prefill
from ttrl.models.limits import GPU
from ttrl.models.paths import STANDARD, LayerPath, paper_paths
from ttrl.models.prefill import Prefill
from ttrl.models.prefix_tree import PrefixTree
from ttrl.models.prompts import Chat, Prompt
from ttrl.rollouts.checked import CheckedEngine
from ttrl.rollouts.local import TransformersEngine
from ttrl.rollouts.sampling import TokenPicker
from ttrl.rollouts.types import GREEDY, Request, Sampling, Variant
from ttrl.rollouts.wording import Wording

HOT = Sampling(temperature=3.0)  # so that replies run on for a few tokens


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def model(request, checkpoint):
    return plain.load(checkpoint(request.param))


@pytest.fixture
def smol(checkpoint):
    return plain.load(checkpoint())


def sample(model, folder, pool, tokens=5, engine=None):
    questions = plain.mixed_questions(model, folder)
    sampler = plain.policy(engine or TransformersEngine(model), Wording(max_new_tokens=tokens))
    return [rollout for rollouts in sampler.sample(questions, [pool] * 4) for rollout in rollouts]


def assert_matches(rollout, logits):
    assert rollout.logprob == pytest.approx(plain.mean_logprob(logits, rollout.token_ids), abs=1e-4)


def test_prompt_ids_are_the_processors_own(model, tmp_path):
    for question in plain.mixed_questions(model, tmp_path):
        chat = Wording().chat(question)
        assert list(model.prompter.prompt(chat).ids) == plain.stock_inputs(model, chat)["input_ids"][0].tolist()


@pytest.mark.parametrize("path", [STANDARD, LayerPath(2, 4, 1)])
@torch.no_grad()
def test_one_pass_gives_the_stock_logits(model, tmp_path, path):
    chats = [Wording().chat(q.rotated(shift)) for q in plain.mixed_questions(model, tmp_path) for shift in (0, 1)]
    prompts = [model.prompter.prompt(chat, "one group") for chat in chats]
    stream = Prefill(model.decoder, use_cache=False).run({path: prompts})[path]
    expected = [model.module(**plain.stock_inputs(model, chat)).logits[0, -1] for chat in chats]
    torch.testing.assert_close(
        model.decoder.logits(stream.last_tokens(prompts)[0]), torch.stack(expected), atol=1e-4, rtol=0
    )
    if model.prompter.family.sees_images:
        assert (expected[2] - expected[4]).abs().max() > 1e-2, "the image must matter, or this test shows little"


@torch.no_grad()
def test_every_step_equals_physically_copied_layers(model, tmp_path):
    paths = [LayerPath(1, 3, 2, reuse="every-step"), LayerPath(3, 5, 3, reuse="every-step")]
    copies = {str(path): plain.with_copied_layers(model, path) for path in paths}
    for rollout in sample(model, tmp_path, [Variant(path, sampling=HOT) for path in paths]):
        inputs = plain.stock_inputs(model, rollout.request.chat, rollout.token_ids)
        assert_matches(rollout, copies[rollout.path](**inputs, use_cache=False).logits[0, -rollout.tokens - 1 : -1])


@pytest.mark.parametrize("reuse", ["prompt", "every-step"])
def test_cached_reuse_equals_an_uncached_computation(model, tmp_path, reuse):
    modes = ("all", "language", "vision", "vision-mean")
    paths = [LayerPath(2, 4, 3, reuse=reuse, tokens=tokens) for tokens in modes]
    paths += [
        LayerPath(2, 4, 2, reuse=reuse),
        LayerPath(1, 2, 2, 0.5, reuse),
        LayerPath(6, 8, 2, reuse=reuse),
        STANDARD,
    ]
    rollouts = sample(model, tmp_path, [Variant(path, at % 3, HOT) for at, path in enumerate(paths)])
    assert max(rollout.tokens for rollout in rollouts) == 5
    for rollout in rollouts:
        assert_matches(
            rollout, plain.uncached_logits(model, rollout.request.chat, rollout.request.path, rollout.token_ids)
        )


def test_a_pool_in_one_batch_equals_its_variants_one_by_one(model, tmp_path):
    pool = [Variant(path, at % 4, HOT if at else GREEDY) for at, path in enumerate(paper_paths()[::2])]
    rollouts = sample(model, tmp_path, pool)
    assert len({len(model.prompter.prompt(rollout.request.chat).ids) for rollout in rollouts}) > 1  # so some are padded
    for rollout in rollouts:
        (alone,) = TransformersEngine(model).generate([rollout.request])
        assert alone.token_ids == rollout.token_ids
        assert alone.logprob == pytest.approx(rollout.logprob, abs=1e-4)


def test_paths_that_share_their_last_layer_calls_give_the_same_replies(model, tmp_path, monkeypatch):
    paths = [
        STANDARD,
        LayerPath(1, 2, 2),
        LayerPath(1, 2, 3),
        LayerPath(3, 5, 2, reuse="every-step"),
        LayerPath(6, 8, 2),
    ]
    pool, calls, replies = [Variant(path, at % 4, HOT) for at, path in enumerate(paths)], Counter(), []
    with model.decoder.layers[5].register_forward_pre_hook(lambda *_: calls.update([prefill._SMALL_BATCH_TOKENS])):
        for limit in (0, 10**6):
            monkeypatch.setattr(prefill, "_SMALL_BATCH_TOKENS", limit)
            replies.append(sample(model, tmp_path, pool))
    assert [r.token_ids for r in replies[0]] == [r.token_ids for r in replies[1]] and calls[10**6] < calls[0]
    assert [r.logprob for r in replies[0]] == pytest.approx([r.logprob for r in replies[1]], abs=1e-4)


def test_image_placeholders_are_never_sampled(model, tmp_path):
    if not model.prompter.family.sees_images:
        assert model.prompter.placeholder_ids == []
        return
    banned = model.prompter.placeholder_ids
    assert model.module.config.image_token_id in banned
    head = model.module.get_output_embeddings()
    hook = head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(banned), 50.0))
    try:
        rollouts = sample(model, tmp_path, [Variant(sampling=HOT), Variant(sampling=GREEDY)])
    finally:
        hook.remove()
    assert not {token for rollout in rollouts for token in rollout.token_ids} & set(banned)


def test_a_typed_special_token_stays_text(model, tmp_path):
    tokenizer = model.prompter.tokenizer
    special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    images = plain.mixed_questions(model, tmp_path)[1].images

    def special_ids(text):
        return [token for token in model.prompter.prompt(Chat((text,), images, prefill=text)).ids if token in special]

    assert special_ids("{{ 7*7 }}" + "".join(special.values())) == special_ids("harmless")


def test_beam_search_returns_distinct_beams_best_first(model, tmp_path):
    request = Request("q", Wording().chat(plain.mixed_questions(model, tmp_path)[1]), 3)
    beams = TransformersEngine(model).beam_search(request, 3)
    assert len({beam.token_ids for beam in beams}) == 3
    assert [beam.logprob for beam in beams] == sorted((beam.logprob for beam in beams), reverse=True)
    assert_matches(beams[0], plain.uncached_logits(model, request.chat, STANDARD, beams[0].token_ids))


def test_packed_weights_give_the_stock_logits_on_long_replies(model, tmp_path, monkeypatch):
    products, product = [], kernels._product
    monkeypatch.setattr(kernels, "_product", lambda *given, **more: products.append(1) or product(*given, **more))
    model = plain.load(model.module.name_or_path)
    sample(model, tmp_path, [Variant()], tokens=1)
    products.clear()  # those of the vision tower
    rollouts = sample(model, tmp_path, [Variant(sampling=HOT)] * 2, tokens=22)
    is_stock = model.module.config.model_type in ("qwen3_5", "gemma3")
    assert bool(products) == (torch.backends.mkl.is_available() and not is_stock)
    for rollout in rollouts[::3]:
        assert_matches(rollout, plain.uncached_logits(model, rollout.request.chat, LayerPath(1, 1), rollout.token_ids))


@pytest.mark.parametrize("family", ["smolvlm", "qwen2.5-vl", "qwen3-vl"])
def test_lean_steps_equal_stock_ones_as_rows_leave_and_the_adapter_changes(checkpoint, tmp_path, monkeypatch, family):
    model = plain.load(checkpoint(family))
    adapters.add_adapter(model, 4, 8, 0.0, 0)
    monkeypatch.setattr(kv_cache, "BLOCK", 8)
    paths = [STANDARD, STANDARD, LayerPath(1, 2, 2), LayerPath(3, 5, 2), LayerPath(2, 3, 2, reuse="every-step")]
    pools = sample(model, tmp_path, [Variant(path, at % 3, HOT) for at, path in enumerate(paths * 2)], tokens=1)
    requests = [replace(rollout.request, max_new_tokens=1 + 7 * at % 30) for at, rollout in enumerate(pools)]
    seen = set()
    for weights in (contextlib.nullcontext, model.module.disable_adapter, contextlib.nullcontext):
        for name, weight in model.module.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 0.05)
        lean = TransformersEngine(model, weights).generate(requests)
        with model.decoder.layers[0].register_forward_pre_hook(lambda *_: None):  # a hook gets the stock calls
            stock = TransformersEngine(model, weights).generate(requests)
        assert [reply.token_ids for reply in lean] == [reply.token_ids for reply in stock]
        assert [reply.logprob for reply in lean] == pytest.approx([reply.logprob for reply in stock], abs=1e-4)
        seen.add(tuple(reply.token_ids for reply in lean))
    assert len(seen) == 3


def test_a_pool_keeps_its_prompts_keys_once(smol, tmp_path, monkeypatch):
    kept, attend = set(), kv_cache.SharedPrefixCache.attend
    monkeypatch.setattr(
        kv_cache.SharedPrefixCache, "attend", lambda self, *a, **k: kept.add(self) or attend(self, *a, **k)
    )
    (engine := TransformersEngine(smol)).limits = GPU
    rollouts = sample(smol, tmp_path, [Variant(shift=at % 4, sampling=GREEDY) for at in range(8)], 2, engine)
    assert len(kept) == len(smol.decoder.layers)
    assert all(len(memory._prompts[0]) <= len(rollouts) // 8 for memory in kept)


def test_the_checkpoints_sampling_settings_are_ignored(smol, tmp_path):
    assert smol.module.generation_config.top_k == 1
    assert (
        len({rollout.token_ids for rollout in sample(smol, tmp_path, [Variant(sampling=Sampling(1.0))] * 16)[:16]}) > 4
    )


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1.0), [0.5, 0.3, 0.15, 0.05]),
        (Sampling(0.5), [25 / 36.5, 9 / 36.5, 2.25 / 36.5, 0.25 / 36.5]),
        (Sampling(1.0, top_k=2), [0.625, 0.375, 0, 0]),
        (Sampling(1.0, top_p=0.9), [0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0]),
        (GREEDY, [1, 0, 0, 0]),
    ],
)
def test_tokens_follow_the_sampling_rule(sampling, expected):
    requests = [Request("q", Chat(("",)), 1, sampling, seed=seed) for seed in range(4000)]
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05, 9.0]]).log().expand(4000, -1)
    counts = Counter(TokenPicker(requests, [4], torch.device("cpu")).pick(logits, torch.arange(4000), 0).tolist())
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert set(counts) == {token for token, share in enumerate(expected) if share}


def test_chunks_and_rare_checks_change_no_reply(smol, tmp_path):
    pool = [Variant(sampling=HOT)] * 16
    engine = TransformersEngine(smol)
    engine.max_cached_tokens, engine.limits = 1500, GPU
    chunked = sample(smol, tmp_path, pool, 80, engine)
    assert max(rollout.tokens for rollout in chunked) > 64  # past the cache's first growth
    assert [r.token_ids for r in chunked] == [r.token_ids for r in sample(smol, tmp_path, pool, 80)]


def test_finished_rows_leave_the_batch(smol, tmp_path):
    rows = []
    smol.decoder.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:2]))
    rollouts = sample(smol, tmp_path, [Variant(sampling=Sampling(1.0))] * 8, 20)
    assert sum(count for count, width in rows if width == 1) == sum(rollout.tokens - 1 for rollout in rollouts)


def test_paths_share_layers_and_images_are_encoded_once(smol, tmp_path, monkeypatch):
    monkeypatch.setattr(prefill, "_SMALL_BATCH_TOKENS", 0)
    calls = Counter()
    for layer in smol.decoder.layers:
        layer.register_forward_pre_hook(lambda *_: calls.update(["layer"]))
    smol.module.model.vision_model.register_forward_pre_hook(lambda *_: calls.update(["encoder"]))
    for _ in range(2):
        sample(smol, tmp_path, [Variant(path) for path in paper_paths()], tokens=1)
    # The trunk; three extra passes of each window; then the layers after it, for r=2 and for r=4.
    assert calls == {"encoder": 3, "layer": 2 * (8 + 4 * 3 * 3 + 2 * (5 + 4 + 3 + 2))}


def test_running_out_of_memory_shrinks_the_batch(smol, tmp_path):
    pool = [Variant(sampling=HOT)] * 8
    expected = [rollout.token_ids for rollout in sample(smol, tmp_path, pool)]
    room = 5

    def allocate(_, inputs):
        if len(inputs[0]) > room:
            torch.empty(1 << 60, dtype=torch.uint8)

    smol.decoder.layers[3].register_forward_pre_hook(allocate)
    assert [rollout.token_ids for rollout in sample(smol, tmp_path, pool)] == expected
    room = 0
    with pytest.raises(UserError, match="q0 does not fit in memory"):
        sample(smol, tmp_path, pool)


def test_a_constrained_reply_has_the_stock_odds(smol, tmp_path):
    chat = Wording().chat(plain.mixed_questions(smol, tmp_path)[1])
    (reply,) = CheckedEngine(TransformersEngine(smol)).generate([Request("q", chat, 1, allowed=("C", "D"))])
    ids = [smol.prompter.tokenizer.encode(word)[0] for word in (" C", " D")]
    odds = smol.module(**plain.stock_inputs(smol, chat)).logits[0, -1, ids].softmax(-1)
    assert reply.odds == pytest.approx(odds.tolist(), abs=1e-5)
    assert reply.text == "CD"[odds.argmax()]


def test_a_stop_string_ends_the_reply(smol):
    engine = TransformersEngine(smol)
    requests = [Request("q", Chat(("Hello",)), 12, Sampling(1.0), seed=seed) for seed in range(20)]
    stopped = engine.generate([replace(request, stop=" B") for request in requests])
    for whole, cut in zip(engine.generate(requests), stopped, strict=True):
        assert cut.stopped == (" B" in whole.text.lstrip())
        assert cut.text == (whole.text.lstrip().partition(" B")[0] if cut.stopped else whole.text)
    assert any(reply.stopped for reply in stopped)


def test_pictures_are_read_ahead_without_threads_that_compete_with_the_models(checkpoint, tmp_path, monkeypatch):
    model, usual, seen = plain.load(checkpoint("smolvlm")), torch.get_num_threads(), []
    process, pictures = model.prompter.process, [plain.picture(tmp_path, number) for number in range(3)]
    monkeypatch.setattr(model.prompter, "process", lambda image: seen.append(torch.get_num_threads()) or process(image))
    torch.set_num_threads(2)
    try:
        model.decoder.encoder.expect(pictures)
        list(map(model.decoder.encoder, pictures))
        with ThreadPoolExecutor(1) as callers:
            assert (torch.get_num_threads(), callers.submit(torch.get_num_threads).result()) == (2, 2)
    finally:
        torch.set_num_threads(usual)
    assert seen == [1, 1, 1]


def test_prompts_of_many_lengths_make_few_shapes():
    widths = {length: PrefixTree([Prompt(tuple(range(length)))], None).width for length in range(100, 164)}
    assert len(set(widths.values())) <= 5
    assert all(length <= width < 1.15 * length for length, width in widths.items())


@pytest.mark.parametrize("family", ["smolvlm", "qwen3-vl", "internvl"])
def test_the_pixel_budget_lowers_the_token_count(checkpoint, tmp_path, family):
    chat = Chat(("?",), (plain.picture(tmp_path, 0, (128, 64)),))
    small, large = (plain.load(checkpoint(family), max_pixels=pixels).prompter.prompt(chat) for pixels in (1024, 4096))
    assert len(small.ids) < len(large.ids)


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_gpu_agrees_with_the_cpu(checkpoint, tmp_path, family):
    pool = [Variant(path, at % 4, GREEDY) for at, path in enumerate(paper_paths())]
    on_cpu, on_gpu = (sample(plain.load(checkpoint(family), device), tmp_path, pool) for device in ("cpu", "cuda"))
    assert [r.logprob for r in on_gpu] == pytest.approx([r.logprob for r in on_cpu], abs=1e-2)
