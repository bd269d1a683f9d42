"""The text that each row of logits continues: the committed tokens, then the row's own path."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Array


class RowTokens(NamedTuple):
    expanded_idx_mapping: Array  # [rows]
    all_token_ids: Array  # [max_num_reqs, max_model_len], ending with each tree's root
    total_len: Array  # [max_num_reqs]
    paths: Array  # [rows, nodes]: the tokens below the root, down to the row's own
    depths: Array  # [rows]

    def arguments(self) -> dict[str, torch.Tensor | int]:
        """For a kernel that has a parameter for each field, and for the strides."""
        strides = {
            "all_token_ids_stride": self.all_token_ids.stride(0),
            "nodes": self.paths.shape[1],
        }
        return self._asdict() | strides


def has_phrase(row_tokens: RowTokens, row: int, start: int, phrase: Array) -> bool:
    """Whether a row's text has `phrase` from `start` on. For the references, so on arrays."""
    req_idx = row_tokens.expanded_idx_mapping[row]
    committed = row_tokens.all_token_ids[req_idx, : row_tokens.total_len[req_idx]]
    if start < 0:
        return False
    for index, token in enumerate(phrase, start):
        depth = index - len(committed)
        if token != (committed[index] if depth < 0 else row_tokens.paths[row, depth]):
            return False
    return True


@triton.jit
def tokens_at(index, all_token_ids, total_len, path, length):
    """Of one row's text, which has `length` tokens. Outside it they are -1."""
    is_committed = index < total_len
    old = tl.load(all_token_ids + index, is_committed & (index >= 0), -1)
    new = tl.load(path + index - total_len, (index >= total_len) & (index < length), -1)
    return tl.where(is_committed, old, new)
