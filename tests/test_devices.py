"""What a GPU would show, found without one: mixed devices, the peak of a step, and the limits that it gets."""

import math
import threading
import weakref
from dataclasses import replace

import numpy
import plain
import pytest
import tiny
import torch
import transformers
from devices import DEVICE, TwoDevices
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ttrl
from ttrl.data.images import Picture
from ttrl.data.pixels import as_shown, drafted
from ttrl.data.types import Question
from ttrl.models import adapters, limits
from ttrl.models.callers_model import CallersModel
from ttrl.models.decoder import Decoder
from ttrl.models.encoder import DiskCache, ImageEncoder
from ttrl.models.load import LoadedModel, load_prompter, wrap_model
from ttrl.models.logprobs import reply_logprobs, token_logprobs
from ttrl.models.paths import STANDARD, LayerPath
from ttrl.models.prompts import Prompt
from ttrl.rewards.functions import majority
from ttrl.rewards.vote import Vote
from ttrl.rollouts.local import CACHE_SHARE, TransformersEngine
from ttrl.rollouts.types import Pool, Sampling, Variant
from ttrl.rollouts.wording import BY_NAME, Wording
from ttrl.training.loop import Visit
from ttrl.training.trainers import option_logprobs


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.OTHERS])
def test_no_operation_mixes_the_host_with_the_device(checkpoint, tmp_path, monkeypatch, family):
    monkeypatch.setattr(limits, "CPU", limits.GPU)
    monkeypatch.setattr("ttrl.models.logprobs._LONG_TOKENS", 6)
    loaded = plain.load(checkpoint(family))
    adapters.add_adapter(loaded, 4, 8, 0.1, 0)
    with TwoDevices(loaded.module) as devices:
        model = wrap_model(loaded.module, loaded.prompter)
        assert type(model.decoder) is type(loaded.decoder) and model.decoder.device == DEVICE
        devices.faults.clear()  # the stock forward of the check makes some masks under vmap, which drops the tag
        adapters.ready_adapter(model, trainable=True)
        questions = plain.mixed_questions(model, tmp_path)[:3]
        paths = [STANDARD, LayerPath(2, 3, 2, tokens="vision"), LayerPath(2, 3, 2, reuse="every-step")]
        pool = [Variant(path, at, Sampling(3.0, 5, 0.9)) for at, path in enumerate(paths)]
        policy = plain.policy(TransformersEngine(model), Wording(max_new_tokens=10))
        (rollouts, *_), named = policy.sample(questions, [pool] * 3), replace(policy, wording=BY_NAME)
        named.sample(questions, [pool] * 3)
        policy.engine.embed(questions[1])

        model.module.train()
        loop = plain.loop_of(named, Pool(2), majority)
        loop.votes = {question.id: Vote.of({"A": 1.0}) for question in questions}
        visits = [Visit(question, 0) for question in questions]
        batch = list(zip(visits, loop.groups(visits, exact=True), strict=True))
        loss = loop.exact_loss(batch, lambda asked: option_logprobs(model, asked, False), 0.02)[0]
        completions = [(model.prompter.prompt(r.request.chat), (*r.token_ids, 70, 71)) for r in rollouts]
        sum([loss, *(one.sum() for one in token_logprobs(model.decoder, completions, 0.6))]).backward()
    assert not devices.faults, devices.faults[0]


@pytest.mark.parametrize(
    "fault",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.cat([there * 2, torch.ones(2)]),
        lambda there: torch.ones(2)[there.detach().long() * 0],
        lambda there: there.detach().numpy(),
        lambda there: there.cpu() @ torch.ones(2, device=there.device),
    ],
)
def test_the_stand_in_catches_planted_faults(fault):
    module = torch.nn.LayerNorm(2)
    with TwoDevices(module) as devices:
        (module.weight * torch.tensor(2.0) + torch.ones(2).to(module.weight.device))[
            torch.arange(1)
        ].detach().cpu().numpy()
        assert not devices.faults
        fault(module.weight)
    assert devices.faults


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.most, self._now, self._seen = 0, 0, set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        given = {id(one.untyped_storage()) for one in tree_leaves(arguments) if isinstance(one, torch.Tensor)}
        for storage in (one.untyped_storage() for one in tree_leaves(result) if isinstance(one, torch.Tensor)):
            if id(storage) not in self._seen | given:
                self._seen.add(id(storage))
                self._now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.most = max(self.most, self._now)
        return result

    def _free(self, storage, size):
        self._seen.remove(storage)
        self._now -= size


@pytest.mark.parametrize(("family", "names"), [("qwen3-vl", 40), ("qwen3.5", 40), ("qwen3.5", 166)])
def test_a_step_keeps_to_its_room_and_uses_it_on_a_model_of_real_size(checkpoint, monkeypatch, family, names):
    prompter = load_prompter(checkpoint(family))
    text = prompter.config.text_config
    text.update({"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_hidden_layers": 24})
    if family == "qwen3.5":
        text.update(
            {f"linear_{part}_head_dim": 128 for part in ("key", "value")} | {"layer_types": text.layer_types * 3}
        )
        text.update({f"linear_num_{part}_heads": 16 for part in ("key", "value")})
    with torch.device("meta"):
        module = transformers.AutoModelForImageTextToText.from_config(prompter.config, dtype=torch.bfloat16)
        decoder = Decoder(module.requires_grad_(False), prompter.family, ImageEncoder(module, prompter))
        adapters.add_adapter(LoadedModel(module, prompter, decoder, []), 32, 64, 0.0, 0)
    replies = tuple((20 + name, 9, 8, 7) for name in range(names))
    wanted = {STANDARD: [(Prompt((first, *range(255)), group=str(first)), replies) for first in range(2)]}

    def peak(room):
        monkeypatch.setattr(decoder, "room", lambda _: room)
        with Peak() as memory:
            reply_logprobs(decoder, wanted)[STANDARD].sum().backward()
        module.zero_grad()
        return memory.most

    least, most = peak(0), peak(math.inf)
    assert least < most / 4 and 0.8 * most / 2 < peak(most / 2) < most / 2 + least
    assert peak(1.25 * most) == pytest.approx(most, rel=0.01), "nothing is recomputed that fits"


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "text"])
def test_pictures_that_are_read_ahead_and_encoded_together_get_their_own_features(
    checkpoint, tmp_path, monkeypatch, family
):
    pictures = [plain.picture(tmp_path, seed, (40, 32) if seed % 4 else (24, 56)) for seed in range(12)]
    alone = plain.load(checkpoint(family)).decoder.encoder
    expected, calls, threads = list(map(alone, pictures)), [], set()
    monkeypatch.setattr(limits, "CPU", limits.GPU)
    model = plain.load(checkpoint(family))
    encode, load = model.module.model.get_image_features, Picture.load
    monkeypatch.setattr(model.module.model, "get_image_features", lambda **given: calls.append(1) or encode(**given))
    monkeypatch.setattr(Picture, "load", lambda *given: threads.add(threading.current_thread()) or load(*given))
    model.decoder.encoder.expect(pictures)
    for ours, theirs in zip(map(model.decoder.encoder, pictures), expected, strict=True):
        torch.testing.assert_close(vars(ours), vars(theirs), atol=1e-4, rtol=1e-4)
    assert len(calls) <= 4 and threading.current_thread() not in threads


def test_a_large_jpeg_is_decoded_at_the_scale_that_is_needed(tmp_path):
    Image.radial_gradient("L").resize((4000, 3000)).convert("RGB").save("large.jpg")
    whole = as_shown(Image.open("large.jpg"), 512**2)
    assert drafted(Image.open("large.jpg"), 512**2).size == (1000, 750)
    assert numpy.abs(numpy.subtract(Picture("large.jpg").load(512**2), whole, dtype=int)).max() <= 3


def test_a_folder_too_large_for_the_disk_cache_leaves_its_first_photos_there(tmp_path):
    keys, entry = [f"{0:032x}-{at:032x}" for at in range(30)], {"levels": torch.zeros(2500)}
    for _ in range(2):
        store, hits = DiskCache(tmp_path, 105_000), 0
        for key in keys:
            hits += bool(store.read(key) or store.write(key, entry))
    assert hits == len(list(tmp_path.glob("0*"))) == 8


def test_a_photo_is_prefilled_once_for_all_its_voters_and_questions(small, monkeypatch):
    rows = [{"image": f"data/{at % 2}.png", "question": f"Why {at}?", "choices": ["red", "tan"]} for at in range(6)]
    photos, trees, inputs = {Picture(row["image"]).digest for row in rows}, [], Decoder.tree_inputs
    monkeypatch.setattr(Decoder, "tree_inputs", lambda *given: trees.append(made := inputs(*given)) or made)
    ttrl.predict(**small | {"data": rows})
    assert sum(lane.images[0].digest in photos for one in trees for lane in one.tree.leaders) == 2


def test_four_questions_that_reason_share_a_batch_of_a_2b_model_on_24_gb(checkpoint, tmp_path):
    engine = TransformersEngine(model := plain.load(checkpoint("qwen3-vl")))
    engine.limits, engine.max_cached_tokens = limits.GPU, 24 * 2**30 // CACHE_SHARE // (28 * 8 * 128 * 6)
    questions = [Question(str(at), "x" * 1000, (plain.picture(tmp_path, at),)) for at in range(8)]
    policy = plain.policy(engine, Wording(reasoning=True))
    requests = [policy.request(question, Variant(), row) for question in questions for row in range(9)]
    assert len(model.prompter.prompt(requests[0].chat).ids) > 1000
    assert len(engine._next_chunk(requests, limits.GPU.rows)) == 4 * 9


def test_a_callers_model_on_another_device_is_refused_before_it_is_moved(checkpoint):
    held = CallersModel(plain.load(checkpoint()).module)
    with pytest.raises(ttrl.UserError, match="Training runs on cpu:1, and the model is on cpu"):
        held._check_trainable(DEVICE)
