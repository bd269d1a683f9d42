"""The training loop, with its checkpoints."""

import math
import pickle
import time
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from dflash_plugin.distill.batches import Batch, draw_anchors, draw_texts
from dflash_plugin.distill.corpus import Corpus
from dflash_plugin.distill.errors import DistillError
from dflash_plugin.distill.objective import block_loss
from dflash_plugin.distill.ranks import Ranks
from dflash_plugin.distill.settings import Settings
from dflash_plugin.distill.student import Student
from dflash_plugin.distill.workspace import Workspace

_VISITS = 2  # Of each answer token as an anchor, in a run with no --steps.
_LEAST_STEPS = 200
_DECAY_SHARE = 0.7  # Of the run, over which the rate falls to zero.


def _loss(
    student: Student, corpus: Corpus, settings: Settings, number: int, step: int
) -> torch.Tensor:
    """Of batch `number`. A causal block's last rows seldom count, so most steps leave them out."""
    draft, depth = student.draft(), student.spec.trained_depth
    if step % 4 and all(layer.causal for layer in student.spec.layers):
        depth = math.ceil(depth * 2 / 3)
    generator = torch.Generator().manual_seed(settings.seed * 1_000_003 + number)
    batch = Batch.of(
        draw_texts(corpus, number, settings.batch_size, settings.seed), draft.head.device
    )
    return block_loss(
        draft, batch, *draw_anchors(batch, settings.anchors, generator), depth, generator
    )


def _resume(
    student: Student, optimizer: torch.optim.Optimizer, work: Workspace
) -> tuple[int, float]:
    if not work.checkpoint.exists():
        return 0, 0.0
    try:
        saved = torch.load(work.checkpoint, map_location="cpu", weights_only=True)
        student.restore(saved["weights"])
        optimizer.load_state_dict(saved["optimizer"])
        return saved["step"], saved["progress"]
    except (OSError, EOFError, KeyError, RuntimeError, pickle.UnpicklingError):
        raise DistillError(f"{work.checkpoint} is damaged. Delete it to train again.") from None


def _save(state: dict[str, object], path: Path) -> None:
    try:
        torch.save(state, path)
    except RuntimeError as error:  # It does not raise OSError for a full disk.
        raise OSError(f"Cannot write {path}. Is the disk full? ({error})") from None


def train(
    student: Student,
    corpus: Corpus,
    work: Workspace,
    ranks: Ranks,
    settings: Settings,
    deadline: float,
) -> int:
    """Returns the steps taken. The schedule follows the clock if time runs out before they do."""
    anchors = settings.batch_size * settings.anchors * ranks.count
    steps = settings.steps or max(_VISITS * corpus.answer_tokens // anchors, _LEAST_STEPS)
    weights = list(student.weights.values())
    groups = student.groups(settings.learning_rate)
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
    step, resumed = _resume(student, optimizer, work)
    ranks.follow_leader(weights)
    if step and ranks.leads:
        print(f"Resuming after step {step}.", flush=True)

    started = saved_at = time.monotonic()
    progress, mean_loss, pause = resumed, math.nan, settings.save_every
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(
        desc="Training", total=1, initial=progress, bar_format=layout, disable=not ranks.leads
    ) as bar:
        while progress < 1:
            loss = _loss(student, corpus, settings, step * ranks.count + ranks.rank, step)
            loss.backward()
            ranks.average(weight.grad for weight in weights if weight.grad is not None)
            if not torch.nn.utils.clip_grad_norm_(weights, 1).isfinite():
                raise DistillError(
                    f"Training diverged at step {step}. Lower --learning-rate, or pass a --dtype "
                    "other than float16."
                )
            for group in optimizer.param_groups:
                warmth = min(max(step + 1 - group["waits"], 0) / (8 + group["waits"] / 2), 1)
                group["lr"] = group["peak"] * min(warmth, (1 - progress) / _DECAY_SHARE)
            optimizer.step()
            optimizer.zero_grad()

            step, now = step + 1, time.monotonic()
            by_clock = resumed + (1 - resumed) * (now - started) / max(deadline - started, 1e-9)
            progress = min(ranks.largest(max(step / steps, by_clock)), 1)
            mean_loss = (
                loss.item() if math.isnan(mean_loss) else 0.95 * mean_loss + 0.05 * loss.item()
            )
            bar.set_postfix_str(f"step {step}, loss {mean_loss:.2f}", refresh=False)
            bar.update(progress - bar.n)
            if ranks.leads and (progress == 1 or now - saved_at >= pause):
                state = {"weights": student.weights, "optimizer": optimizer.state_dict()}
                work.write(
                    work.checkpoint,
                    partial(_save, state | {"step": step, "progress": progress}),
                )
                saved_at = time.monotonic()
                pause = max(
                    settings.save_every, 10 * (saved_at - now)
                )  # A large draft saves slowly.
    return step
