"""Finished answers, in which later requests of the same scope look up."""

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d

from dflash_kernels.matches.history import CONTEXT, HistoryState
from dflash_kernels.matches.index_history import index_history
from dflash_plugin.engine.scheduler.history import Answer


class History:
    def __init__(self, max_num_reqs: int, device: torch.device) -> None:
        """It has room for one token until `allocate`, which waits for the memory profile."""
        self._max_num_reqs, self._device = max_num_reqs, device
        self._scopes: dict[str, int] = {}  # Of unfinished requests. With 0, the answer is not kept.
        self.allocate(1)

    def allocate(self, capacity: int) -> None:
        """Before any graph that will serve is captured."""
        with self._device:
            self.state = HistoryState.allocate(capacity, self._max_num_reqs)
        self.capacity, self._end = capacity, 0

    def add_request(self, req_id: str, req_idx: int, scope: int) -> None:
        self._scopes.setdefault(req_id, scope)
        self.state.req_scopes[req_idx].fill_(scope)  # An assignment would wait for a GPU.

    def finish(self, req_ids: set[str], answers: dict[str, Answer]) -> None:
        self.write([(self._scopes.get(req_id, 0), answer) for req_id, answer in answers.items()])
        for req_id in req_ids:
            self._scopes.pop(req_id, None)

    def clear(self) -> None:
        """Also of the answers that are being written."""
        self.state.clear()
        self._end = 0
        self._scopes = dict.fromkeys(self._scopes, 0)

    def write(self, answers: list[tuple[int, Answer]]) -> None:
        """Each has its scope. They overwrite the oldest."""
        records = [_record(scope, each) for scope, each in answers if scope and each.token_ids]
        if not records:
            return
        rows = np.concatenate(records, 1)[:, -self.capacity :].copy()
        rows[0, 0], rows[1, : CONTEXT + 1] = -1, 0  # The first may have lost its start.
        start, self._end = self._end, self._end + rows.shape[1]
        token_ids, scopes = async_tensor_h2d(rows, self._device)
        first = start % self.capacity
        before_wrap = min(len(scopes), self.capacity - first)
        for ring, new in ((self.state.token_ids, token_ids), (self.state.scopes, scopes)):
            ring[first : first + before_wrap].copy_(new[:before_wrap])
            ring[: len(new) - before_wrap].copy_(new[before_wrap:])
        async_tensor_h2d([start, self._end], out=self.state.newest)
        index_history(history=self.state)


def _record(scope: int, answer: Answer) -> np.ndarray:
    """Its tokens, and their scopes."""
    text = answer.prompt_end + answer.token_ids
    record = np.full((2, CONTEXT + 1 + len(answer.token_ids)), [[-1], [0]])
    record[0, -len(text) :] = text
    record[1, CONTEXT + 1 :] = scope
    return record
