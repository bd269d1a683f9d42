"""A draft in plain PyTorch, with many blocks to a text. Its tensors have their z-lab names."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from dflash_plugin.checkpoint.spec import DraftSpec, Layer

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
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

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

    def _heads(self, name: str, part: str, x: Tensor, positions: Tensor) -> Tensor:
        """Queries, keys or values, as [texts, heads, tokens, size]."""
        x = self._linear(f"{name}.{part}_proj", x).unflatten(-1, (-1, self.spec.head_size))
        if part == "v":
            return (x * self.spec.value_scale).transpose(1, 2)
        return self._rotate(self._norm(f"{name}.{part}_norm", x), positions).transpose(1, 2)

    def context(self, states: Tensor) -> Context:
        """From the target's taps, [texts, tokens, taps, width]."""
        x = self._norm("hidden_norm", self._linear("fc", states.flatten(2).float()))
        positions = torch.arange(x.shape[1], device=x.device)[None]
        names = (f"layers.{index}.self_attn" for index in range(len(self.spec.layers)))
        return [
            (self._heads(name, "k", x, positions), self._heads(name, "v", x, positions))
            for name in names
        ]

    def _attend(
        self, name: str, x: Tensor, positions: Tensor, stored: tuple[Tensor, Tensor], bias: Tensor
    ) -> Tensor:
        """A row reads the context and its own block. `x` is [texts, anchors, rows, hidden]."""
        spec, blocks, length = self.spec, x.shape[1:3], stored[0].shape[2]
        q, k, v = (
            self._heads(name, part, x.flatten(1, 2), positions.flatten(1))
            .unflatten(2, blocks)
            .unflatten(1, (spec.kv_heads, -1))
            for part in "qkv"
        )  # [texts, KV heads, group, anchors, rows, size]
        q = q * spec.head_size**-0.5
        scores = [(q.flatten(2, 4) @ stored[0].mT).unflatten(2, q.shape[2:5]), q @ k.mT]
        if spec.sinks:
            sinks = self.tensors[f"{name}.attention_sink_bias"].view(spec.kv_heads, -1, 1, 1, 1)
            scores.append(sinks.expand_as(q[..., :1]))
        weights = torch.cat(scores, -1).add_(bias[:, None, None]).softmax(-1)
        on_context, on_block, _ = weights.split([length, blocks[1], int(spec.sinks)], -1)
        mixed = (on_context.flatten(2, 4) @ stored[1]).view(q.shape) + on_block @ v
        mixed = mixed.permute(0, 3, 4, 1, 2, 5).flatten(3)
        return self._linear(f"{name}.o_proj", mixed)

    def _bias(self, layer: Layer, positions: Tensor, length: int) -> Tensor:
        """-inf where a row may not read the context, its block or the sink."""
        earlier = torch.arange(length, device=positions.device).expand(*positions.shape[:2], -1)
        distance = positions[..., None] - torch.cat([earlier, positions], -1)[:, :, None]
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
