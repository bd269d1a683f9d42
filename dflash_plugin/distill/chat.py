"""Turns conversations into the target's tokens, and starts prompts for the target to finish."""

import copy
import json
import random
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from dflash_plugin.distill.answering import Ending, Prompt
from dflash_plugin.distill.settings import Messages
from dflash_plugin.distill.teacher import loading

_OPENERS: dict[str, Any] = json.loads(Path(__file__).with_name("openers.json").read_bytes())
_SLOT = "@@prompt@@"


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """As vLLM hands it on: its text in one string, and a tool call's arguments as an object."""
    content = message.get("content") or ""
    if isinstance(content, list):
        if others := {part["type"] for part in content} - {"text"}:
            raise ValueError(f"it has a part of type {min(others)!r}")
        content = "\n".join(part["text"] for part in content)
    message = copy.deepcopy(message) | {"content": content}
    for call in message.get("tool_calls") or ():
        if isinstance(arguments := call["function"].get("arguments"), str):
            call["function"]["arguments"] = json.loads(arguments or "{}")
    return message


class Chat:
    def __init__(self, name: str, template_arguments: dict[str, Any], **hub: Any) -> None:
        with loading("tokenizer", name):
            self.tokenizer = AutoTokenizer.from_pretrained(name, **hub)
        self.stops = {self.tokenizer.eos_token_id} - {None}
        self._arguments = template_arguments

    def _render(self, messages: Messages, **arguments: Any) -> str:
        """A model with no chat template continues the messages as they are."""
        if not self.tokenizer.chat_template:
            return "\n".join(message["content"] for message in messages)
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **self._arguments | arguments
        )

    def _tokens(self, text: str, is_start: bool = True) -> list[int]:
        adds = is_start and not self.tokenizer.chat_template
        return self.tokenizer.encode(text, add_special_tokens=adds, verbose=False)

    def encode(
        self,
        messages: Messages,
        tools: list[dict[str, Any]] | None = None,
        template_arguments: dict[str, Any] | None = None,
    ) -> list[int]:
        arguments = dict(template_arguments or {})
        if tools:
            arguments["tools"] = tools
        return self._tokens(self._render(list(map(_for_template, messages)), **arguments))

    def spare_token(self) -> int:
        """One for masks: best a special token that no chat contains, else the rarest."""
        used = {*self.encode([{"role": "user", "content": "?"}]), *self.stops}
        added = self.tokenizer.added_tokens_decoder
        spare = [number for number, token in added.items() if token.special and number not in used]
        return self.tokenizer.mask_token_id or max(spare, default=self.tokenizer.vocab_size - 1)

    def opener(self, rng: random.Random) -> Prompt:
        """A user's turn with its first words, of a kind drawn by the kinds' weights."""
        kinds = list(_OPENERS["kinds"].values())
        (kind,) = rng.choices(kinds, [kind["weight"] for kind in kinds])
        text = "".join(rng.choice(part) for part in kind["parts"])
        for name, words in _OPENERS["words"].items():
            while f"<{name}>" in text:
                text = text.replace(f"<{name}>", rng.choice(words), 1)
        text = text.replace("<number>", str(round(2 ** rng.uniform(1, 8))))
        before, _, after = self._render([{"role": "user", "content": _SLOT}]).partition(_SLOT)
        least, ends = rng.randint(*kind["least_tokens"]), tuple(kind["ends"])
        closings = [self._tokens(fence + after, False) for fence in ("", "\n```")]

        def is_due(written: list[int]) -> bool:
            return len(written) >= least and self.tokenizer.decode(written[-3:]).endswith(ends)

        def closing(written: list[int]) -> list[int]:
            """Left in an open code fence, a model would only close it."""
            return closings[(text + self.tokenizer.decode(written)).count("```") % 2]

        return Prompt(self._tokens(before + text), Ending(is_due, closing, len(closings[1])))
