"""The target's answers on disk, a file for each batch. Only the texts in use are in memory."""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from dflash_plugin.checkpoint.stored import save_tensors
from dflash_plugin.distill.teacher import Teacher

LABELS = 16  # The target's likeliest tokens that are kept for each position.


class Text(NamedTuple):
    tokens: torch.Tensor
    answer_start: int
    label_ids: torch.Tensor  # [tokens, LABELS], for the token after each one. Best first.
    label_probs: torch.Tensor
    states: torch.Tensor  # [tokens, aux layers, hidden size]


def save_texts(texts: list[Text], aux_layer_ids: Sequence[int], path: Path) -> None:
    """With no `aux_layer_ids` the file is small, and the target rereads each text when needed."""
    tensors = {
        "ends": torch.tensor([0, *(len(text.tokens) for text in texts)]).cumsum(0),
        "answer_starts": torch.tensor([text.answer_start for text in texts], dtype=torch.long),
    }
    for name in ("tokens", "label_ids", "label_probs"):
        tensors[name] = torch.cat([getattr(text, name) for text in texts])
    for i, layer_id in enumerate(aux_layer_ids):
        tensors[f"tap.{layer_id}"] = torch.cat([text.states[:, i] for text in texts])
    save_tensors(tensors, path)


class Corpus:
    def __init__(self, files: list[Path], teacher: Teacher, aux_layer_ids: Sequence[int]) -> None:
        self._files, self._teacher, self._aux_layer_ids = files, teacher, aux_layer_ids
        counts, self.answer_tokens = [], 0
        for path in files:
            with safe_open(path, "pt") as file:
                starts = file.get_tensor("answer_starts")
                self.answer_tokens += int(file.get_tensor("ends")[-1] - starts.sum())
            counts.append(len(starts))
        self._firsts = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Text:
        number = bisect.bisect_right(self._firsts, index) - 1
        index -= self._firsts[number]
        with safe_open(self._files[number], "pt") as file:
            span = slice(*file.get_slice("ends")[index : index + 2].tolist())
            tokens, ids, probs = (
                file.get_slice(name)[span].clone()
                for name in ("tokens", "label_ids", "label_probs")
            )
            names = [f"tap.{layer_id}" for layer_id in self._aux_layer_ids]
            if set(names) <= set(file.keys()):
                states = torch.stack([file.get_slice(name)[span] for name in names], 1)
            else:
                states = self._teacher.read(tokens[None], self._aux_layer_ids)[0][0].bfloat16()
            return Text(tokens, int(file.get_slice("answer_starts")[index]), ids, probs, states)
