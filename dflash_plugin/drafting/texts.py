"""What drafting may read of the requests. A request keeps one state index while it runs."""

from typing import NamedTuple

import torch

NEVER = 1 << 30  # A length that no text reaches.


class Texts(NamedTuple):
    tokens: torch.Tensor  # [states, max length]: the prompt and the output so far
    lengths: torch.Tensor  # [states]
    temperatures: torch.Tensor  # [states]
