"""A draft in plain PyTorch: what the fixtures train, and the oracle where the authors' has none."""

import torch
import torch.nn.functional as F
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from dflash_plugin.checkpoint.tensors import required_shapes


def random_tensors(spec, seed=0):
    """Scaled so that every tensor has a say in the proposals."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in required_shapes(spec).items():
        noise = torch.randn(shape, generator=generator)
        if name == "d2t":
            kept = torch.randperm(spec.vocab_size, generator=generator)[: shape[0]].sort().values
            tensors[name] = kept - torch.arange(shape[0])
        elif name.endswith(("norm.weight", "sink_bias")):
            tensors[name] = 1 + 0.2 * noise
        elif name.endswith("base_kernel"):
            tensors[name] = 0.3 * noise + (torch.arange(shape[1]) == 0)[:, None]
        else:
            tensors[name] = noise * (0.1 if "kernel_projection" in name else 1) / shape[-1] ** 0.5
    return tensors


class TorchDraft:
    def __init__(self, spec, tensors, target, mask_embedding=None):
        self.spec, self.tensors, self.mask_embedding = spec, tensors, mask_embedding
        self.embedding = tensors.get(
            "embed_tokens.weight", target.get_input_embeddings().weight.detach()
        )
        self.head = tensors.get("lm_head.weight", target.get_output_embeddings().weight.detach())
        rope = dict(spec.rope)
        width = int(spec.head_size * rope.pop("partial_rotary_factor", 1))
        config = Qwen3Config(
            head_dim=width, rope_parameters=rope, max_position_embeddings=spec.max_positions
        )
        self.rotary = Qwen3RotaryEmbedding(config)

    def linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], self.spec.eps)

    def rotate(self, x, positions):
        cos, sin = (part[:, None].chunk(2, -1)[0] for part in self.rotary(x, positions))
        turned, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
        a, b = turned.chunk(2, -1) if self.spec.neox else (turned[..., ::2], turned[..., 1::2])
        pair = (a * cos - b * sin, b * cos + a * sin)
        return torch.cat(
            [*(pair if self.spec.neox else [torch.stack(pair, -1).flatten(-2)]), rest], -1
        )

    def attend(self, name, x, context, positions, seen):
        def heads(part, inputs):
            projected = self.linear(f"{name}.{part}_proj", inputs)
            return projected.unflatten(-1, (-1, self.spec.head_size)).transpose(1, 2)

        both, group = torch.cat([context, x], 1), self.spec.heads // self.spec.kv_heads
        q = self.rotate(
            self.norm(f"{name}.q_norm", heads("q", x)), positions[:, context.shape[1] :]
        )
        k = self.rotate(self.norm(f"{name}.k_norm", heads("k", both)), positions)
        k, v = (
            y.repeat_interleave(group, 1) for y in (k, heads("v", both) * self.spec.value_scale)
        )
        scores = (q @ k.mT / self.spec.head_size**0.5).masked_fill(~seen[:, None], -torch.inf)
        if self.spec.sinks:
            sinks = self.tensors[f"{name}.attention_sink_bias"][:, None, None]
            scores = torch.cat([scores, sinks.expand_as(scores[..., :1])], -1)
        mixed = scores.softmax(-1)[..., : both.shape[1]] @ v
        return self.linear(f"{name}.o_proj", mixed.transpose(1, 2).flatten(2))

    def convolutions(self, name, x, rows):
        """The functions before and after a sublayer whose input is `x`."""
        if not (sizes := self.spec.dflash2):
            return (lambda y: y), (lambda y: y)
        deltas = self.linear(f"{name}.kernel_projection", x).unflatten(
            -1, (2, sizes.conv_kernel_size, -1)
        )
        weights = self.tensors[f"{name}.base_kernel"] + deltas.repeat_interleave(
            sizes.conv_group_size, -1
        )

        def convolve(y, side):
            blocks = y.unflatten(1, (-1, rows))
            earlier = [
                F.pad(blocks, (0, 0, tap, 0))[:, :, :rows] for tap in range(sizes.conv_kernel_size)
            ]
            return (torch.stack(earlier, 3).flatten(1, 2) * weights[:, :, side]).sum(2)

        return (lambda y: convolve(y, 0)), (lambda y: convolve(y, 1))

    def hidden(self, target_states, tokens, anchors, depth):
        """[texts, anchors, depth, hidden], for a block at each of `anchors` [texts, anchors]."""
        spec, rows = self.spec, depth + (not self.spec.sample_from_anchor)
        features = torch.cat([target_states[tap + 1] for tap in spec.taps], -1)
        context = self.norm("hidden_norm", self.linear("fc", features))
        mask = self.embedding[spec.mask_id] if self.mask_embedding is None else self.mask_embedding
        x = mask.repeat(*anchors.shape, rows, 1)
        x[:, :, 0] = self.embedding[tokens.gather(1, anchors)]
        x = x.flatten(1, 2) * (spec.embedding_scale or 1)

        own = (anchors[:, :, None] + torch.arange(rows)).flatten(1)
        earlier = torch.arange(context.shape[1]).expand(len(own), -1)
        positions, block = torch.cat([earlier, own], 1), torch.arange(own.shape[1]) // rows
        before_anchor = earlier[:, None] < anchors.repeat_interleave(rows, 1)[:, :, None]
        allowed = torch.cat([before_anchor, (block[:, None] == block).expand(len(own), -1, -1)], 2)
        distance = own[:, :, None] - positions[:, None]
        act = F.silu if spec.activation == "silu" else F.gelu
        for index, layer in enumerate(spec.layers):
            name = f"layers.{index}"
            seen = (
                allowed
                & (distance.abs() < (layer.window or torch.inf))
                & ((distance >= 0) | (not layer.causal))
            )
            y = self.norm(f"{name}.input_layernorm", x)
            before, after = self.convolutions(f"{name}.attention_conv", y, rows)
            x = x + after(self.attend(f"{name}.self_attn", before(y), context, positions, seen))
            y = self.norm(f"{name}.post_attention_layernorm", x)
            before, after = self.convolutions(f"{name}.mlp_conv", y, rows)
            gate, up = (
                self.linear(f"{name}.mlp.{part}_proj", before(y)) for part in ("gate", "up")
            )
            x = x + after(self.linear(f"{name}.mlp.down_proj", act(gate) * up))
        return self.norm("norm", x).unflatten(1, (-1, rows))[:, :, -depth:]

    def logits(self, hidden):
        logits = hidden @ self.head.T * self.spec.logit_scale
        if cap := self.spec.softcap:
            logits = cap * torch.tanh(logits / cap)
        if "d2t" not in self.tensors:
            return logits
        ids = self.tensors["d2t"] + torch.arange(logits.shape[-1])
        return logits.new_full((*logits.shape[:-1], self.spec.vocab_size), -torch.inf).index_copy(
            -1, ids, logits
        )

    def propose(self, target_states, tokens, anchor, depth):
        hidden = self.hidden(target_states, tokens, torch.tensor([[anchor]]), depth)[0, 0]
        if not self.spec.dflash2:
            return self.logits(hidden).argmax(-1).tolist()
        path = [int(tokens[0, anchor])]
        for row in hidden:
            values, ids = self.logits(row).topk(self.spec.dflash2.selector_top_k)
            gated = self.linear("candidate_selector.hidden_projection", row)
            gated = gated * self.tensors["candidate_selector.predecessor_codebook"][path[-1]]
            path.append(
                int(
                    ids[
                        (
                            values
                            + self.tensors["candidate_selector.successor_codebook"][ids] @ gated
                        ).argmax()
                    ]
                )
            )
        return path[1:]
