"""The class that vLLM loads: the backbone, with its embedding, head and context projection."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    WeightsMapper,
    map_draft_quant_config,
)
from vllm.transformers_utils.repo_utils import get_hf_file_bytes, try_get_local_file

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.stored import read_mask_embedding
from dflash_plugin.checkpoint.tensors import TensorCheck, canonical_name
from dflash_plugin.engine import upstream
from dflash_plugin.engine.config import PluginConfig, draft_of
from dflash_plugin.engine.draft.model.backbone import Backbone, BlockAttention

_STACKED = WeightsMapper(
    orig_to_new_stacked={
        **{f".{part}_proj": (".qkv_proj", part) for part in "qkv"},
        **{f".{part}_proj": (".gate_up_proj", i) for i, part in enumerate(("gate", "up"))},
    }
)


class DFlashDraft(nn.Module):
    speculator_config_class = PluginConfig
    packed_modules_mapping: ClassVar = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        speculative = vllm_config.speculative_config
        self.spec = spec = draft_of(speculative)
        self.config = speculative.draft_model_config.hf_config
        self._source = speculative.draft_model_config
        self._quant_config = vllm_config.quant_config
        self._block = speculative.speculator_config.num_query_tokens
        first_layer = speculative.target_model_config.get_total_num_hidden_layers()
        map_draft_quant_config(self._quant_config, _STACKED, "model", first_layer, len(spec.layers))
        self.model = Backbone(vllm_config=vllm_config, first_layer=first_layer, prefix="model")
        self.attentions = [x for x in self.model.modules() if isinstance(x, BlockAttention)]
        self.dtype, self.device = self.model.norm.weight.dtype, self.model.norm.weight.device

        # These two are the target's unless the checkpoint turns out to have its own.
        self.embed_tokens: VocabParallelEmbedding = None
        is_reduced = spec.draft_vocab_size < spec.vocab_size
        self.lm_head: ParallelLMHead = self._own_head() if is_reduced else None
        self.target_ids = torch.arange(spec.draft_vocab_size) if is_reduced else None
        self.mask_embedding: torch.Tensor | None = None
        # vLLM caps, then scales.
        cap = spec.softcap / spec.logit_scale if spec.softcap else None
        self.logits_processor = LogitsProcessor(
            spec.draft_vocab_size, None, spec.logit_scale, soft_cap=cap
        )

        self.key_norms = torch.empty(len(spec.layers), spec.head_size)
        self.context_proj = None
        if all(type(a.qkv_proj.quant_method) is UnquantizedLinearMethod for a in self.attentions):
            width = len(spec.layers) * 2 * self.attentions[0].kv_heads * spec.head_size
            self.context_proj = ReplicatedLinear(
                spec.hidden_size, width, spec.bias, return_bias=False, prefix="context_proj"
            )

    def _own_head(self) -> ParallelLMHead:
        quant_config = self._quant_config if self.spec.keeps_own_head else None
        sizes = (self.spec.draft_vocab_size, self.spec.hidden_size)
        with self.device:
            return ParallelLMHead(
                *sizes, params_dtype=self.dtype, quant_config=quant_config, prefix="lm_head"
            )

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        outer: dict[str, torch.Tensor] = {}

        def of_backbone() -> Iterator[tuple[str, torch.Tensor]]:
            check = None if self._quant_config else TensorCheck(self.spec, self._source.model)
            for stored, tensor in weights:
                if name := canonical_name(stored):
                    if check:
                        check.add(name, tuple(tensor.shape))
                    if name.startswith(("embed_tokens.", "lm_head.", "d2t")):
                        outer[name] = tensor.clone()  # A loader may reuse its buffer.
                    else:
                        yield name, tensor
            if check:
                check.finish()

        AutoWeightsLoader(self.model).load_weights(of_backbone(), mapper=_STACKED)
        offsets = outer.pop("d2t", None)
        if offsets is not None and self.target_ids is not None:
            self.target_ids.copy_(offsets.cpu() + torch.arange(len(offsets)))
        if self.lm_head is None and any(name.startswith("lm_head.") for name in outer):
            self.lm_head = self._own_head()
        if self.embed_tokens is None and "embed_tokens.weight" in outer:
            with self.device:
                sizes = (self.spec.vocab_size, self.spec.hidden_size)
                self.embed_tokens = VocabParallelEmbedding(
                    *sizes, self.dtype, prefix="embed_tokens"
                )
        AutoWeightsLoader(self).load_weights(outer.items())
        self._load_mask_embedding()

    def _load_mask_embedding(self) -> None:
        model, revision = self._source.model, self._source.revision
        if get_hf_file_bytes(source.MASK_EMBEDDING, model, revision) is not None:  # Downloads it.
            path = Path(try_get_local_file(model, source.MASK_EMBEDDING, revision))
            self.mask_embedding = read_mask_embedding(path, self.spec).to(self.device, self.dtype)

    @torch.no_grad()
    def process_weights_after_loading(self) -> None:
        """Gather all layers' context weights. vLLM calls this after any load."""
        self.key_norms.copy_(torch.stack([a.k_norm.weight for a in self.attentions]))
        if self.context_proj is not None:
            queries = self.attentions[0].heads * self.spec.head_size
            for name, fused in self.context_proj.named_parameters():
                fused.copy_(
                    torch.cat([getattr(a.qkv_proj, name)[queries:] for a in self.attentions])
                )

    def project_context(self, features: torch.Tensor) -> torch.Tensor:
        """Joined taps -> [tokens, layers, 2, KV heads, head size], before norm and rotary."""
        mixed, norm = self.model.fc(features.to(self.dtype)), self.model.hidden_norm
        context = upstream.fused_rms_norm(mixed, norm.weight, norm.variance_epsilon)
        if self.context_proj is not None:
            kv = self.context_proj(context)
        else:  # Quantized rows cannot be cut out and joined.
            queries = self.attentions[0].heads * self.spec.head_size
            kv = torch.cat([a.qkv_proj(context)[:, queries:] for a in self.attentions], 1)
        return kv.view(len(context), len(self.attentions), 2, -1, self.spec.head_size)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        embeddings = self.embed_tokens(input_ids).to(self.dtype)
        if self.mask_embedding is not None:  # By place, since an anchor may be the mask's id.
            embeddings.view(-1, self._block, embeddings.shape[1])[:, 1:] = self.mask_embedding
        scale = self.spec.embedding_scale
        return embeddings if scale == 1 else embeddings * scale

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.model(self.embed_input_ids(input_ids), positions)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Over the target's whole vocabulary. Only sampled drafts need that."""
        logits = self.logits_processor(self.lm_head, hidden_states.to(self.lm_head.params_dtype))
        if self.target_ids is None:
            return logits
        spread = logits.new_full((len(logits), self.spec.vocab_size), -torch.inf)
        return spread.index_copy_(1, self.target_ids, logits)
