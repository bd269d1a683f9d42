"""A draft in plain PyTorch, with many blocks to a text. Its tensors have their z-lab names."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from dflash_plugin.checkpoint.spec import DraftSpec, Layer, MLASizes

Context = list[tuple[Tensor, Tensor]]  # Each layer's keys and values: [texts, heads, tokens, size].


class TorchDraft:
    def __init__(
        self,
        spec: DraftSpec,
        tensors: Mapping[str, Tensor],
        embedding: Tensor,
        head: Tensor,
        mask_embedding: Tensor | None = None,
    ) -> None:
        """`embedding` and `head` are the target's, which a draft's own take the place of."""
        self.spec, self.tensors = spec, tensors
        self.embedding = tensors.get("embed_tokens.weight", embedding)
        self.head = tensors.get("lm_head.weight", head)
        self._mask = self.embedding[spec.mask_id] if mask_embedding is None else mask_embedding
        self.head_ids = torch.arange(len(self.head), device=head.device) + tensors.get("d2t", 0)
        rope = dict(spec.rope)
        width = int(spec.head_size * rope.pop("partial_rotary_factor", 1))
        config = Qwen3Config(
            head_dim=width, rope_parameters=rope, max_position_embeddings=spec.max_positions
        )
        self._rotary = Qwen3RotaryEmbedding(config).to(head.device)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        """Beside a bfloat16 target the products are in that type, as a server's are."""
        weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        if self.head.dtype != torch.bfloat16:
            return F.linear(x, weight, bias)
        product = F.linear(x.bfloat16(), weight.bfloat16()).float()
        return product if bias is None else product + bias

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.tensors[f"{name}.weight"], self.spec.eps)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (part[:, :, None].chunk(2, -1)[0] for part in self._rotary(x, positions))
        turned, rest = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
        a, b = turned.chunk(2, -1) if self.spec.neox else (turned[..., ::2], turned[..., 1::2])
        pair = (a * cos - b * sin, b * cos + a * sin)
        return torch.cat(
            [*(pair if self.spec.neox else [torch.stack(pair, -1).flatten(-2)]), rest], -1
        )

    def _split(self, name: str, x: Tensor, heads: int) -> Tensor:
        return self._linear(name, x).unflatten(-1, (heads, -1))

    def _queries(self, name: str, x: Tensor, positions: Tensor) -> Tensor:
        """[texts, heads, tokens, size]"""
        spec = self.spec
        if spec.mla:
            return self._mla_queries(name, x, positions, spec.mla).transpose(1, 2)
        queries = self._norm(f"{name}.q_norm", self._split(f"{name}.q_proj", x, spec.heads))
        return self._rotate(queries, positions).transpose(1, 2)

    def _keys_and_values(self, name: str, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [texts, KV heads, tokens, size]."""
        spec = self.spec
        if spec.mla:
            keys, values = self._expand_latents(name, x, positions, spec.mla)
        else:
            keys = self._norm(f"{name}.k_norm", self._split(f"{name}.k_proj", x, spec.kv_heads))
            keys = self._rotate(keys, positions)
            values = self._split(f"{name}.v_proj", x, spec.kv_heads) * spec.value_scale
        return keys.transpose(1, 2), values.transpose(1, 2)

    def _mla_queries(self, name: str, x: Tensor, positions: Tensor, sizes: MLASizes) -> Tensor:
        if sizes.q_lora_rank is None:
            queries = self._split(f"{name}.q_proj", x, self.spec.heads)
        else:
            narrow = self._norm(f"{name}.q_a_layernorm", self._linear(f"{name}.q_a_proj", x))
            queries = self._split(f"{name}.q_b_proj", narrow, self.spec.heads)
        still, turning = queries.split([sizes.qk_nope_head_dim, self.spec.head_size], -1)
        return torch.cat([still, self._rotate(turning, positions)], -1)

    def _expand_latents(
        self, name: str, x: Tensor, positions: Tensor, sizes: MLASizes
    ) -> tuple[Tensor, Tensor]:
        """Every head's key and value. Serving keeps only the latent, and never expands it."""
        heads = self.spec.heads
        compressed = self._linear(f"{name}.kv_a_proj_with_mqa", x)
        latent, turning = compressed.split([sizes.kv_lora_rank, self.spec.head_size], -1)
        latent = self._norm(f"{name}.kv_a_layernorm", latent)
        expanded = self._split(f"{name}.kv_b_proj", latent, heads)
        still, values = expanded.split([sizes.qk_nope_head_dim, sizes.v_head_dim], -1)
        turned = self._rotate(turning[:, :, None], positions).expand(-1, -1, heads, -1)
        return torch.cat([still, turned], -1), values

    def context(self, states: Tensor) -> Context:
        """From the target's aux hidden states, [texts, tokens, aux layers, hidden size]."""
        x = self._norm("hidden_norm", self._linear("fc", states.flatten(2).float()))
        positions = torch.arange(x.shape[1], device=x.device)[None]
        names = (f"layers.{index}.self_attn" for index in range(len(self.spec.layers)))
        return [self._keys_and_values(name, x, positions) for name in names]

    def _attend(
        self, name: str, x: Tensor, positions: Tensor, stored: tuple[Tensor, Tensor], bias: Tensor
    ) -> Tensor:
        """A row reads the context and its own block. `x` is [texts, anchors, rows, hidden]."""
        spec, blocks, length = self.spec, x.shape[1:3], stored[0].shape[2]
        x, positions = x.flatten(1, 2), positions.flatten(1)
        heads = (self._queries(name, x, positions), *self._keys_and_values(name, x, positions))
        # [texts, KV heads, group, anchors, rows, size]
        q, k, v = (part.unflatten(2, blocks).unflatten(1, (spec.kv_heads, -1)) for part in heads)
        q = q * spec.softmax_scale
        scores = [(q.flatten(2, 4) @ stored[0].mT).unflatten(2, q.shape[2:5]), q @ k.mT]
        if spec.sinks:
            sinks = self.tensors[f"{name}.attention_sink_bias"].view(spec.kv_heads, -1, 1, 1, 1)
            scores.append(sinks.expand_as(q[..., :1]))
        weights = torch.cat(scores, -1).add_(bias[:, None, None]).softmax(-1)
        on_context, on_block, _ = weights.split([length, blocks[1], int(spec.sinks)], -1)
        mixed = (on_context.flatten(2, 4) @ stored[1]).unflatten(2, q.shape[2:5]) + on_block @ v
        mixed = mixed.permute(0, 3, 4, 1, 2, 5).flatten(3)
        return self._linear(f"{name}.o_proj", mixed)

    def _bias(self, layer: Layer, positions: Tensor, length: int) -> Tensor:
        """-inf where a row may not read the context, its block or the sink."""
        earlier = torch.arange(length, device=positions.device).expand(*positions.shape[:2], -1)
        distance = positions[..., None] - torch.cat([earlier, positions], -1)[:, :, None]
        if self.spec.mla and not layer.causal:  # All rows have the last one's window.
            distance = distance[:, :, -1:].expand_as(distance)
        hidden = distance.abs() >= (layer.window or torch.inf)
        hidden[..., :length] |= (earlier >= positions[..., :1])[:, :, None]
        if layer.causal:
            hidden |= distance < 0
        return F.pad(torch.where(hidden, -torch.inf, 0), (0, int(self.spec.sinks)))

    def _convolution(self, name: str, x: Tensor) -> Callable[[Tensor, int], Tensor]:
        """DFlash2's mixing of a block's rows, on side 0 or 1 of a sublayer whose input is `x`."""
        if not (sizes := self.spec.dflash2):
            return lambda y, side: y
        groups = (-1, sizes.conv_group_size)
        base = self.tensors[f"{name}.base_kernel"].unflatten(-1, groups)
        deltas = self._linear(f"{name}.kernel_projection", x)
        deltas = deltas.unflatten(-1, (2, sizes.conv_kernel_size, -1, 1))

        def convolve(y: Tensor, side: int) -> Tensor:
            y, own = y.unflatten(-1, groups), deltas[:, :, :, side].unbind(3)
            total = y * (base[side, 0] + own[0])
            for lag in range(1, min(sizes.conv_kernel_size, y.shape[2])):
                earlier = F.pad(y, (0, 0, 0, 0, lag, -lag))
                total = total.addcmul(earlier, base[side, lag] + own[lag])
            return total.flatten(-2)

        return convolve

    def _activate(self, x: Tensor) -> Tensor:
        if self.spec.activation == "silu":
            return F.silu(x)
        return F.gelu(x, approximate="none" if self.spec.activation == "gelu" else "tanh")

    def blocks(self, context: Context, tokens: Tensor, anchors: Tensor, depth: int) -> Tensor:
        """[texts, anchors, depth, hidden], for the tokens after `anchors` [texts, anchors]."""
        spec, rows = self.spec, depth + (not self.spec.sample_from_anchor)
        x = self._mask.float().repeat(*anchors.shape, rows, 1)
        x[:, :, 0] = self.embedding[tokens.gather(1, anchors)]
        x = x * (spec.embedding_scale or 1)
        positions = anchors[..., None] + torch.arange(rows, device=anchors.device)
        biases = {kind: self._bias(kind, positions, tokens.shape[1]) for kind in set(spec.layers)}
        for index, (layer, stored) in enumerate(zip(spec.layers, context, strict=True)):
            name = f"layers.{index}"
            y = self._norm(f"{name}.input_layernorm", x)
            mix = self._convolution(f"{name}.attention_conv", y)
            y = self._attend(f"{name}.self_attn", mix(y, 0), positions, stored, biases[layer])
            x = x + mix(y, 1)
            y = self._norm(f"{name}.post_attention_layernorm", x)
            mix = self._convolution(f"{name}.mlp_conv", y)
            y = mix(y, 0)
            gate, up = (self._linear(f"{name}.mlp.{part}_proj", y) for part in ("gate", "up"))
            x = x + mix(self._linear(f"{name}.mlp.down_proj", self._activate(gate) * up), 1)
        return self._norm("norm", x[:, :, -depth:])

    def logits(self, hidden: Tensor, columns: Tensor | None = None) -> Tensor:
        """For the given rows of the head, or for all."""
        head = self.head if columns is None else self.head[columns]
        logits = F.linear((hidden * self.spec.logit_scale).to(head.dtype), head).float()
        return cap * torch.tanh(logits / cap) if (cap := self.spec.softcap) else logits

    def selector(self, hidden: Tensor, predecessors: Tensor, candidates: Tensor) -> Tensor:
        """What DFlash2 adds to the logits of `candidates` [..., count]."""
        gate = self._linear("candidate_selector.hidden_projection", hidden)
        before = F.embedding(predecessors, self.tensors["candidate_selector.predecessor_codebook"])
        after = F.embedding(candidates, self.tensors["candidate_selector.successor_codebook"])
        return (after * (gate * before)[..., None, :]).sum(-1)

    def choose(self, hidden: Tensor, predecessors: Tensor) -> Tensor:
        """The token that each row proposes, given the one before it."""
        sizes = self.spec.dflash2
        scores, columns = self.logits(hidden).topk(sizes.selector_top_k if sizes else 1)
        ids = self.head_ids[columns]
        if sizes:
            scores = scores + self.selector(hidden, predecessors, ids)
        return ids.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
