"""Fills the workspace with the target's answers, skipping the batches that it has."""

import itertools
import time
from functools import partial

from tqdm import tqdm

from dflash_plugin.distill.answering import Answerer
from dflash_plugin.distill.corpus import save_texts
from dflash_plugin.distill.questions import ENDLESS, Questions, batch_places
from dflash_plugin.distill.ranks import Ranks
from dflash_plugin.distill.settings import Settings
from dflash_plugin.distill.workspace import Workspace


def collect_answers(
    answerer: Answerer,
    questions: Questions,
    work: Workspace,
    ranks: Ranks,
    settings: Settings,
    deadline: float,
) -> None:
    total = None if questions.count == ENDLESS else -(-questions.count // ranks.count)
    with tqdm(desc="Answering", total=total, unit=" prompts", disable=not ranks.leads) as bar:
        tokens = 0

        def note(count: int) -> None:
            nonlocal tokens
            tokens += count
            bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
            bar.update(0)

        bar.miniters = 0
        for number in itertools.count(ranks.rank, ranks.count):
            places = batch_places(questions.count, settings.max_num_seqs, number)
            now, path = time.monotonic(), work.answers(number)
            if not places or (now >= deadline and not path.exists()):
                break
            if not path.exists():
                # The held-out prompts must leave time for others.
                end = deadline if number else (now + deadline) / 2
                size, texts = settings.max_num_seqs, []
                for start in range(0, len(places), size):
                    prompts = questions.take(places[start : start + size])
                    texts += answerer.answer(prompts, settings.seed + number, end, note)
                used = sum(other.stat().st_size for other in work.all_answers())
                fits = used + sum(text.states.nbytes for text in texts) <= settings.cache_gb * 1e9
                if texts:
                    work.write(path, partial(save_texts, texts, answerer.taps if fits else ()))
            bar.update(len(places))
