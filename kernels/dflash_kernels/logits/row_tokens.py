"""The text that each row of logits continues: the committed tokens, then the row's own path."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class RowTokens(NamedTuple):
    expanded_idx_mapping: torch.Tensor  # [rows]
    all_token_ids: torch.Tensor  # [max_num_reqs, max_model_len], ending with each tree's root
    total_len: torch.Tensor  # [max_num_reqs]
    paths: torch.Tensor  # [rows, nodes]: the tokens below the root, down to the row's own
    depths: torch.Tensor  # [rows]

    def path(self, row: int) -> list[int]:
        return self.paths[row, : self.depths[row]].tolist()

    def text(self, row: int) -> list[int]:
        req_idx = self.expanded_idx_mapping[row]
        return self.all_token_ids[req_idx, : self.total_len[req_idx]].tolist() + self.path(row)

    def arguments(self) -> dict[str, torch.Tensor | int]:
        """For a kernel that has a parameter for each field, and for the strides."""
        strides = {
            "all_token_ids_stride": self.all_token_ids.stride(0),
            "nodes": self.paths.shape[1],
        }
        return self._asdict() | strides


@triton.jit
def tokens_at(index, all_token_ids, total_len, path, length):
    """Of one row's text, which has `length` tokens. Outside it they are -1."""
    is_committed = index < total_len
    old = tl.load(all_token_ids + index, is_committed & (index >= 0), -1)
    new = tl.load(path + index - total_len, (index >= total_len) & (index < length), -1)
    return tl.where(is_committed, old, new)
