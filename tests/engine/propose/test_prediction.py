"""A client's prediction of the answer."""

from types import SimpleNamespace

import openai
import pytest

from dflash_kernels import checks
from dflash_plugin.cli.client import StepCounter
from dflash_plugin.engine.scheduler.prediction import count_accepted
from harness.engine import TREES, dflash, engine, greedy, no_draft
from harness.lookup import LookupTrees, use_this_devices_kernels
from harness.pairs import tiny_pair
from harness.tiny_models import MAX_LENGTH, VOCAB, prompts
from tests.support.answers import ERRATIC, assert_same
from tests.support.gpu_emulation import emulate_gpu
from tests.support.graphs import use_graph_stand_in
from tests.support.serving import serve

ALONE = no_draft(11, budget="fixed")
(PROMPT,) = prompts(20)


def predicting(token_ids, tokens=120):
    return greedy(tokens, seed=1, extra_args={"dflash_prediction": token_ids}, **ERRATIC)


@pytest.mark.parametrize("has_draft", [False, True])
def test_it_finds_its_place_after_each_edit_and_serves_that_request_alone(has_draft, monkeypatch):
    pair = tiny_pair("dense")
    emulate_gpu(monkeypatch)
    use_graph_stand_in(monkeypatch)
    with engine(pair.target, dflash(pair.draft, TREES) if has_draft else ALONE) as e:
        (plain,) = e.generate([PROMPT], predicting(None))
        answer = list(plain.outputs[0].token_ids)
        edited = [*answer[:30], 1, *answer[31:60], 2, 3, 4, 5, *answer[60:90], *answer[94:]]
        predictions = [answer, edited, answer[::-1], None]
        outputs = e.generate([PROMPT] * 4, list(map(predicting, predictions)))
        outputs += e.generate([PROMPT] * 4, predicting(None))  # In the same rows.
        whole, mended, *others = (e.tokens_per_step([output]) for output in outputs)
        assert whole > 7 and mended > 4 and max(others) < 2
        assert 180 < e.own_metric("accepted_prediction_tokens") < 240
    for output in outputs:
        assert_same(output, plain)


def test_the_gpus_kernels_propose_it_from_the_first_step(monkeypatch):
    with engine(tiny_pair("dense").target, ALONE) as e:
        (plain,) = e.generate([PROMPT], predicting(None, 25))
        answer = list(plain.outputs[0].token_ids)
        for op in (*checks.TREE_OPS, checks.walk_tree):
            monkeypatch.setattr(op, "implementation", op.triton)
        (output,) = e.generate([PROMPT], predicting(answer, 25))
        assert e.proposals(output)[len(PROMPT)] == answer[1:12]
        assert e.step_lengths(output) == [12, 12]
    assert_same(output, plain)


@pytest.mark.newer_only
def test_among_passages_that_are_alike_it_keeps_to_the_one_that_it_has_reached():
    use_this_devices_kernels()
    text = [token for line in range(12) for token in (*range(100, 140), 500 + line)]
    lookup, params = LookupTrees(600, 15, 0), predicting(text)
    request = SimpleNamespace(sampling_params=params, prefill_token_ids=[1], prompt_len=1)
    without = lookup.serve([1], text)
    lookup.builder.lookup.predictions.add_request(0, request)
    assert lookup.serve([1], text) <= 1.15 * len(text) / 16 < without


def test_bad_ids_and_a_full_pool_cost_only_the_prediction(monkeypatch):
    monkeypatch.setattr("dflash_plugin.engine.propose.predictions._MOST_TOKENS", 0)
    with engine(tiny_pair("dense").target, ALONE) as e:
        (plain,) = e.generate([PROMPT], predicting(None, 30))
        bad = ["text", [VOCAB], [-1], [1.5], [[1]], [2**63], 7, [1] * (MAX_LENGTH + 1)]
        outputs = e.generate([PROMPT] * len(bad), [predicting(each, 30) for each in bad])
        assert len(e.said('ignores a request\'s "dflash_prediction"')) == 1

        longest = [*plain.outputs[0].token_ids, *[0] * (MAX_LENGTH - 30)]
        for _ in range(2):  # The second time, the first one's room is free again.
            outputs += e.generate([PROMPT] * 2, predicting(longest, 30))
            assert [e.tokens_per_step([each]) > 7 for each in outputs[-2:]] == [True, False]
        assert e.said("serves a request without its prediction")
    for output in outputs:
        assert_same(output, plain)


@pytest.mark.parametrize(
    ("answer", "accepted"),
    [
        ("abcdefghijkl", 12),
        ("ab", 2),
        ("abcdXfghijkl", 11),
        ("XYabcdefXYghijkl", 12),
        ("abcijkl", 7),
        ("ghijklabcdef", 12),
        ("abcdefabcdef", 6),
        ("lkjihgfedcba", 0),
        ("", 0),
    ],
)
def test_accepted_tokens_are_those_that_the_answer_has_in_runs(answer, accepted):
    assert count_accepted(list(b"abcdefghijkl"), list(answer.encode())) == accepted


@pytest.mark.timeout(300)
def test_through_the_openai_client():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    speculative = no_draft(11, budget="fixed", history_tokens=9000)
    flags = ("--chat-template", template)
    with serve(tiny_pair("dense").target, speculative, *flags, VLLM_SERVER_DEV_MODE="1") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        letters = server.post("/tokenize", {"prompt": "abcdefghijklmnopqrstuvw"})["tokens"]

        def chat(salt, **more):
            counter, extra = StepCounter(server), {"allowed_token_ids": letters, "cache_salt": salt}
            reply = client.chat.completions.create(
                model=server.model,
                messages=[{"role": "user", "content": "hello"}],
                **{"temperature": 2, "seed": 1, "max_tokens": 90, "extra_body": extra} | more,
            )
            return (list(reply) if more.get("stream") else reply), counter.tokens_per_step()

        def counts(reply):
            details = reply.usage.completion_tokens_details
            return details.accepted_prediction_tokens, details.rejected_prediction_tokens

        plain, slow_rate = chat("0")
        text = plain.choices[0].message.content
        assert len(text) == 90 and plain.usage.completion_tokens_details is None
        edited = {"type": "content", "content": text[:40] + "XY" + text[40:]}
        reply, rate = chat("1", prediction=edited)
        assert reply.choices[0].message.content == text and counts(reply) == (90, 2)
        assert rate > max(6, 1.5 * slow_rate)
        assert reply.usage.completion_tokens == 90

        parts = [{"type": "text", "text": each} for each in (text[:9], text[9:], "XYZ")]
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        (*chunks, last), _ = chat("2", prediction=edited | {"content": parts}, **streaming)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert counts(last) == (90, 3)
        assert sum(counts(chat("3", prediction=edited, n=2)[0])) == 2 * 92
        assert counts(chat("4", prediction=edited | {"content": ""})[0]) == (0, 0)

        for prediction, cause in (
            ("text", "prediction is 'text'. A prediction must be"),
            ({"content": "a"}, "prediction.type is missing"),
            (edited | {"type": "file"}, "prediction.type is 'file'"),
            (edited | {"content": 5}, "prediction.content is 5"),
            (edited | {"content": [{"type": "text"}]}, "prediction.content.0.text is missing"),
            (
                edited | {"content": "a" * (MAX_LENGTH + 1)},
                f"has {MAX_LENGTH + 1} tokens, which is",
            ),
            (edited | {"content": "a" * 10**6}, "has 1000000 characters, which is longer than"),
        ):
            with pytest.raises(openai.BadRequestError) as refusal:
                chat("5", prediction=prediction, stream=True)
            assert cause in refusal.value.body["message"] and refusal.value.param == "prediction"

        # The history, across processes.
        assert chat("0")[1] > max(6, 1.5 * slow_rate)
        client.post(
            f"{server.url}/collective_rpc", body={"method": "reset_history"}, cast_to=object
        )
        before = server.metrics("dflash:accepted_history_tokens_total")
        assert chat("0")[0].choices[0].message.content == text
        assert server.metrics("dflash:accepted_history_tokens_total") == before > [0]
