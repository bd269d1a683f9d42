"""Ties a work folder to a run's settings and inputs, so that no other run's work is mixed in."""

import statistics

from dflash_plugin.checkpoint import source
from dflash_plugin.distill import checksums
from dflash_plugin.distill.chat import Chat
from dflash_plugin.distill.corpus import Corpus, Text
from dflash_plugin.distill.errors import DistillError
from dflash_plugin.distill.settings import Settings
from dflash_plugin.distill.teacher import Teacher
from dflash_plugin.distill.workspace import Workspace

_DECIDES_ANSWERS = (
    "revision",
    "seed",
    "num_prompts",
    "output_len",
    "max_model_len",
    "chat_template_kwargs",
    "max_num_seqs",
)
_DECIDES_TRAINING = (
    "init",
    "kind",
    "draft_config",
    "steps",
    "batch_size",
    "anchors",
    "learning_rate",
)
_REREAD_TEXTS = 16
_ROUNDING = 0.05  # Of probability that another dtype or device may move, in the median text.


class Claims:
    """`prompts` is the origin of the run's questions."""

    def __init__(self, work: Workspace, settings: Settings, chat: Chat, prompts: str) -> None:
        self._work, self._settings, self._chat = work, settings, chat
        folder = source.local_path(settings.target)
        self._is_on_hub = folder is None
        self._is_unchecked = work.has_unchecked_answers()
        self._answers = {
            "target": str(folder.resolve() if folder else settings.target),
            "prompts": prompts,
            **settings.chosen(*_DECIDES_ANSWERS),
        }

    def before_loading(self) -> None:
        settings = self._settings
        if self._is_unchecked:
            known = {}
        elif self._is_on_hub:  # Its weights may not be here yet.
            known = checksums.of_tokenizer(self._chat)
        else:
            known = self._target_checksums()
        self._work.claim_answers(self._answers, known)
        start = {}
        if settings.init:
            start = checksums.of_initial_draft(source.find_folder(settings.init))
        self._work.claim_training(settings.chosen(*_DECIDES_TRAINING), start)

    def after_loading(self, teacher: Teacher) -> None:
        if self._is_unchecked:
            self._check_by_rereading(teacher)
        if self._is_unchecked or self._is_on_hub:
            self._work.claim_answers(self._answers, self._target_checksums())

    def _target_checksums(self) -> dict[str, str]:
        folder = source.find_config(self._settings.target, self._settings.revision).parent
        return checksums.of_target(folder) | checksums.of_tokenizer(self._chat)

    def _check_by_rereading(self, teacher: Teacher) -> None:
        """With no checksum, the saved probabilities show whether this target gave the answers."""
        corpus = Corpus(self._work.all_answers()[:2], teacher, aux_layer_ids=[0])
        texts = (corpus[index] for index in range(min(len(corpus), _REREAD_TEXTS)))
        if statistics.median(_moved_probability(teacher, text) for text in texts) > _ROUNDING:
            raise DistillError(
                f"{self._work.folder} holds a run from before a change to the target's weights. "
                "Go back to what that run used to resume it, or choose another --work-dir."
            )


def _moved_probability(teacher: Teacher, text: Text) -> float:
    """At the first token of the answer, which depends most on the weights."""
    _, logits = teacher.read(text.tokens[None, : text.answer_start], aux_layer_ids=[0])
    position = text.answer_start - 1
    now = logits[0].softmax(0).cpu()[text.label_ids[position].long()]
    return float((now - text.label_probs[position]).abs().sum()) / 2
