"""The GPUs that `--card` names."""

import argparse
import re
from typing import NamedTuple

_GIB = {  # Of the memory that the driver reports, rounded down.
    "A10G": 22, "L4": 22, "RTX4090": 23.5, "RTX5090": 31, "A100-40GB": 39, "L40S": 44, "A100": 79,
    "H100": 79, "H100-NVL": 93, "RTX-PRO-6000": 94.5, "H20": 95, "H200": 139.5, "B200": 178,
    "GB200": 184, "B300": 267,
}  # fmt: skip


class Card(NamedTuple):
    name: str
    nbytes: int


def _letters(name: str) -> str:
    return re.sub(r"nvidia|[-_ ]", "", name.lower())


def card(text: str) -> Card:
    """An argument's type."""
    wanted = _letters(text)
    for name, gibibytes in _GIB.items():
        if wanted in (_letters(name), _letters(name) + "80gb"):
            return Card(name, int(gibibytes * 2**30))
    if (size := re.fullmatch(r"([1-9]\d{0,3}(?:\.\d+)?)(gib|gb)", wanted)) is not None:
        unit = 2**30 if size[2] == "gib" else 10**9
        return Card(f"card of {text}", int(float(size[1]) * unit))
    raise argparse.ArgumentTypeError(
        f"{text!r} is not one of {', '.join(_GIB)}. For another, give its memory, as in 48GiB"
    )
