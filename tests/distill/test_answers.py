"""The answers, aux layers and labels that training reads."""

import copy
import itertools
import math
import random
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
import transformers

from dflash_plugin.cli.prompts import stream_records
from dflash_plugin.distill.answering import Answerer, Ending, Prompt
from dflash_plugin.distill.chat import Chat
from dflash_plugin.distill.corpus import Corpus, save_texts
from dflash_plugin.distill.folding import fold_query_heads
from dflash_plugin.distill.teacher import Teacher
from harness.pairs import SMOL, tiny_pair, tiny_target
from harness.tiny_models import FAMILIES, FIRST_WORD, load_target, prompts

AUX_LAYERS = (2, -1, 0)
STOP = FIRST_WORD + 5


def answered(model, asked, stops=frozenset({STOP}), length=12):
    answerer = Answerer(Teacher(model), AUX_LAYERS, stops, length, 256)
    return answerer.answer(asked, 0, math.inf, lambda count: None)


def assert_is_the_targets_own(model, text):
    whole = model(text.tokens[None], output_hidden_states=True, use_cache=False)
    probs, start = whole.logits[0, :-1].softmax(-1), text.answer_start
    assert text.tokens[start:].tolist() == probs[start - 1 :].argmax(-1).tolist()
    labelled = probs.gather(1, text.label_ids[:-1].long())[start - 1 :]
    torch.testing.assert_close(
        text.label_probs[start - 1 : -1].float(), labelled, atol=2e-3, rtol=0
    )
    aux_layer_ids = torch.stack(
        [whole.hidden_states[layer_id + 1][0, :-1] for layer_id in AUX_LAYERS], 1
    )
    torch.testing.assert_close(text.states[:-1].float(), aux_layer_ids, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_rows_of_any_length_get_what_they_would_alone(family):
    if family == "gpt2":
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=128, n_embd=32, n_layer=4, n_head=2, initializer_range=0.5
        )
        model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    else:
        model = load_target(tiny_target(family))
    (shared,) = prompts(5, seed=9)
    fold_query_heads(folded := copy.deepcopy(model))
    texts = answered(folded, [Prompt(shared + own) for own in prompts(3, 4, 20, 9, 9, 14, 5, 6)])
    assert len(texts) >= 6
    for text in texts:
        assert_is_the_targets_own(model, text)
        answer = text.tokens[text.answer_start :].tolist()
        assert STOP not in answer[:-1] and (answer[-1] == STOP or len(answer) == 12)


def test_aux_layers_that_were_not_stored_are_computed_again(tmp_path):
    model = load_target(tiny_pair("dense").target)
    texts = answered(model, [Prompt(tokens) for tokens in prompts(4, 11)], set())
    save_texts(texts, AUX_LAYERS, tmp_path / "with")
    save_texts(texts, (), tmp_path / "without")
    corpus = Corpus([tmp_path / "with", tmp_path / "without"], Teacher(model), AUX_LAYERS)
    assert len(corpus) == 4 and corpus.answer_tokens == 48
    for index in range(4):
        assert_is_the_targets_own(model, corpus[index])


def test_a_chat_model_writes_varied_prompts_inside_its_template(monkeypatch):
    monkeypatch.setattr("dflash_plugin.distill.answering.WRITTEN_TOKENS", 10)
    chat = Chat(SMOL, {})
    openers = [chat.opener(random.Random(i)) for i in range(200)]
    assert len({tuple(opener.tokens) for opener in openers}) > 150
    for text in answered(load_target(SMOL), openers[:2] * 2, chat.stops, 2):
        prompt = chat.tokenizer.decode(text.tokens[: text.answer_start])
        written = prompt.partition("user\n")[2].partition("<|im_end|>")[0]
        assert prompt == chat.tokenizer.decode(chat.encode([{"role": "user", "content": written}]))
        assert len(written.split()) > 3 and written.count("```") % 2 == 0


@pytest.mark.parametrize("form", ["{}", "[{}]"], ids=["lines", "list"])
def test_a_large_file_is_read_in_little_memory(form, tmp_path):
    records = ("\n" if form == "{}" else ",\n").join(['{"prompt":\n"%s"}' % ("a" * 1000)] * 5000)
    (tmp_path / "a.json").write_text(form.format(records))
    tracemalloc.start()
    try:
        places = sum(1 for _ in stream_records(tmp_path / "a.json"))
        assert places == 5000 and tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


def test_a_prompt_that_is_still_being_written_late_is_ended_and_answered(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(
        "dflash_plugin.distill.answering.time", SimpleNamespace(monotonic=ticks.__next__)
    )
    endless = Ending(is_due=lambda _: False, tokens=lambda _: [FIRST_WORD], longest=1)
    answerer = Answerer(Teacher(load_target(tiny_target("dense"))), AUX_LAYERS, set(), 100, 256)
    passes = []
    texts = answerer.answer([Prompt(x, endless) for x in prompts(3, 3)], 0, 20, passes.append)
    answer_tokens = sum(len(text.tokens) - text.answer_start for text in texts)
    assert len(texts) == 2 and sum(each.answered for each in passes) == answer_tokens >= 16


def test_tools_and_their_results_reach_the_template():
    chat = Chat(str(tiny_target("dense")), {})
    chat.tokenizer.chat_template = (
        "{{ tools[0].function.name }}{% for m in messages %} {{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    )
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Cold?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3"},
    ]
    tokens = chat.encode(messages, [{"type": "function", "function": {"name": "weather"}}])
    assert chat.tokenizer.decode(tokens) == "weather Cold? Oslo 3"
