"""Real `vllm serve` processes on loopback."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from dflash_plugin.cli.server import Server, reserve_port
from harness.tiny_models import MAX_LENGTH
from tests.support.warm import PYTHONPATH, WarmProcess

TINY_FLAGS = [
    *("--dtype", "float32", "--max-model-len", str(MAX_LENGTH), "--max-num-seqs", "8"),
    *("--block-size", "16", "--kv-cache-memory-bytes", str(16 << 20)),
]
_reservations = []


def free_port():
    """It stays reserved, or any connection could take it while its server starts."""
    _reservations.append(reserve_port())
    return str(_reservations[-1].getsockname()[1])


class WarmServer(Server):
    def _start_process(self):
        module = "vllm.entrypoints.cli.main"
        return WarmProcess(module, self._arguments, self._variables, self._log.name)


def serve(target, speculative, *flags, is_cold=False, **environment):
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "PYTHONPATH": PYTHONPATH, **environment}
    return (Server if is_cold else WarmServer)(
        str(target), speculative, [*TINY_FLAGS, *flags], environment=environment, start_seconds=400
    )


def complete(server, prompt, tokens=30, **settings):
    """Shaped like the engine's own output, for the oracles."""
    body = {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    (choice,) = server.post("/v1/completions", body | settings)["choices"]
    answer = SimpleNamespace(token_ids=choice["token_ids"], logprobs=None)
    if choice["logprobs"]:
        answer.cumulative_logprob = sum(choice["logprobs"]["token_logprobs"])
    return SimpleNamespace(prompt_token_ids=prompt, outputs=[answer])


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]
