"""vLLM gives handlers only to loggers under its own name."""

from vllm.logger import init_logger

logger = init_logger("vllm.dflash_plugin")
