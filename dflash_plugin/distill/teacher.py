"""The frozen target, as transformers runs it."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from transformers.cache_utils import DynamicLayer

from dflash_plugin.checkpoint import source
from dflash_plugin.distill.errors import DistillError
from dflash_plugin.distill.folding import fold_query_heads

_CACHE_KEYS = ("cache", "cache_params", "past_key_values")


class _RoomyLayer(DynamicLayer):
    """Writes in place. transformers' own layer copies the whole cache for every token."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self._room, self._length = room, 0
        self._stores: list[torch.Tensor] = []

    def update(self, *states: Any, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._stores:
            self.lazy_initialization(*states[:2])
            self._stores = [x.new_empty(*x.shape[:2], self._room, x.shape[3]) for x in states[:2]]
        start, self._length = self._length, self._length + states[0].shape[2]
        for store, new in zip(self._stores, states, strict=False):
            store[:, :, start : self._length] = new
        self.keys, self.values = (store[:, :, : self._length] for store in self._stores)
        return self.keys, self.values

    def reorder_cache(self, rows: torch.Tensor) -> None:
        places = torch.arange(len(rows), device=rows.device)
        for i, old in enumerate(self._stores):
            grows = len(rows) > len(old)
            new = old.new_empty(len(rows), *old.shape[1:]) if grows else old[: len(rows)]
            moved = places if grows else places[rows != places]
            new[moved, :, : self._length] = old[rows[moved], :, : self._length]
            self._stores[i] = new


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DistillError(
            f"transformers cannot load the {what} of {name!r} ({reason}). "
            "Give the folder or hub id of a causal language model."
        ) from None


def read_config(name: str, **hub: Any) -> Any:
    source.find_config(name, hub["revision"])  # Its errors say more than transformers' do.
    with loading("config", name):
        return AutoConfig.from_pretrained(name, **hub)


def _dtype_for_cpu(stored: torch.dtype | None) -> str:
    """Many processors only emulate the narrow types."""
    has_units = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bfloat16" if stored == torch.bfloat16 and has_units else "float32"


class Teacher:
    def __init__(self, model: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        self.device = model.device
        self.embedding = model.get_input_embeddings().weight
        self.head = model.get_output_embeddings().weight
        if (width := self.head.shape[1]) != model.config.get_text_config().hidden_size:
            raise DistillError(
                f"The target's embeddings are {width} wide and its layers are not, so a draft "
                "cannot share them. Use another speculative method for it."
            )
        takes = inspect.signature(model.forward).parameters
        self._last_row = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self._cache_key = next((key for key in _CACHE_KEYS if key in takes), _CACHE_KEYS[-1])
        self._layers = model.config.get_text_config().num_hidden_layers

    @classmethod
    def load(cls, name: str, device: torch.device, dtype: str, **hub: Any) -> "Teacher":
        if dtype == "auto" and device.type == "cpu":
            dtype = _dtype_for_cpu(read_config(name, **hub).dtype)
        with loading("weights", name):
            model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **hub).to(device)
        if device.type == "cpu":
            fold_query_heads(model)
        return cls(model)

    @property
    def stops(self) -> set[int]:
        ids = self.model.generation_config.eos_token_id
        return {ids} if isinstance(ids, int) else set(ids or ())

    def new_cache(self, room: int) -> Any:
        cache = DynamicCache(config=self.model.config)
        cache.layers = [_RoomyLayer(room) if type(x) is DynamicLayer else x for x in cache.layers]
        return cache

    @torch.no_grad()
    def read(
        self, tokens: torch.Tensor, aux_layer_ids: Sequence[int], cache: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The states [texts, tokens, aux layers, hidden size], and each text's next logits."""
        with self._last_layers_output(is_wanted=self._layers - 1 in aux_layer_ids) as last:
            output = self.model(
                tokens.to(self.device),
                output_hidden_states=True,
                use_cache=cache is not None,
                **{self._cache_key: cache},
                **self._last_row,
            )
        by_layer = [*output.hidden_states[: self._layers], *last]
        return torch.stack(
            [by_layer[layer_id + 1] for layer_id in aux_layer_ids], 2
        ), output.logits[:, -1].float()

    @contextmanager
    def _last_layers_output(self, is_wanted: bool) -> Iterator[list[torch.Tensor]]:
        """transformers reports it after the final norm, and vLLM before."""
        outputs: list[torch.Tensor] = []
        if not is_wanted:
            yield outputs
            return

        def keep(layer: nn.Module, inputs: object, output: torch.Tensor | tuple) -> None:
            outputs.append(output[0] if isinstance(output, tuple) else output)

        lists = (x for x in self.model.get_decoder().modules() if isinstance(x, nn.ModuleList))
        layers = next(each for each in lists if len(each) == self._layers)
        with layers[-1].register_forward_hook(keep):
            yield outputs
