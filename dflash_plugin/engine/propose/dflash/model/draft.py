"""The class that vLLM loads: the backbone, with its embedding, head and context projection."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional as F
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    WeightsMapper,
    map_draft_quant_config,
)
from vllm.transformers_utils.repo_utils import get_hf_file_bytes, try_get_local_file

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.stored import read_mask_embedding
from dflash_plugin.checkpoint.tensors import ServingCheck, canonical_name
from dflash_plugin.engine.compat.layers import fused_rms_norm, leave_out_of_reloads
from dflash_plugin.engine.config.resolved import draft_of
from dflash_plugin.engine.config.speculative import PluginConfig
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.propose.dflash.model.attention import ContextStore, DraftAttention
from dflash_plugin.engine.propose.dflash.model.backbone import Backbone
from dflash_plugin.engine.propose.dflash.model.gqa import GQADraftAttention, GQAStore
from dflash_plugin.engine.propose.dflash.model.mla import MLADraftAttention, MLAStore

_MLP = {".gate_proj": (".gate_up_proj", 0), ".up_proj": (".gate_up_proj", 1)}
_QKV = {f".{part}_proj": (".qkv_proj", part) for part in "qkv"}


def _with_rows(table: torch.Tensor, count: int) -> torch.Tensor:
    """Cut short, or filled up with zeros."""
    if len(table) >= count:
        return table[:count]
    return F.pad(table, (0, 0, 0, count - len(table)))


def _make_store(spec: DraftSpec, backbone: Backbone) -> ContextStore:
    modules = list(backbone.modules())
    if spec.mla:
        return MLAStore(spec, [x for x in modules if isinstance(x, MLADraftAttention)])
    return GQAStore(spec, [x for x in modules if isinstance(x, GQADraftAttention)])


class DFlashDraft(nn.Module):
    """It reads and proposes the target's ids, whatever its checkpoint's `vocab_size`."""

    speculator_config_class = PluginConfig
    has_own_embed_tokens = False  # With this attribute, a pipeline's last rank loads the target's.
    packed_modules_mapping: ClassVar = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        speculative = vllm_config.speculative_config
        self._stored_spec = spec = draft_of(speculative)
        self.config = speculative.draft_model_config.hf_config
        self._source = speculative.draft_model_config
        self.vocab_size = speculative.target_model_config.get_vocab_size()
        # A mask beyond the target's ids is embedded by its place, so any id can stand for it.
        self.spec = spec if spec.mask_id < self.vocab_size else replace(spec, mask_id=0)
        self._quant_config = vllm_config.quant_config
        self._block = speculative.speculator_config.num_query_tokens
        first_layer = speculative.target_model_config.get_total_num_hidden_layers()
        self._stacked = WeightsMapper(orig_to_new_stacked=_MLP if spec.mla else _MLP | _QKV)
        map_draft_quant_config(
            self._quant_config, self._stacked, "model", first_layer, len(spec.layers)
        )
        self.model = Backbone(vllm_config=vllm_config, first_layer=first_layer, prefix="model")
        self.attentions = [x for x in self.model.modules() if isinstance(x, DraftAttention)]
        self.dtype, self.device = self.model.norm.weight.dtype, self.model.norm.weight.device

        # These two are the target's unless the checkpoint turns out to have its own.
        self.embed_tokens: VocabParallelEmbedding = None
        self.lm_head: ParallelLMHead = None
        self.target_ids: torch.Tensor | None = None  # Of the head's rows, if not the first ids.
        is_reduced = spec.draft_vocab_size < min(spec.vocab_size, self.vocab_size)
        if is_reduced and vllm_config.load_config.load_format == "dummy":  # No tensor will say so.
            self.lm_head = self._own_head()
            self.target_ids = torch.arange(spec.draft_vocab_size)
        self.mask_embedding: torch.Tensor | None = None
        # vLLM caps, then scales.
        cap = spec.softcap / spec.logit_scale if spec.softcap else None
        self.logits_processor = LogitsProcessor(
            max(self.vocab_size, spec.draft_vocab_size), None, spec.logit_scale, soft_cap=cap
        )

        self.context_store = _make_store(spec, self.model)
        leave_out_of_reloads(self.context_store)
        self._is_loaded = False
        self._has_mask_file = False
        self.shared_names: list[str] = []  # Those of its modules that are the target's.

    def _own_head(self) -> ParallelLMHead:
        quant_config = self._quant_config if self.spec.keeps_own_head else None
        sizes = (self.spec.draft_vocab_size, self.spec.hidden_size)
        with self.device:
            head = ParallelLMHead(
                *sizes, params_dtype=self.dtype, quant_config=quant_config, prefix="lm_head"
            )
            record_metadata_for_reloading(head)
        return head

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """The first call brings a whole checkpoint. An update may bring a few tensors at a time."""
        outer: dict[str, torch.Tensor] = {}

        def of_backbone() -> Iterator[tuple[str, torch.Tensor]]:
            check = None if self._quant_config else ServingCheck(self.spec, self._source.model)
            for stored, tensor in weights:
                if name := canonical_name(stored):
                    if check:
                        check.add(name, tuple(tensor.shape))
                    if name.startswith(("embed_tokens.", "lm_head.", "d2t")):
                        outer[name] = tensor.clone()  # A loader may reuse its buffer.
                    elif name.endswith("_codebook"):
                        yield name, _with_rows(tensor, self.vocab_size)
                    else:
                        yield name, tensor
            if check and not self._is_loaded:
                check.finish()

        AutoWeightsLoader(self.model).load_weights(of_backbone(), mapper=self._stacked)
        self._load_mask_embedding(outer.get("embed_tokens.weight"))
        offsets = outer.pop("d2t", None)
        outer = self._without_shared(outer)
        if self.lm_head is None and any(name.startswith("lm_head.") for name in outer):
            self.lm_head = self._own_head()
        if offsets is not None and self.lm_head is not None and "lm_head" not in self.shared_names:
            self._load_target_ids(offsets)
        if (table := outer.get("embed_tokens.weight")) is not None:
            outer["embed_tokens.weight"] = _with_rows(table, self.vocab_size)
            self._prepare_embedding()
        AutoWeightsLoader(self).load_weights(outer.items())

    def _without_shared(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """An update of the draft must not change the target."""
        own = {k: v for k, v in tensors.items() if k.partition(".")[0] not in self.shared_names}
        for name in sorted(tensors.keys() - own.keys()):
            logger.warning_once(f"dflash-plugin ignores the draft's {name}: it uses the target's.")
        return own

    def _load_target_ids(self, offsets: torch.Tensor) -> None:
        if self.target_ids is None and not offsets.any():
            return
        if self.target_ids is None and self._is_loaded:
            raise DraftError("The update has a d2t, and the draft had none. Restart the server.")
        ids = offsets.cpu().long() + torch.arange(len(offsets), device="cpu")
        if self.target_ids is None:  # On a reload it keeps its address, which graphs hold.
            self.target_ids = torch.empty_like(ids, device=self.device)
        self.target_ids.copy_(ids.clamp(0, self.vocab_size - 1))

    def _prepare_embedding(self) -> None:
        if self.embed_tokens is None:
            with self.device:
                self.embed_tokens = VocabParallelEmbedding(
                    self.vocab_size, self.spec.hidden_size, self.dtype, prefix="embed_tokens"
                )
                record_metadata_for_reloading(self.embed_tokens)

    def _load_mask_embedding(self, own_table: torch.Tensor | None) -> None:
        model, revision, spec = self._source.model, self._source.revision, self._stored_spec
        if not self._is_loaded:  # This downloads it.
            content = get_hf_file_bytes(source.MASK_EMBEDDING, model, revision)
            self._has_mask_file = content is not None
            if content is not None:
                path = Path(try_get_local_file(model, source.MASK_EMBEDDING, revision))
                self.mask_embedding = read_mask_embedding(path, spec).to(self.device, self.dtype)
        if self._has_mask_file or spec.mask_id < self.vocab_size:
            return
        if own_table is not None and spec.mask_id < len(own_table):
            if self.mask_embedding is None:
                self.mask_embedding = torch.empty(
                    spec.hidden_size, dtype=self.dtype, device=self.device
                )
            self.mask_embedding.copy_(own_table[spec.mask_id])
        elif not self._is_loaded:
            raise DraftError(
                f"{model}: mask_token_id {spec.mask_id} is outside the target's {self.vocab_size} "
                "ids, and the draft has no embedding for it. Use a draft that was trained for this "
                "target."
            )

    @torch.no_grad()
    def process_weights_after_loading(self) -> None:
        """vLLM calls this after any load, and at the end of an update."""
        self.context_store.gather_weights()
        self._is_loaded = True

    def free_block_weights(self) -> int:
        """Frees the layers' matrices that `project_context` does not read. Returns their bytes."""
        needed = [self.model.fc, *self.context_store.projections_in_use]
        freed = 0
        for module in self.model.modules():
            if isinstance(module, LinearBase) and module not in needed:
                for parameter in module.parameters():
                    freed += parameter.nbytes
                    parameter.data = parameter.new_empty(0)
        return freed

    def project_context(self, features: torch.Tensor) -> torch.Tensor:
        """From the joined aux hidden states to what `context_store` stores."""
        mixed, norm = self.model.fc(features.to(self.dtype)), self.model.hidden_norm
        context = fused_rms_norm(mixed, norm.weight, norm.variance_epsilon)
        return self.context_store.project(context)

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
        if self.target_ids is not None:
            spread = logits.new_full((len(logits), self.vocab_size), -torch.inf)
            return spread.index_copy_(1, self.target_ids, logits[:, : len(self.target_ids)])
        count = self.head_vocab_size()
        if count < self.vocab_size:
            return F.pad(logits[:, :count], (0, self.vocab_size - count), value=-torch.inf)
        return logits[:, :count]

    def head_vocab_size(self) -> int:
        """Those that stand for an id of the target's."""
        if self.target_ids is not None:
            return len(self.target_ids)
        return min(self.lm_head.org_vocab_size, self.vocab_size)
