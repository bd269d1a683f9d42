"""The draft gets the noise with which the target will sample."""

import pytest
import torch

from dflash_kernels.noise.state import NoiseState
from dflash_plugin.engine.propose.candidates import Candidates, Ranking
from dflash_plugin.engine.propose.noise import SharedNoise
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from harness.engine import PLAIN, dflash, engine, greedy
from harness.pairs import tiny_pair, tiny_target, wrapped_pair
from harness.tiny_models import prompts
from tests.support.answers import assert_same
from tests.support.marks import slow

SAMPLED = {"draft_sample_method": "probabilistic"}
PROMPTS = prompts(*range(5, 13))
PARAMS = [greedy(60, temperature=2.0, top_k=16, seed=seed) for seed in range(len(PROMPTS))]


@pytest.fixture(scope="module")
def vllms_sample():
    with engine(tiny_target("dense")):  # It puts the native kernels in place.
        from vllm.v1.worker.gpu.sample import gumbel

    def sample(logits, tokens, uses_fp64=False):
        requests, positions = torch.arange(len(logits)), tokens.total_len.long() - 1
        return gumbel.gumbel_sample(
            logits,
            requests,
            tokens.temperatures,
            tokens.seeds,
            positions,
            True,
            False,
            use_fp64=uses_fp64,
        )

    return sample


def requests(count, temperature=1.0):
    torch.manual_seed(0)
    return RequestTokens(
        all_token_ids=torch.zeros(count, 400, dtype=torch.int32),
        total_len=torch.randint(1, 99, (count,)).int(),
        temperatures=torch.full((count,), temperature),
        seeds=torch.randint(-(2**63), 2**63 - 1, (count,)),
        vocab_size=16,
    )


@pytest.mark.parametrize("uses_fp64", [False, True])
def test_a_draft_that_equals_the_target_chooses_vllms_own_sample(uses_fp64, vllms_sample):
    tokens = requests(24, temperature=0.7)
    noise, logits = SharedNoise(tokens, 16, uses_fp64), torch.randn(24, 16)
    noise.state.weights.fill_(1)
    kept = Candidates(torch.zeros(24, 1, 16, dtype=torch.int64), torch.zeros(24, 1, 1, 16))
    ranking = Ranking(*logits.sort(descending=True), logits.logsumexp(1, keepdim=True))
    chosen = noise.choose(kept, torch.arange(24), ranking, torch.tensor(0))
    assert torch.equal(chosen, vllms_sample(logits, tokens, uses_fp64))
    assert (chosen != logits.argmax(1)).sum() > 8

    noise.share(torch.arange(24), kept)
    assert not kept.probs.flatten(1).argmax(1).any()


@pytest.mark.parametrize(
    ("error", "sureness", "least", "most"),
    [(0.0, 1, 0.9, 1.1), (1.0, 1, 0.65, 0.9), (9, 1, 0, 0.3), (0.0, 0.3, 0.2, 0.4)],
)
def test_the_scale_falls_as_the_draft_knows_less(error, sureness, least, most, vllms_sample):
    """The draft lacks a part of the target's logits, of size `error`. `sureness` scales its own."""
    tokens, everyone = requests(32), torch.arange(32)
    noise = SharedNoise(tokens, 16, uses_fp64=False)
    for _ in range(40):
        known = torch.randn(32, 16)
        probs = (sureness * known / (1 + error**2 / 1.64) ** 0.5).softmax(1)[:, None, None]
        noise.share(everyone, Candidates(torch.arange(16).repeat(32, 1, 1), probs))
        sampled = vllms_sample(known + error * torch.randn(32, 16), tokens)
        tokens.all_token_ids[everyone, tokens.total_len] = sampled.int()
        tokens.total_len.add_(1)
    assert least <= noise.state.weights[1] / noise.state.weights[0] <= most
    noise.state.reset()
    assert torch.equal(noise.state.weights, NoiseState.allocate(1, 1, False).weights)


def config_of(kind, options, **more):
    if kind == "dflash":
        return dflash(tiny_pair("dense").draft, options, **more)
    return wrapped_pair(kind, "dense").with_key(options, **more)


@pytest.mark.parametrize("kind", ["dflash", "draft_model", "dspark", slow("eagle3")])
def test_a_config_that_asks_for_sampled_drafts_keeps_plain_decodings_text(kind):
    with engine(tiny_target("dense")) as e:
        expected = e.generate(PROMPTS, PARAMS)
    lengths = []
    for methods in ({}, SAMPLED | {"rejection_sample_method": "block"}):
        with engine(tiny_target("dense"), config_of(kind, PLAIN, **methods)) as e:
            outputs = e.generate(PROMPTS, PARAMS)
            lengths.append(e.tokens_per_step(outputs))
            assert e.said(f"shared_noise={str(bool(methods)).lower()}")
            assert e.runner.speculator.draft_logits is None
        for output, wanted in zip(outputs, expected, strict=True):
            assert_same(output, wanted)
    assert lengths[1] > lengths[0]


def test_the_target_as_its_own_draft_is_nearly_always_right():
    """So the noise is that of the right position, at every depth."""
    target, lengths = tiny_target("dense"), []
    own = {"method": "draft_model", "model": str(target), "num_speculative_tokens": 4}
    params = [greedy(120, temperature=1.0, seed=seed) for seed in range(len(PROMPTS))]
    for is_shared in (False, True):
        with engine(target, own | {"speculator_options": PLAIN | {"shared_noise": is_shared}}) as e:
            lengths.append(e.tokens_per_step(e.generate(PROMPTS, params)))
    without, shared = (5 - length for length in lengths)
    assert shared < without / 2


def test_vllms_sampler_never_gets_proposals_that_know_its_noise(monkeypatch):
    monkeypatch.setattr(
        "dflash_plugin.engine.runner.model_runner.needs_vllm_sampler", lambda *_: True
    )
    proposals = []
    for is_shared in (False, True):
        options = PLAIN | {"shared_noise": is_shared}
        with engine(tiny_target("dense"), config_of("draft_model", options)) as e:
            proposals.append([e.proposals(x) for x in e.generate(PROMPTS[:2], PARAMS[:2])])
    assert proposals[0] == proposals[1]
