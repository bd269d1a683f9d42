"""A chat request's `prediction`, and its counts in the usage. This runs in the API server."""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ValidationError
from vllm.exceptions import VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.renderers import TokenizeParams

from dflash_plugin.engine.compat.config import our_options
from dflash_plugin.engine.compat.patch import add_fields, set_fields
from dflash_plugin.engine.log import logger

PREDICTION_KEY = "dflash_prediction"  # In `vllm_xargs`, for its token ids.
_RUN = 3  # After an edit, fewer tokens in common may be chance.


class _Part(BaseModel):
    type: Literal["text"]
    text: str


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Prediction(BaseModel):
    type: Literal["content"]
    content: Annotated[list[_Part], BeforeValidator(_as_parts)]


def _refusal(cause: str) -> VLLMValidationError:
    return VLLMValidationError(cause, parameter="prediction")


def _text_of(prediction: object) -> str:
    try:
        parts = _Prediction.model_validate(prediction).content
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, ("prediction", *fault["loc"])))
        found = "missing" if fault["type"] == "missing" else f"{fault['input']!r:.80}"
        raise _refusal(
            f'{name} is {found}. A prediction must be {{"type": "content", "content": TEXT}}, '
            'where TEXT is a string or a list of {"type": "text", "text": STRING}.'
        ) from None
    # Half of a surrogate pair is valid JSON, but no tokenizer takes it.
    return "".join(part.text for part in parts).encode(errors="replace").decode()


async def _tokenize(text: str, renderer: Any, max_model_len: int) -> list[int]:
    size = f"{len(text)} characters"
    if len(text) <= max_model_len * renderer.get_tokenizer().max_chars_per_token:
        params = TokenizeParams(max_total_tokens=None, add_special_tokens=False)
        tokenized = await renderer.tokenize_prompt_async({"prompt": text}, params)
        if len(token_ids := tokenized["prompt_token_ids"]) <= max_model_len:
            return token_ids
        size = f"{len(token_ids)} tokens"
    raise _refusal(
        f"The prediction has {size}, which is longer than this model's context of {max_model_len} "
        "tokens. Shorten it, or leave it out."
    )


async def read_prediction(chat: Any, request: Any) -> "PredictionUsage | None":
    """Passes it on to the workers. `chat` is vLLM's handler of chat completions."""
    given = (request.model_extra or {}).get("prediction")
    if given is None or not (options := our_options(chat.engine_client.vllm_config)):
        return None
    text = _text_of(given)
    token_ids = (
        await _tokenize(text, chat.renderer, chat.model_config.max_model_len) if text else []
    )
    if not options["lookup"]:
        logger.warning_once(
            'dflash-plugin ignores a request\'s prediction, because lookup is off. Set "lookup": '
            "true in speculator_options."
        )
        return None
    set_fields(request, vllm_xargs=(request.vllm_xargs or {}) | {PREDICTION_KEY: token_ids})
    return PredictionUsage(token_ids)


def count_accepted(predicted: list[int], answer: list[int]) -> int:
    """The predicted tokens that the answer has in runs. Each counts once."""
    places = defaultdict(list)
    for place in range(len(predicted) - _RUN + 1):
        places[tuple(predicted[place : place + _RUN])].append(place)
    accepted, cursor, is_following = set(), 0, True
    for index, token in enumerate(answer):
        is_following = is_following and predicted[cursor : cursor + 1] == [token]
        if not is_following and (found := places.get(tuple(answer[index : index + _RUN]))):
            first = bisect_left(found, cursor)
            nearest = [found[(first + n) % len(found)] for n in range(min(len(found), 16))]
            cursor = max(nearest, key=lambda at: _count_common(predicted, at, answer, index))
            is_following = True
        if is_following:
            accepted.add(cursor)
            cursor += 1
    return len(accepted)


def _count_common(predicted: list[int], place: int, answer: list[int], index: int) -> int:
    pairs = list(zip(predicted[place : place + 32], answer[index : index + 32], strict=False))
    return next((count for count, (x, y) in enumerate(pairs) if x != y), len(pairs))


class PredictionUsage:
    """It compares texts, so the counts do not depend on the load or on what was verified."""

    def __init__(self, token_ids: list[int]) -> None:
        self._predicted = token_ids
        self._answers: dict[int, list[int]] = defaultdict(list)  # By choice.

    async def watch(self, outputs: AsyncGenerator[RequestOutput]) -> AsyncIterator[RequestOutput]:
        """Chat gets each token once: in deltas, or only at the end."""
        async with aclosing(outputs):
            async for output in outputs:
                for choice in output.outputs:
                    self._answers[choice.index] += choice.token_ids
                yield output

    async def add_to(self, response: Any) -> Any:
        from vllm.entrypoints.serve.engine.protocol import CompletionTokenUsageInfo

        if usage := getattr(response, "usage", None):  # An error has none.
            counts = (count_accepted(self._predicted, each) for each in self._answers.values())
            accepted = await asyncio.to_thread(sum, counts)
            add_fields(
                details := usage.completion_tokens_details or CompletionTokenUsageInfo(),
                accepted_prediction_tokens=accepted,
                rejected_prediction_tokens=len(self._predicted) * len(self._answers) - accepted,
            )
            set_fields(usage, completion_tokens_details=details)
        return response

    async def add_to_stream(self, chunks: AsyncGenerator[Any]) -> AsyncIterator[Any]:
        """Only the last chunk, which has the whole usage, has no choices."""
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk if getattr(chunk, "choices", None) else await self.add_to(chunk)
