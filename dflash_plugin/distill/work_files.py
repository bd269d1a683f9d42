"""The names that a run uses in its work folder, and how a file shows that a run wrote it.

The folder may be one of the user's, so a name alone shows nothing, unless it ends in `PARTIAL`.
"""

import pickle
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from dflash_plugin.outputs.ownership import is_plain_file, read_object

VERSION = 1
ANSWERS_CLAIM, TRAINING_CLAIM = "answers.json", "training.json"
CHECKPOINT, CARD = "training.pt", "card.txt"
ANSWERS = re.compile(r"answers-[0-9]{6,}\.safetensors")
PARTIAL = ".distill-partial"

_CLAIM_KEYS = {
    ANSWERS_CLAIM: {"target", "prompts", "--seed", "--output-len", "--max-num-seqs"},
    TRAINING_CLAIM: {"--init", "--kind", "--draft-config", "--anchors"},
}
_ANSWER_TENSORS = {"ends", "answer_starts", "tokens", "label_ids", "label_probs"}
_CHECKPOINT_KEYS = {"weights", "optimizer", "step", "progress"}


def is_reserved(name: str) -> bool:
    name = name.removesuffix(PARTIAL)
    return name in (*_CLAIM_KEYS, CHECKPOINT, CARD) or bool(ANSWERS.fullmatch(name))


def is_ours(path: Path) -> bool:
    if not is_reserved(path.name) or not is_plain_file(path):
        return False
    if path.name.endswith(PARTIAL):
        return True
    if path.name in _CLAIM_KEYS:
        claim = read_object(path)
        return claim.get("version") == VERSION and _CLAIM_KEYS[path.name] <= set(claim)
    if path.name == CHECKPOINT:
        return _is_checkpoint(path)
    if path.name == CARD:
        return _is_card(path)
    return _is_answers(path)


def _is_checkpoint(path: Path) -> bool:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, EOFError, ValueError, RuntimeError, pickle.UnpicklingError):
        return False
    return isinstance(saved, dict) and set(saved) == _CHECKPOINT_KEYS


def _is_card(path: Path) -> bool:
    text = path.read_bytes()
    return text.startswith(b"---\n") and b"\n`dflash-plugin distill` " in text


def _is_answers(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return _ANSWER_TENSORS.issubset(file.keys())
    except SafetensorError:
        return False
