"""The modules that DFlash2 adds."""

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear

from dflash_kernels.dflash.block_conv import block_conv
from dflash_kernels.dflash.lattice import lattice
from dflash_plugin.checkpoint.spec import DFlash2


def convolve_blocks(
    x: torch.Tensor, base: torch.Tensor, deltas: torch.Tensor, block: int
) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    block_conv(out=out, x=x.contiguous(), base=base, deltas=deltas, block=block)
    return out


_convolve_op = torch.library.custom_op(
    "dflash_plugin::block_conv", convolve_blocks, mutates_args=()
)
_convolve_op.register_fake(lambda x, *_: x.new_empty(x.shape))


def _frozen(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape), requires_grad=False)


class BlockConv(nn.Module):
    """The convolutions before (side 0) and after (side 1) a sublayer."""

    def __init__(self, config: VllmConfig, hidden_size: int, sizes: DFlash2, prefix: str) -> None:
        super().__init__()
        self.block = config.speculative_config.speculator_config.num_query_tokens
        self.kernel_size = sizes.conv_kernel_size
        self.groups = hidden_size // sizes.conv_group_size
        self.base_kernel = _frozen(2, self.kernel_size, hidden_size)
        self.kernel_projection = ReplicatedLinear(
            hidden_size,
            2 * self.kernel_size * self.groups,
            bias=False,
            quant_config=config.quant_config,
            return_bias=False,
            prefix=f"{prefix}.kernel_projection",
        )

    def deltas(self, x: torch.Tensor) -> torch.Tensor:
        return self.kernel_projection(x).view(-1, 2, self.kernel_size, self.groups)

    def forward(self, x: torch.Tensor, deltas: torch.Tensor, side: int) -> torch.Tensor:
        convolve = _convolve_op if torch.compiler.is_compiling() else convolve_blocks
        return convolve(x, self.base_kernel[side], deltas[:, side], self.block)


class Selector(nn.Module):
    def __init__(self, hidden_size: int, vocab_size: int, sizes: DFlash2, prefix: str) -> None:
        super().__init__()
        self.predecessor_codebook = _frozen(vocab_size, sizes.selector_rank)
        self.successor_codebook = _frozen(vocab_size, sizes.selector_rank)
        self.hidden_projection = ReplicatedLinear(
            hidden_size,
            sizes.selector_rank,
            bias=False,
            return_bias=False,
            prefix=f"{prefix}.hidden_projection",
        )

    def forward(
        self, hidden: torch.Tensor, ids: torch.Tensor, logits: torch.Tensor, anchors: torch.Tensor
    ) -> torch.Tensor:
        """Ids [request, depth, candidate] -> scores [request, depth, predecessor, candidate]."""
        scores = logits.new_empty((*ids.shape, ids.shape[2]))
        gates = self.hidden_projection(hidden).view(*ids.shape[:2], -1)
        lattice(
            scores=scores,
            ids=ids,
            logits=logits,
            gates=gates,
            anchors=anchors,
            predecessors=self.predecessor_codebook,
            successors=self.successor_codebook,
        )
        return scores
