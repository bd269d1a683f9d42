"""The prompts of a run, in batches. Batch 0 is held out from training."""

import hashlib
import random
from array import array
from typing import IO, Any, Protocol

import numpy as np
from jinja2 import TemplateError

from dflash_plugin.distill.answering import Prompt
from dflash_plugin.distill.chat import Chat
from dflash_plugin.distill.errors import DistillError
from dflash_plugin.distill.settings import Conversations, Settings

_LEAST_ANSWER = 2
_SORTED_BATCHES = 8  # Prompts of like length share a batch, within runs of this many batches.
_WRITTEN_PROMPTS = 2048
ENDLESS = 1 << 40


class Questions(Protocol):
    count: int
    origin: str  # Differs if the prompts do.

    def take(self, places: range) -> list[Prompt]: ...


def held_out_count(count: int) -> int:
    return min(128, -(-count // 10))


def batch_places(count: int, size: int, number: int) -> range:
    """Empty beyond the last batch."""
    end = held_out_count(count) + number * size
    return range(end - size if number else 0, min(end, count))


class WrittenQuestions:
    """Openers that the target finishes. With a time limit there is no end to them."""

    origin = "written by the target"

    def __init__(self, chat: Chat, settings: Settings, max_length: int) -> None:
        self._chat, self._seed, self._max_length = chat, settings.seed, max_length
        self.count = settings.num_prompts or (ENDLESS if settings.time_limit else _WRITTEN_PROMPTS)

    def take(self, places: range) -> list[Prompt]:
        prompts = [self._chat.opener(random.Random(f"{self._seed} {i}")) for i in places]
        if (longest := max(prompt.longest_given for prompt in prompts)) + 8 > self._max_length:
            raise DistillError(
                f"The target takes {self._max_length} tokens, too few to write and answer a prompt "
                f"whose given part has {longest}. Raise --max-model-len, or give --dataset-path."
            )
        return prompts


class GivenQuestions:
    """The user's prompts, each once. Their tokens wait in `store`; memory holds only offsets."""

    def __init__(
        self,
        conversations: Conversations,
        chat: Chat,
        settings: Settings,
        max_length: int,
        store: IO[bytes],
    ) -> None:
        self._store, self._ends = store, array("q", [0])
        hashes, digest = array("q"), hashlib.sha256()
        for place, request in conversations.requests:
            try:
                tokens = _encode(chat, request)
            except DistillError as error:
                conversations.skip(place, str(error))
                continue
            if len(tokens) + _LEAST_ANSWER <= max_length:
                data = array("i", tokens).tobytes()
                self._ends.append(self._ends[-1] + store.write(data))
                hashes.frombytes(hashlib.blake2b(data, digest_size=8).digest())
                digest.update(data)
            elif settings.skip_overlong:
                reason = f"its {len(tokens)} tokens leave no room for an answer in {max_length}."
                conversations.skip(place, reason)
            else:
                raise DistillError(
                    f"{place} has {len(tokens)} tokens, which leaves no room for an answer in "
                    f"{max_length}. Shorten it, leave out --no-skip-overlong, or raise "
                    "--max-model-len if the target takes more."
                )
        distinct = np.sort(np.unique(hashes, return_index=True)[1])
        self._order = np.random.default_rng(settings.seed).permutation(distinct)[
            : settings.num_prompts
        ]
        self.count = len(self._order)
        self.origin = f"{len(hashes)} with the checksum {digest.hexdigest()[:16]}"
        if self.count < 2:
            raise DistillError(
                f"Too few different prompts ({self.count}): one is held out, and training needs "
                "another. Give more, or leave out --dataset-path for the target to write its own."
            )
        lengths, run = np.diff(self._ends), _SORTED_BATCHES * settings.max_num_seqs
        for start in range(held_out_count(self.count), self.count, run):
            part = self._order[start : start + run]
            part[:] = part[lengths[part].argsort(kind="stable")]

    def take(self, places: range) -> list[Prompt]:
        prompts = []
        for index in self._order[places.start : places.stop]:
            self._store.seek(start := self._ends[index])
            prompts.append(
                Prompt(array("i", self._store.read(self._ends[index + 1] - start)).tolist())
            )
        return prompts


def _encode(chat: Chat, request: dict[str, Any]) -> list[int]:
    try:
        tokens = chat.encode(
            request["messages"], request.get("tools"), request.get("chat_template_kwargs")
        )
    except (TemplateError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise DistillError(
            f"it does not pass the target's chat template ({error}). "
            "Give each message a role that the target knows, and text as its content."
        ) from None
    if not tokens:
        raise DistillError("it has no tokens.")
    return tokens
