"""What a launcher needs to know of the GPU to size its tiles and its grid."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Limits(NamedTuple):
    multiprocessors: int
    shared_memory: int  # Bytes for one program.


# The interpreter runs programs in turn. A few are enough for work to be split among them.
_INTERPRETER = Limits(multiprocessors=4, shared_memory=227 * 1024)


@cache
def limits(device: torch.device) -> Limits:
    if device.type != "cuda":
        return _INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    return Limits(properties.multi_processor_count, properties.shared_memory_per_block_optin)
