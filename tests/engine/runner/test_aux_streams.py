"""DeepSeek-V4's four streams, at the level of its layers: the CPU has no sparse attention.

vLLM's own decoder loop runs over transformers' layers, which return what vLLM's layers would.
"""

from types import SimpleNamespace

import torch
import transformers
from torch import nn

from dflash_plugin.engine.runner.aux_streams import return_every_stream

HIDDEN, STREAMS = 32, 4


def tiny_deepseek_v4():
    torch.manual_seed(0)
    config = transformers.DeepseekV4Config(
        vocab_size=64,
        hidden_size=HIDDEN,
        hc_mult=STREAMS,
        num_hidden_layers=4,
        num_attention_heads=2,
        head_dim=64,
        q_lora_rank=16,
        o_groups=1,
        o_lora_rank=16,
        moe_intermediate_size=16,
        n_routed_experts=4,
        num_experts_per_tok=2,
        index_n_heads=2,
        index_head_dim=64,
        initializer_range=0.3,
    )
    return transformers.DeepseekV4Model(config).eval()


class UnmixedLayer(nn.Module):
    """Replays one of transformers' layers, up to its last mixing. Like vLLM's, it then spoils the
    streams that the layer before it returned."""

    def __init__(self, layer):
        super().__init__()
        self.parts = {}
        layer.ffn_hc.register_forward_hook(self._keep_mixes)
        layer.mlp.register_forward_hook(lambda _, __, out: self.parts.update(output=out[0]))

    def _keep_mixes(self, module, inputs, outputs):
        post, comb, _ = outputs
        self.parts.update(streams=inputs[0][0], post=post[0, ..., None], comb=comb[0])

    def forward(self, hidden, positions, input_ids, post, comb, streams, **_):
        if streams is not None:
            streams.fill_(torch.nan)
        return tuple(self.parts[name].clone() for name in ("output", "streams", "post", "comb"))


@torch.no_grad()
def test_an_aux_layer_is_the_layers_streams_one_after_another(monkeypatch):
    from vllm.model_executor.kernels.mhc import mhc_post_torch
    from vllm.models.deepseek_v4.nvidia import model as deepseek

    theirs, tokens = tiny_deepseek_v4(), torch.randint(64, (1, 11))
    layers = nn.ModuleList(map(UnmixedLayer, theirs.layers))
    outputs = []
    for layer in theirs.layers:
        layer.register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    theirs(tokens, use_cache=False)

    one_stage = SimpleNamespace(is_first_rank=True, is_last_rank=True)
    monkeypatch.setattr(deepseek, "get_pp_group", lambda: one_stage)
    monkeypatch.setattr(deepseek, "mhc_post_tilelang", mhc_post_torch)
    monkeypatch.setattr(deepseek, "hc_head_fused_kernel_tilelang", lambda x, *_: x.mean(1))
    decoder = deepseek.DeepseekV4Model.__new__(deepseek.DeepseekV4Model)
    nn.Module.__init__(decoder)
    unused = ("use_native_mega_moe", "use_sequence_parallel", "use_mega_gate", "_mtp_hidden_buffer")
    unused += ("hc_head_fn", "hc_head_scale", "hc_head_base", "rms_norm_eps", "hc_eps")
    vars(decoder).update(dict.fromkeys(unused), start_layer=0, end_layer=4)
    decoder.layers, decoder.embed_tokens, decoder.norm = layers, theirs.embed_tokens, nn.Identity()
    decoder.aux_hidden_state_layers = (1, 3)
    inputs = (tokens[0], torch.arange(11), None)
    _, means = decoder(*inputs)

    return_every_stream(decoder, aux_layer_ids=(2, 0))
    for _ in range(2):
        _, aux_states = decoder(*inputs)
        torch.testing.assert_close(aux_states, [outputs[0].flatten(1), outputs[2].flatten(1)])
    torch.testing.assert_close(
        [states.view(-1, STREAMS, HIDDEN).mean(1) for states in aux_states], means
    )
    assert not torch.allclose(aux_states[0][:, :HIDDEN], means[0], atol=0.01)
