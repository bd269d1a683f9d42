"""Tiny drafts of the kinds that vLLM runs, in their published layouts.

Each is trained for a second or two. So it is often right, and often right at its second choice.
"""

import copy
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from torch import nn

from harness import checkpoints
from harness.tiny_models import VOCAB, load_target, texts

AUX_LAYERS = [1, 2, 3]
SMALL_VOCAB = torch.cat([torch.arange(3), torch.arange(6, 67)])  # It has all of the language.


class _Head(nn.Module):
    """One decoder layer, on the target's hidden state and the token after it."""

    def __init__(self, target, config, norms_inputs):
        super().__init__()
        self.body = transformers.AutoModel.from_config(config, dtype=torch.float32)
        self.body.embed_tokens = target.model.embed_tokens
        self.lm_head = target.lm_head
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        norm = self.body.norm if norms_inputs else nn.Identity()
        self.token_norm, self.hidden_norm = copy.deepcopy(norm), copy.deepcopy(norm)

    def first_input(self, hidden_states):
        return hidden_states[-1]

    def forward(self, tokens, hidden):
        """The logits, and the next step's hidden state."""
        embedded = self.token_norm(self.body.embed_tokens(tokens))
        joined = self.fc(torch.cat([embedded, self.hidden_norm(hidden)], 2))
        hidden = self.body(inputs_embeds=joined, use_cache=False).last_hidden_state
        return self.lm_head(hidden), hidden


class _Eagle3Head(_Head):
    def __init__(self, target, config):
        super().__init__(target, config, norms_inputs=True)
        size, layer = config.hidden_size, self.body.layers[0]
        self.fc = nn.Linear(len(AUX_LAYERS) * size, size, bias=False)
        for name in ("q_proj", "k_proj", "v_proj"):
            width = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * size, width, bias=False))
        layer.input_layernorm.register_forward_hook(
            lambda _, __, normed: torch.cat([self._embedded, normed], 2)
        )
        self.norm, self.body.norm = self.body.norm, nn.Identity()

    def first_input(self, hidden_states):
        return self.fc(torch.cat([hidden_states[i] for i in AUX_LAYERS], 2))

    def forward(self, tokens, hidden):
        self._embedded = self.token_norm(self.body.embed_tokens(tokens))
        hidden = self.body(inputs_embeds=hidden, use_cache=False).last_hidden_state
        return self.lm_head(self.norm(hidden)), hidden


def _train(model, target, predict, steps):
    """`predict` gives logits for each of some depths, from a batch and the target's output."""
    generator = torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 6e-3)
    for _ in range(steps):
        batch = texts(8, 32, generator)
        output = target(batch, output_hidden_states=True, use_cache=False)
        wanted = output.logits.softmax(2)
        optimizer.zero_grad()
        for_depths = predict(batch, output.hidden_states)
        sum(-(wanted[:, -x.shape[1] :] * x.log_softmax(2)).mean() for x in for_depths).backward()
        optimizer.step()


def _train_head(head, target, steps=30):
    def predict(batch, hidden_states):
        first, hidden = head(batch[:, 1:], head.first_input(hidden_states)[:, :-1])
        return first, head(batch[:, 2:], hidden[:, :-1])[0]

    _train(head, target, predict, steps)


def _stored_layer(body):
    """Its one layer's tensors, under the names that a checkpoint has."""
    with tempfile.TemporaryDirectory() as folder:
        body.save_pretrained(folder)
        tensors = checkpoints.load(Path(folder))[1]
    return {name.partition("layers.0.")[2]: x for name, x in tensors.items() if "layers.0." in name}


def _under(prefix, tensors):
    return {prefix + name: x.detach().clone() for name, x in tensors.items()}


def add_mtp(target_folder, folder, modules=1):
    """A copy of the hybrid or MLA target, with MTP layers in its checkpoint."""
    torch.manual_seed(0)
    target = load_target(target_folder)
    config, tensors = checkpoints.load(target_folder)
    is_hybrid, own = "layer_types" in config, copy.deepcopy(target.config)
    own.update({"num_hidden_layers": 1})
    own.update({"layer_types": ["full_attention"]} if is_hybrid else {"first_k_dense_replace": 0})
    _train_head(head := _Head(target, own, norms_inputs=True), target, steps=8)
    parts = [x.weight for x in (head.fc, head.token_norm, head.hidden_norm, head.body.norm)]
    layer = _stored_layer(head.body)
    for module in range(modules):
        if is_hybrid:
            names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
            prefix, layer_prefix = "mtp.", f"mtp.layers.{module}."
        else:
            names = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
            prefix = layer_prefix = f"model.layers.{config['num_hidden_layers'] + module}."
            shared = {"embed_tokens": head.body.embed_tokens, "shared_head.head": head.lm_head}
            tensors |= _under(prefix, {f"{name}.weight": x.weight for name, x in shared.items()})
        tensors |= _under(prefix, {f"{x}.weight": y for x, y in zip(names, parts, strict=True)})
        tensors |= _under(layer_prefix, layer)
    shutil.copytree(target_folder, folder)
    count = "mtp_num_hidden_layers" if is_hybrid else "num_nextn_predict_layers"
    checkpoints.save(folder, config | {count: modules}, tensors)


def _llama_config(target):
    """Its heads take as much cache as the target's, where a GPU's kernels need that."""
    is_wide = getattr(target.config, "head_dim", 0) >= 128 or hasattr(target.config, "kv_lora_rank")
    return transformers.LlamaConfig(
        vocab_size=VOCAB, hidden_size=64, intermediate_size=128, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, head_dim=64 if is_wide else 16,
        max_position_embeddings=target.config.max_position_embeddings,
    )  # fmt: skip


def train_eagle(target_folder, folder):
    torch.manual_seed(0)
    target = load_target(target_folder)
    head = _Head(target, config := _llama_config(target), norms_inputs=False)
    head.body.norm = head.body.layers[0].input_layernorm = nn.Identity()
    _train_head(head, target)
    tensors = _under("layers.0.", _stored_layer(head.body)) | {"fc.weight": head.fc.weight.detach()}
    checkpoints.save(folder, config.to_dict() | {"architectures": ["LlamaForCausalLM"]}, tensors)


def train_eagle3(target_folder, folder):
    """It has a vocabulary of its own, as the published ones do."""
    torch.manual_seed(0)
    target = load_target(target_folder)
    _train_head(head := _Eagle3Head(target, config := _llama_config(target)), target)
    layer = _stored_layer(head.body)
    layer["hidden_norm.weight"] = layer["input_layernorm.weight"]
    layer["input_layernorm.weight"] = head.token_norm.weight
    tensors = _under("midlayer.", layer) | {
        "fc.weight": head.fc.weight.detach(),
        "norm.weight": head.norm.weight.detach(),
        "lm_head.weight": target.lm_head.weight[SMALL_VOCAB],
        "d2t": SMALL_VOCAB - torch.arange(len(SMALL_VOCAB)),
    }
    settings = dict(
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=len(SMALL_VOCAB),
        eagle_aux_hidden_state_layer_ids=AUX_LAYERS,
    )
    checkpoints.save(folder, config.to_dict() | settings, tensors)


def train_draft_model(target_folder, folder):
    torch.manual_seed(0)
    target = load_target(target_folder)
    config = copy.deepcopy(target.config)
    config.update({"num_hidden_layers": 1, "layer_types": config.layer_types[:1]})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _train(model, target, lambda batch, _: [model(batch, use_cache=False).logits], steps=12)
    model.save_pretrained(folder)


def as_dspark(dflash_folder, folder, rank=24):
    """A DFlash draft whose aux layers ascend, with a Markov head that knows pairs of words."""
    words = texts(64, 64, torch.Generator().manual_seed(0))
    counts = torch.ones(VOCAB, VOCAB).index_put_(
        (words[:, :-1], words[:, 1:]), torch.tensor(1.0), accumulate=True
    )
    left, strengths, right = torch.linalg.svd(counts.log())
    config, tensors = checkpoints.load(dflash_folder)
    tensors["markov_head.markov_w1.weight"] = left[:, :rank] * strengths[:rank]
    tensors["markov_head.markov_w2.weight"] = right[:rank].T
    settings = dict(architectures=["Qwen3DSparkModel"], markov_rank=rank, sample_from_anchor=False)
    checkpoints.save(folder, config | settings, tensors)
