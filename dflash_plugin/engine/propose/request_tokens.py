"""What proposals may read of the requests."""

from typing import NamedTuple

import torch


class RequestTokens(NamedTuple):
    """All are by req_idx."""

    all_token_ids: torch.Tensor  # [max_num_reqs, max length]: the prompt and the output so far
    total_len: torch.Tensor  # [max_num_reqs]
    temperatures: torch.Tensor  # [max_num_reqs]
    seeds: torch.Tensor  # [max_num_reqs]
    vocab_size: int  # A prompt may hold other ids, such as an image's, which cannot be embedded.
