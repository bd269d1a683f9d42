"""Wires a new DFlash2 draft to copy from its context, before any training.

Answers repeat much of what came before, but a draft needs far more text than this trainer has to
discover copying. So it starts with the circuit, and learns when to trust it.

Each context position offers a key, and a link that resembles the next position's key. In the first
layer, the anchor's row estimates its own link. In each later layer, a row reads the link of the row
before it, attends to the position whose key matches, and takes that position's token and link. So
each layer copies one more token. A row that finds no match attends to its block, which offers
nothing.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.distill.sample import AuxSample, solve_ridge

_WRITTEN = 2  # The size of a copied token or link in a row, in embeddings.
_UNWIRED = 0.3  # What is left of the random weights that could disturb them.
_SHARPNESS = 63  # The attention score of a perfect match.
_NO_MATCH = 0.3  # The score that a match must beat, as a share of that.
_COPIED_LOGIT = 8


@dataclass(frozen=True)
class _Plan:
    """Which channels carry what."""

    spec: DraftSpec

    @property
    def turning(self) -> int:
        """Pairs of a head's dimensions that rotate too fast to match content."""
        return self.spec.head_size // 8

    @property
    def link(self) -> int:
        """A head's other dimensions, but for one that says "no match" and one that no key uses."""
        return self.spec.head_size - 2 * self.turning - 2

    @property
    def groups(self) -> int:
        """The KV heads that copy. They attend alike, and each carries a part of the values."""
        room = self.spec.hidden_size - 2 * self.link - 1
        return min(self.spec.kv_heads, room // self.spec.head_size, 8)

    @property
    def values(self) -> int:
        return self.groups * self.spec.head_size


def can_copy(spec: DraftSpec) -> bool:
    if spec.mla:
        return False
    mixes_rows = spec.dflash2 is not None and spec.dflash2.conv_kernel_size > 1
    has_room = len(spec.layers) > 1 and spec.head_size >= 8 and _Plan(spec).groups > 1
    return mixes_rows and has_room and spec.bias and not spec.sample_from_anchor


def _without(rows: Tensor, direction: Tensor) -> Tensor:
    unit = F.normalize(direction, dim=0)
    return rows - torch.outer(rows @ unit, unit)


class _Circuit:
    """The context's channels are [keys, tokens, links, others]. A row's last hold its link."""

    def __init__(
        self, spec: DraftSpec, tensors: dict[str, Tensor], sample: AuxSample, embedding: Tensor
    ) -> None:
        self.spec, self.plan, self.tensors = spec, _Plan(spec), tensors
        self.sample, self.embedding = sample, embedding
        width, link = spec.hidden_size, self.plan.link
        self.keys, self.values = slice(0, link), slice(link, link + self.plan.values)
        self.links = slice(self.values.stop - link, self.values.stop)
        self.kept = slice(width - link - 1, width)
        self.mask = embedding[spec.mask_id].float()
        self.size = float(embedding[sample.tokens].float().norm(dim=1).mean()) * (
            spec.embedding_scale or 1
        )
        # A basis of the link's channels in which a mask's own embedding reads as no link.
        self.basis = self.mask.new_zeros(link, width)
        self.basis[:, self.kept] = torch.linalg.svd(self.mask[None, self.kept]).Vh[1:]

    def part(self, layer: int, name: str) -> Tensor:
        return self.tensors[f"layers.{layer}.{name}"]

    def heads(self, layer: int, name: str) -> Tensor:
        """A view as [KV heads, heads of each, head size, ...]."""
        tensor = self.part(layer, f"self_attn.{name}")
        tensor = tensor.T if name == "o_proj.weight" else tensor
        return tensor.unflatten(0, (self.spec.kv_heads, -1, self.spec.head_size))

    def wire_context(self) -> Tensor:
        """Returns what a unit of each token code adds to a row."""
        width, count = self.spec.hidden_size, self.plan.values - self.plan.link
        seen = self.embedding[self.sample.tokens.unique()].float()
        seen = seen - seen.mean(0)
        seen[:, self.kept] = 0  # The head does not see a row's link.
        variances, axes = torch.linalg.eigh(seen.T @ seen / len(seen))
        axes = axes[:, -count:] / (variances[-count:] + 0.01 * variances.mean()).sqrt()
        links, keys = self.sample.links(width - self.links.start)
        rows = [keys[: self.plan.link], self.sample.decoder(self.embedding, axes), links]
        self.tensors["fc.weight"] = torch.cat(rows) / self.sample.sizes

        written = axes.T * (_WRITTEN * self.size / axes.norm())
        logit = count / axes.norm() * (width / 3) ** 0.5  # As a third of a normalised row.
        self.tensors["norm.weight"][:] = _COPIED_LOGIT / logit
        self.tensors["norm.weight"][self.kept] = 0
        return written

    def wire_anchor(self) -> None:
        """One head reads the position before the anchor, and one the anchor's token."""
        spec, plan = self.spec, self.plan
        width, half = spec.hidden_size, spec.head_size // 2
        from_context = torch.zeros(width, dtype=torch.bool, device=self.mask.device)
        from_context[self.links.start : self.links.stop + plan.link] = True
        fc = self.tensors["fc.weight"] * self.sample.sizes
        gram, cross = fc.new_zeros(width, width), fc.new_zeros(width, plan.link)
        for before, at, tokens in self.sample.pairs():
            before, at, own = (
                F.rms_norm(x, [width])
                for x in (before @ fc.T, at @ fc.T, self.embedding[tokens].float())
            )
            inputs = torch.where(from_context, before, _without(own, self.mask * ~from_context))
            gram.addmm_(inputs.T, inputs)
            cross.addmm_(inputs.T, at[:, self.links])
        estimate = solve_ridge(gram, cross, 0.01)
        values = self.heads(0, "v_proj.weight")
        values[0, 0, : plan.link] = estimate * from_context
        values[1, 0, : plan.link] = _without(estimate * ~from_context, self.mask * ~from_context)
        self.part(0, "attention_conv.base_kernel")[0, 0] = ~from_context
        self.heads(0, "o_proj.weight")[:2, 0, : plan.link] = self.written_link

        pairs = torch.arange(plan.turning, device=fc.device)
        speeds, sizes = self.spec.rope["rope_theta"] ** (-pairs / half), 0.84**pairs
        back = 1 + torch.arange(spec.heads // spec.kv_heads, device=fc.device).repeat(
            spec.kv_heads, 1
        )
        back[1] -= 1
        angles, length = -back[..., None] * speeds, spec.head_size**0.5 / sizes.norm()
        self.heads(0, "k_proj.bias")[..., pairs] = length * sizes
        self.heads(0, "q_proj.bias")[..., pairs] = length * sizes * angles.cos()
        self.heads(0, "q_proj.bias")[..., half + pairs] = length * sizes * angles.sin()
        for name in "qk":
            self.part(0, f"self_attn.{name}_proj.weight").mul_(0.05)

    @property
    def written_link(self) -> Tensor:
        return self.basis * (_WRITTEN * self.size / self.plan.link**0.5)

    def wire_hop(self, layer: int, written_token: Tensor) -> None:
        spec, plan, groups = self.spec, self.plan, self.plan.groups
        half, identity = spec.head_size // 2, torch.eye(spec.hidden_size, device=self.mask.device)
        no_match, unused, *matching = [
            i + side for i in range(half - 1, plan.turning - 1, -1) for side in (0, half)
        ]
        before = self.part(layer, "attention_conv.base_kernel")[0]
        before.zero_()
        before[1, self.values.stop :] = 1  # Rows are blank where keys and values are read.

        queries, biases = self.heads(layer, "q_proj.weight"), self.heads(layer, "q_proj.bias")
        queries.mul_(_UNWIRED)
        biases[..., unused] = spec.head_size**0.5  # The heads that do not copy start out broad.
        queries[:groups, 0], biases[:groups, 0] = 0, 0
        queries[:groups, 0, matching] = self.basis * (3 * plan.link / spec.hidden_size) ** 0.5
        biases[:groups, 0, no_match] = _NO_MATCH * plan.link**0.5
        keys = self.heads(layer, "k_proj.weight")
        keys[:groups] = 0
        keys[:groups, 0, matching] = identity[self.keys]
        self.heads(layer, "k_proj.bias")[:groups, 0, no_match] = 1
        self.heads(layer, "v_proj.weight")[:groups, 0] = identity[self.values].unflatten(
            0, (groups, -1)
        )
        written = torch.cat([written_token, self.written_link])
        self.heads(layer, "o_proj.weight")[:groups, 0] = written.unflatten(0, (groups, -1))


def wire_copying(
    spec: DraftSpec, tensors: dict[str, Tensor], sample: AuxSample, embedding: Tensor
) -> None:
    """Changes a random draft's `tensors` in place."""
    circuit = _Circuit(spec, tensors, sample, embedding)
    written_token = circuit.wire_context()
    for layer in range(len(spec.layers)):
        for name in ("self_attn.o_proj.weight", "mlp.down_proj.weight"):
            circuit.part(layer, name).mul_(_UNWIRED)[circuit.kept] = 0
        for name in "qk":
            circuit.part(layer, f"self_attn.{name}_norm.weight").fill_(
                (_SHARPNESS / spec.head_size**0.5) ** 0.5
            )
        kernel = circuit.part(layer, "attention_conv.base_kernel")
        kernel[:, 1:] = 0
        if layer:
            circuit.wire_hop(layer, written_token)
    circuit.wire_anchor()
    # Left in a row, the mask's own embedding would outweigh a copied token.
    last = circuit.part(len(spec.layers) - 1, "self_attn.o_proj.bias")
    last.sub_(circuit.mask, alpha=spec.embedding_scale or 1)
