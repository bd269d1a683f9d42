"""What a launcher needs to know of the GPU to size its tiles and its grid."""

from functools import cache
from typing import NamedTuple

import torch


class Limits(NamedTuple):
    multiprocessors: int
    architecture: int  # 90 for Hopper; 0 for Triton's interpreter.


# The interpreter runs programs in turn. A few are enough for work to be split among them.
_INTERPRETER = Limits(multiprocessors=4, architecture=0)


@cache
def limits(device: torch.device) -> Limits:
    if device.type != "cuda":
        return _INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Limits(properties.multi_processor_count, 10 * properties.major + properties.minor)
