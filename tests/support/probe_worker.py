"""A worker that records what each rank's speculator does. Its timings differ between ranks."""

import json
import os
from pathlib import Path

import pytest
import torch

from dflash_kernels.attention.move_path import move_path
from dflash_plugin.cpu.communicator import GlooCommunicator
from dflash_plugin.cpu.worker import CpuWorker
from tests.support.clocks import price_steps


class ProbeWorker(CpuWorker):
    def load_model(self, **kwargs):
        super().load_model(**kwargs)
        speculator, collectives = self.model_runner.speculator, []
        if speculator is None:  # An earlier stage of a pipeline.
            return
        propose, name = (
            speculator.propose,
            f"{self.parallel_config.data_parallel_index}-{self.rank}",
        )
        if name != "0-0":
            price_steps(pytest.MonkeyPatch(), free_rows=1, row=0.2, draft=0.5)

        def noting(operation, run):
            return lambda communicator, tensor, *args: (
                collectives.append([operation, list(tensor.shape)]),
                run(communicator, tensor, *args),
            )[1]

        for operation in ("all_reduce", "all_gather"):
            setattr(
                GlooCommunicator, operation, noting(operation, getattr(GlooCommunicator, operation))
            )

        def recorded(*args, **kwargs):
            cache = speculator.model.attentions[0].attn.kv_cache
            before, batch = cache.clone(), args[0] if args else kwargs["input_batch"]
            collectives.clear()
            tokens = propose(*args, **kwargs)
            texts = speculator.req_tokens.total_len[batch.idx_mapping].tolist()
            step = {
                "idle": not args,
                "prefills": bool(batch.has_prefill),
                "collectives": collectives,
                "wrote": not torch.equal(before, cache),
                "proposals": [
                    [speculator.req_tokens.all_token_ids[state, :length].tolist(), drafted]
                    for state, length, drafted, count in zip(
                        batch.idx_mapping, texts, tokens.tolist(), args[5], strict=True
                    )
                    if count and kwargs["num_speculative_tokens"]
                ]
                if args
                else [],
            }
            with (Path(os.environ["PROBE_FOLDER"]) / name).open("a") as file:
                print(json.dumps(step), file=file)
            return tokens

        speculator.propose = recorded


class FaultyWorker(CpuWorker):
    """On the second data rank, it leaves an accepted path where it was verified."""

    def load_model(self, **kwargs):
        super().load_model(**kwargs)
        if self.parallel_config.data_parallel_index == 1:
            move_path.implementation = lambda **_: None
