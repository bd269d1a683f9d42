"""What a worker does for the history, on a GPU and on the CPU alike."""

from typing import Any

from dflash_plugin.engine.log import logger
from dflash_plugin.engine.ranks import log_once_per_engine
from dflash_plugin.engine.runner.model_runner import TreeRunner
from dflash_plugin.options.history import check_history_fits, count_history_bytes


class HistoryWorker:
    model_runner: Any

    def reset_history(self) -> None:
        """Users call this by its name, through `collective_rpc`."""
        if isinstance(self.model_runner, TreeRunner):
            self.model_runner.reset_history()

    def count_missing_history_tokens(self) -> int:
        """`history_tokens`, if this rank has yet to take their memory."""
        runner = self.model_runner
        if not isinstance(runner, TreeRunner) or not (history := runner.speculator.history):
            return 0
        wanted = runner.speculator.options.history_tokens
        return wanted if history.capacity != wanted else 0

    def allocate_history(self, room: int | None = None) -> int:
        """Returns the bytes that it took, of `room`."""
        if not (tokens := self.count_missing_history_tokens()):
            return 0
        if room is not None:
            check_history_fits(tokens, room)
        with self.model_runner.runtime_pool():
            self.model_runner.speculator.history.allocate(tokens)
        size = count_history_bytes(tokens)
        log_once_per_engine(
            logger.info_once,
            f"dflash-plugin keeps {tokens} tokens of finished answers, in {size / 2**20:.1f} MiB "
            "on each rank. Requests with the same cache_salt and LoRA adapter share them.",
        )
        return size
