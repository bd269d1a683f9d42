"""`"vllm_xargs": {"dflash": 0}`, with which a request does not speculate."""

from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from vllm import SamplingParams

from dflash_plugin.engine.log import logger

_SWITCH: TypeAdapter[bool | float] = TypeAdapter(bool | Annotated[float, Field(ge=0, le=0)])


def opts_out(params: SamplingParams) -> bool:
    for key, value in (params.extra_args or {}).items():
        if key.lower() != "dflash" or value is None:
            continue
        try:
            return not _SWITCH.validate_python(value)
        except ValidationError:
            logger.warning_once(
                f'dflash-plugin ignores "dflash": {value!r:.40} in a request\'s vllm_xargs. Give '
                '0, false or "off" to turn speculation off for it.'
            )
    return False
