"""Keeps the routes' timings between starts, under vLLM's cache folder."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from vllm import envs

from dflash_plugin.engine.log import logger
from dflash_plugin.engine.verify.layers.attention.routes import Candidates, Size, Timings

_Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_ENTRY = TypeAdapter(list[tuple[Size, dict[str, _Microseconds]]])


def path_for(facts: Mapping[str, object]) -> Path:
    """`facts` are all that the timings depend on."""
    digest = hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()
    return Path(envs.VLLM_CACHE_ROOT) / "dflash_plugin" / f"attention-{digest[:32]}.json"


def read_timings(path: Path, candidates: Mapping[int, Candidates]) -> dict[Size, Timings]:
    """What is missing or damaged is left out, and so is measured again."""
    try:
        stored = _ENTRY.validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return {}
    return {
        size: timings
        for size, timings in stored
        if size.rows in candidates and timings.keys() == candidates[size.rows].by_name.keys()
    }


def write_timings(path: Path, timings: Mapping[Size, Timings]) -> None:
    """Several workers may write at once."""
    own = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        own.write_bytes(_ENTRY.dump_json(list(timings.items())))
        own.replace(path)
    except OSError as error:
        logger.warning_once(f"dflash-plugin will time attention at each start: {error}.")
