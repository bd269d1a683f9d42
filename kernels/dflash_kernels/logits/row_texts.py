"""The text that each row of logits continues: the committed tokens, then the row's own path."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class RowTexts(NamedTuple):
    expanded_idx_mapping: torch.Tensor  # [rows]
    committed: torch.Tensor  # [max_num_reqs, max_model_len], ending with each tree's root
    num_committed: torch.Tensor  # [max_num_reqs]
    paths: torch.Tensor  # [rows, nodes]: the tokens below the root, down to the row's own
    depths: torch.Tensor  # [rows]

    def path(self, row: int) -> list[int]:
        return self.paths[row, : self.depths[row]].tolist()

    def text(self, row: int) -> list[int]:
        req_idx = self.expanded_idx_mapping[row]
        return self.committed[req_idx, : self.num_committed[req_idx]].tolist() + self.path(row)

    def arguments(self) -> dict[str, torch.Tensor | int]:
        """For a kernel that has a parameter for each field, and for the strides."""
        strides = {"committed_stride": self.committed.stride(0), "nodes": self.paths.shape[1]}
        return self._asdict() | strides


@triton.jit
def tokens_at(index, committed, num_committed, path, length):
    """Of one row's text, which has `length` tokens. Outside it they are -1."""
    is_committed = index < num_committed
    old = tl.load(committed + index, is_committed & (index >= 0), -1)
    new = tl.load(path + index - num_committed, (index >= num_committed) & (index < length), -1)
    return tl.where(is_committed, old, new)
