"""Drives the engine's core step by step, with sessions of several turns, as `AsyncLLM` would."""

from dataclasses import dataclass, field

import pytest

from tests.support.answers import TOLERANCE, logprobs


@dataclass
class Turn:
    text: list[int]  # All that comes before its answer.
    params: object
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    is_over: bool = False


class Traffic:
    def __init__(self, e):
        self._llm, self.scheduler = e.llm.llm_engine, e.core.scheduler
        self.turns, self.latest = [], {}
        self._update, self.scheduler.update_from_output = (
            self.scheduler.update_from_output,
            self._note,
        )

    def _note(self, scheduler_output, model_output):
        by_client = self._update(scheduler_output, model_output)
        for output in (each for outputs in by_client.values() for each in outputs.outputs):
            turn, count = self.latest[output.request_id], len(output.new_token_ids)
            rows = model_output.logprobs.slice_request(
                model_output.req_ids.index(output.request_id), count
            )
            turn.tokens += output.new_token_ids
            turn.logprobs += rows.logprobs[:, 0].tolist()
            turn.is_over = output.finish_reason is not None
        return by_client

    def send(self, name, tokens, params, resumable=False):
        """A name that is known continues its session, without the last token of its answer."""
        before = self.latest.get(name)
        text = [*before.text, *before.tokens[:-1], *tokens] if before else tokens
        self.latest[name] = Turn(text, params)
        self.turns.append(self.latest[name])
        prompt = {"type": "token", "prompt_token_ids": list(tokens)}
        request = self._llm.input_processor.process_inputs(
            name, prompt, params.clone(), ("generate",), resumable=resumable
        )
        self._llm.engine_core.add_request(request)

    def abort(self, name):
        self._llm.engine_core.abort_requests([name])
        del self.latest[name]

    def step(self):
        self._llm.engine_core.get_output()

    def finish_turns(self):
        for _ in range(2000):
            if all(turn.is_over for turn in self.latest.values()):
                return
            self.step()
        raise AssertionError("the engine is stuck")


def assert_as_plain_decoding(plain, turns):
    """`plain` reads each turn's text as a prompt of its own."""
    expected = plain.generate([turn.text for turn in turns], [turn.params for turn in turns])
    for turn, wanted in zip(turns, expected, strict=True):
        count = None if turn.is_over else len(turn.tokens)
        assert turn.tokens == list(wanted.outputs[0].token_ids[:count])
        assert turn.logprobs == pytest.approx(logprobs(wanted)[:count], abs=TOLERANCE)
