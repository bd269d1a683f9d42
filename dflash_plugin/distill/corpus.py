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
    states: torch.Tensor  # [tokens, taps, width]


def save_texts(texts: list[Text], taps: Sequence[int], path: Path) -> None:
    """With no `taps`, the file is small, and the target reads each text again when it is used."""
    tensors = {
        "ends": torch.tensor([0, *(len(text.tokens) for text in texts)]).cumsum(0),
        "answer_starts": torch.tensor([text.answer_start for text in texts], dtype=torch.long),
    }
    for name in ("tokens", "label_ids", "label_probs"):
        tensors[name] = torch.cat([getattr(text, name) for text in texts])
    for i, tap in enumerate(taps):
        tensors[f"tap.{tap}"] = torch.cat([text.states[:, i] for text in texts])
    save_tensors(tensors, path)


class Corpus:
    def __init__(self, files: list[Path], teacher: Teacher, taps: Sequence[int]) -> None:
        self._files, self._teacher, self._taps = files, teacher, taps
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
            names = [f"tap.{tap}" for tap in self._taps]
            if set(names) <= set(file.keys()):
                states = torch.stack([file.get_slice(name)[span] for name in names], 1)
            else:
                states = self._teacher.read(tokens[None], self._taps)[0][0].bfloat16()
            return Text(tokens, int(file.get_slice("answer_starts")[index]), ids, probs, states)
