"""The answers that clients have predicted for their running requests."""

from typing import Annotated

import torch
from pydantic import Field, TypeAdapter, ValidationError
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData

from dflash_kernels.matches.lookup import MAX_MATCH
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from dflash_plugin.engine.scheduler.prediction import PREDICTION_KEY

_MOST_TOKENS = 4 << 20  # 16 MiB, for all requests together.


class Predictions:
    def __init__(self, req_tokens: RequestTokens) -> None:
        max_num_reqs, max_model_len = req_tokens.all_token_ids.shape
        longest = MAX_MATCH + max_model_len
        with req_tokens.total_len.device:
            size = min(max_num_reqs * longest, max(_MOST_TOKENS, longest))
            self.token_ids = torch.zeros(size, dtype=torch.int32)
            self.spans = torch.zeros(max_num_reqs, 2, dtype=torch.int32)
            self.cursors = torch.zeros(max_num_reqs, dtype=torch.int32)
        self._held: dict[int, range] = {}  # By req_idx: its part of `token_ids`.
        token_id = Annotated[int, Field(ge=0, lt=req_tokens.vocab_size)]
        self._reader: TypeAdapter[list[int]] = TypeAdapter(
            Annotated[list[token_id], Field(max_length=max_model_len)]
        )

    def add_request(self, req_idx: int, request: NewRequestData) -> None:
        self.remove_request(req_idx)
        params = request.sampling_params
        if not (given := params and params.extra_args and params.extra_args.get(PREDICTION_KEY)):
            return
        try:
            predicted = self._reader.validate_python(given)
        except ValidationError:
            return logger.warning_once(
                f'dflash-plugin ignores a request\'s "{PREDICTION_KEY}". Give a list of token ids '
                "that is no longer than the context."
            )
        # After its prompt's end, its first tokens are a match of full length.
        prompt_end = request.prefill_token_ids[: request.prompt_len][-MAX_MATCH:]
        record = [-1] * (MAX_MATCH - len(prompt_end)) + prompt_end + predicted
        if (start := self._find_room(len(record))) is None:
            return logger.warning_once(
                "dflash-plugin serves a request without its prediction, because those of the "
                f"running requests fill the {len(self.token_ids)} tokens that it keeps."
            )
        self._held[req_idx] = held = range(start, start + len(record))
        async_tensor_h2d(record, out=self.token_ids[held.start : held.stop])
        async_tensor_h2d([start + MAX_MATCH, len(predicted)], out=self.spans[req_idx])
        self.cursors[req_idx].zero_()

    def remove_request(self, req_idx: int) -> None:
        if self._held.pop(req_idx, None):
            self.spans[req_idx].zero_()

    def _find_room(self, size: int) -> int | None:
        start = 0
        for held in sorted(self._held.values(), key=lambda each: each.start):
            if held.start - start >= size:
                break
            start = held.stop
        return start if start + size <= len(self.token_ids) else None
