"""What drafting may read of the requests. A request keeps one row, its req_idx, while it runs."""

from typing import NamedTuple

import torch


class RequestTokens(NamedTuple):
    all_token_ids: torch.Tensor  # [max_num_reqs, max length]: the prompt and the output so far
    total_len: torch.Tensor  # [max_num_reqs]
    temperatures: torch.Tensor  # [max_num_reqs]
    vocab_size: int  # A prompt may hold other ids, such as an image's, which cannot be embedded.
