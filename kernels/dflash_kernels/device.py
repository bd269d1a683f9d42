"""What a launcher needs to know of the GPU to size its tiles and its grid."""

from functools import cache
from typing import NamedTuple

import torch


class Limits(NamedTuple):
    multiprocessors: int
    architecture: int  # 90 for Hopper; 0 for Triton's interpreter.
    shared_memory: int  # The most bytes that one program may have.


# The interpreter runs programs in turn. A few are enough for work to be split among them.
_INTERPRETER = Limits(multiprocessors=4, architecture=0, shared_memory=0)


@cache
def limits(device: torch.device) -> Limits:
    if device.type != "cuda":
        return _INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Limits(
        multiprocessors=properties.multi_processor_count,
        architecture=10 * properties.major + properties.minor,
        shared_memory=properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )
