"""Tokens per step for a repeated question and for a predicted file: `python -m benchmarks.repeats`.

It asks real servers through the `openai` client, and compares each text with plain decoding's. The
target is SmolLM2-135M in float32, with no draft and a fixed budget of 15 nodes.
"""

import bisect
import inspect
import statistics
import uuid

import openai

from dflash_plugin.cli.client import StepCounter
from dflash_plugin.cli.server import Server
from harness.engine import no_draft
from harness.pairs import SMOL, real_prompts

FLAGS = ["--dtype", "float32", "--max-model-len", "4096", "--max-num-seqs", "4"]
LINES, EDITED_LINES = 100, (20, 50, 80)


def chat(
    server: Server, messages: list, tokens: int, salt: str = "", least: int = 0, **more
) -> tuple:
    """The reply, and its tokens per step. With no `salt`, it finds nothing in the history."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    counter, extra = (
        StepCounter(server),
        {"cache_salt": salt or uuid.uuid4().hex, "min_tokens": least},
    )
    reply = client.chat.completions.create(
        model=server.model,
        messages=messages,
        max_tokens=tokens,
        extra_body=extra,
        **{"temperature": 0} | more,
    )
    return reply, counter.tokens_per_step()


def text_of(reply) -> str:
    return reply.choices[0].message.content


def ask_twice(plain: Server, ours: Server) -> None:
    rates = []
    for messages in real_prompts(2):
        (first, before), (second, after) = (chat(ours, messages, 128, "one") for _ in range(2))
        assert text_of(first) == text_of(second) == text_of(chat(plain, messages, 128)[0])
        rates.append((before, after))
    before, after = zip(*rates, strict=True)
    print(f"{len(rates)} questions: {statistics.geometric_mean(before):.2f} tokens per step.")
    print(f"Repeated: {statistics.geometric_mean(after):.2f}, and at least {min(after):.2f}.")


def with_edits(text: str) -> str:
    """A line changed, one added and one removed."""
    lines, (changed, added, removed) = text.splitlines(keepends=True), EDITED_LINES
    lines[changed] = lines[changed].rstrip() + "  # changed\n"
    lines[added] += "import os\n"
    del lines[removed]
    return "".join(lines)


def predict_a_file(plain: Server, ours: Server, name: str, prompt: str, **settings) -> None:
    """A model this small follows no edit, so the prediction is its own answer with three edits."""
    messages = [{"role": "user", "content": prompt}]
    longer, _ = chat(ours, messages, 1200, least=1200, **settings)
    lines = text_of(longer).splitlines(keepends=True)
    tokens = plain.post("/tokenize", {"prompt": "".join(lines[:LINES])})["count"]
    answer = text_of(chat(plain, messages, tokens, least=tokens, **settings)[0])
    prediction = {"type": "content", "content": with_edits(answer)}
    (first, without), (second, rate) = (
        chat(ours, messages, tokens, least=tokens, **settings, **more)
        for more in ({}, {"prediction": prediction})
    )
    assert text_of(first) == text_of(second) == answer
    details = second.usage.completion_tokens_details
    print(
        f"{name}, {len(answer.splitlines())} lines: {without:.2f} tokens per step, and {rate:.2f} "
        f"with its prediction, of which {details.accepted_prediction_tokens} tokens were accepted "
        f"and {details.rejected_prediction_tokens} rejected."
    )


def main() -> None:
    file = "".join(inspect.getsourcelines(bisect)[0][:LINES])
    speculative = no_draft(15, budget="fixed", history_tokens=1 << 20)
    with Server(SMOL, None, FLAGS) as plain, Server(SMOL, speculative, FLAGS) as ours:
        ask_twice(plain, ours)
        prompt = f"Repeat this code exactly.\n\n```python\n{file}```"
        predict_a_file(plain, ours, "A file in the prompt", prompt)
        prompt = "Write a long Python module with twenty functions for lists."
        predict_a_file(plain, ours, "A new file", prompt, temperature=0.8, seed=3)


if __name__ == "__main__":
    main()
