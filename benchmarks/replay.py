"""Tokens per step on recorded conversations, with no model: `python -m benchmarks.replay FILE`.

Each turn of the assistant is a request, and its recorded text stands for the target's answer. The
requests go one at a time through our lookup and tree builder, and through vLLM's `suffix`. All
verify the same number of rows in a step, and start with nothing stored.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from dflash_plugin.cli.arguments import positive
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts.files import read_records
from dflash_plugin.cli.prompts.messages import read_messages
from dflash_plugin.cli.prompts.nested import key_of
from harness.lookup import LookupTrees, Suffix, use_this_devices_kernels
from harness.pairs import SMOL

_KEYS = ("messages", "conversations", "conversation", "traj")


class Turn(NamedTuple):
    group: str
    prompt: list[int]
    answer: list[int]


def text_of(message: dict[str, Any]) -> str:
    """With tool calls as Qwen writes them."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    for call in message.get("tool_calls") or ():
        name, arguments = json.dumps(call["function"]["name"]), call["function"]["arguments"]
        content += f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'
    return content


def read_turns(
    path: Path, group_by: str | None, encode: Callable[[str], list[int]]
) -> Iterator[Turn]:
    """In ChatML."""
    for place, record in read_records(path, None):
        if isinstance(record, CommandError):
            raise record
        fields = {key_of(k): v for k, v in record.items()} if isinstance(record, dict) else {}
        turns = next((fields[key] for key in _KEYS if isinstance(fields.get(key), list)), None)
        if turns is None:
            raise CommandError(f"{place} has no list of messages. Name it one of {_KEYS}.")
        if group_by and key_of(group_by) not in fields:
            raise CommandError(f"{place} has no {group_by!r}, among {list(fields)}.")
        try:
            messages = read_messages(turns)
        except ValueError as error:
            raise CommandError(f"{place} cannot be read: {error}.") from None
        text: list[int] = []
        for message in messages:
            prompt = text + encode(f"<|im_start|>{message['role']}\n")
            body = encode(text_of(message) + "<|im_end|>")
            if message["role"] == "assistant":
                yield Turn(str(fields[key_of(group_by)]) if group_by else "all", prompt, body)
            text = prompt + body + encode("\n")


def replay(turns: list[Turn], nodes: int, history_tokens: int) -> Iterator[str]:
    """The lines of a table. The groups come in the order in which the file first has them."""
    groups = list(dict.fromkeys(turn.group for turn in turns))
    turns = sorted(turns, key=lambda turn: groups.index(turn.group))
    sizes = (max(len(turn.prompt) + len(turn.answer) for turn in turns), nodes)
    systems = {
        "Lookup in its own text": LookupTrees(*sizes, 0),
        "`suffix`": Suffix(*sizes, history_tokens),
        "`suffix`, with matches of up to 64": Suffix(*sizes, history_tokens, longest_match=64),
        "Lookup with the history": LookupTrees(*sizes, history_tokens),
    }
    columns = {group: [group] for group in groups}
    if len(groups) > 2:
        columns["After the first"] = groups[1:]
    yield f"| Tokens per step | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"
    for name, system in systems.items():
        tokens, steps = Counter(), Counter()
        for turn in turns:
            tokens[turn.group] += len(turn.answer) - 1
            steps[turn.group] += system.serve(turn.prompt, turn.answer)
        rates = (
            sum(tokens[x] for x in each) / max(sum(steps[x] for x in each), 1)
            for each in columns.values()
        )
        yield f"| {name} | {' | '.join(f'{rate:.2f}' for rate in rates)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a record for each conversation")
    parser.add_argument("--group-by", metavar="FIELD", help="serve and report by this field")
    parser.add_argument("--num-speculative-tokens", type=positive, default=15)
    parser.add_argument("--history-tokens", type=positive, default=1 << 20)
    parser.add_argument("--tokenizer", default=SMOL)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    encode = cache(lambda text: tokenizer.encode(text, add_special_tokens=False))
    try:
        turns = list(read_turns(arguments.path, arguments.group_by, encode))
    except (CommandError, OSError) as error:
        parser.error(str(error))
    if not turns:
        parser.error(f"{arguments.path} has no turn of the assistant.")
    use_this_devices_kernels()
    print(f"{len(turns)} requests")
    for line in replay(turns, arguments.num_speculative_tokens, arguments.history_tokens):
        print(line, flush=True)


if __name__ == "__main__":
    main()
