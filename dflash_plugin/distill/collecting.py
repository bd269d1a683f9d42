"""Fills the workspace with the target's answers, skipping the batches that it has."""

import itertools
import math
import time
from functools import partial

from dflash_plugin.distill.answering import Answerer
from dflash_plugin.distill.corpus import Text, save_texts
from dflash_plugin.distill.progress import AnsweringProgress
from dflash_plugin.distill.questions import Questions, batch_places, held_out_count
from dflash_plugin.distill.ranks import Ranks
from dflash_plugin.distill.settings import Settings
from dflash_plugin.distill.workspace import Workspace

_SPARE_BATCH = 999_999  # The number of the answers that batch 0 gives up to training.
_LEAST_TIME = 0.25  # Of the last batch's. In less, a batch would hardly get past its prompts.


class Collector:
    def __init__(
        self,
        answerer: Answerer,
        questions: Questions,
        work: Workspace,
        ranks: Ranks,
        settings: Settings,
        deadline: float,
    ) -> None:
        self._answerer = answerer
        self._questions = questions
        self._work = work
        self._ranks = ranks
        self._settings = settings
        self._deadline = deadline

    def collect(self, progress: AnsweringProgress) -> None:
        size, last_seconds = self._settings.max_num_seqs, 0.0
        for number in itertools.count(self._ranks.rank, self._ranks.count):
            places = batch_places(self._questions.count, size, number)
            if not places:
                return
            if self._work.answers(number).exists():
                continue
            started = time.monotonic()
            if self._deadline - started <= _LEAST_TIME * last_seconds:
                return
            if number == 0:
                self._collect_held_out(places, progress)
            else:
                self._save(number, self._answer(places, number, progress))
            last_seconds = (time.monotonic() - started) / math.ceil(len(places) / size)

    def _collect_held_out(self, places: range, progress: AnsweringProgress) -> None:
        """Their number is a share of what there is time to answer, which the first ones show."""
        size, started = self._settings.max_num_seqs, time.monotonic()
        texts: list[Text] = []
        wanted = len(places)
        for first in range(0, len(places), size):
            texts += self._answer(places[first : first + size], 0, progress)
            spent = min((time.monotonic() - started) / (self._deadline - started), 1)
            if spent:
                in_time = math.ceil(len(texts) * self._ranks.count / spent)
                wanted = min(wanted, held_out_count(in_time))
            if len(texts) >= wanted:
                break
        self._save(_SPARE_BATCH, texts[wanted:])
        self._save(0, texts[:wanted])

    def _answer(self, places: range, number: int, progress: AnsweringProgress) -> list[Text]:
        prompts, seed = self._questions.take(places), self._settings.seed + number
        texts = self._answerer.answer(prompts, seed, self._deadline, progress.note_pass)
        progress.note_answers(len(texts))
        return texts

    def _save(self, number: int, texts: list[Text]) -> None:
        if not texts:
            return
        used = sum(other.stat().st_size for other in self._work.all_answers())
        fits = used + sum(text.states.nbytes for text in texts) <= self._settings.cache_gb * 1e9
        aux_layer_ids = self._answerer.aux_layer_ids if fits else ()
        self._work.write(self._work.answers(number), partial(save_texts, texts, aux_layer_ids))
