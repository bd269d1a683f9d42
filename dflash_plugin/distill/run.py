"""A whole run: check, answer, train, measure, write."""

import math
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
from tqdm import tqdm

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.stored import StoredDraft, read_safetensors
from dflash_plugin.distill.answering import Answerer
from dflash_plugin.distill.card import model_card, public_name, verdict
from dflash_plugin.distill.chat import Chat
from dflash_plugin.distill.claims import Claims
from dflash_plugin.distill.collecting import Collector
from dflash_plugin.distill.corpus import Corpus
from dflash_plugin.distill.errors import DistillError, SettingsError
from dflash_plugin.distill.evaluation import measure
from dflash_plugin.distill.progress import AnsweringProgress
from dflash_plugin.distill.questions import (
    ENDLESS,
    GivenQuestions,
    Questions,
    WrittenQuestions,
)
from dflash_plugin.distill.ranks import Ranks, join_ranks
from dflash_plugin.distill.settings import Conversations, Settings
from dflash_plugin.distill.shape import draft_spec
from dflash_plugin.distill.student import Student
from dflash_plugin.distill.teacher import Teacher, read_config
from dflash_plugin.distill.training import train
from dflash_plugin.distill.workspace import Workspace
from dflash_plugin.outputs.draft_folder import DraftFolder

_CARD = "README.md"
_ANSWERING_SHARE = 0.45  # Of a time limit.


def distill(settings: Settings, conversations: Conversations | None = None) -> None:
    """With no `conversations`, the target writes its own prompts."""
    deadline = time.monotonic() + 60 * (settings.time_limit or math.inf)
    inputs = _inputs(settings)
    out = DraftFolder(settings.out, settings.overwrite, inputs)
    work = Workspace(settings.work_dir or out.path.parent / f"{out.path.name}.work")
    if work.folder.resolve().is_relative_to(out.path):
        raise SettingsError(f"--work-dir {work.folder} lies in --out. Choose another folder.")
    work.check_apart_from(inputs)
    with join_ranks(settings.device) as ranks, ExitStack() as stack:
        if ranks.leads:
            stack.enter_context(work.held())
        cards = [path.read_bytes() for path in (work.card, out.path / _CARD) if path.is_file()]
        is_written = ranks.largest(len(cards) == 2 and cards[0] == cards[1])
        if not is_written:
            out.check()
            with torch.enable_grad():
                _Run(settings, out, work, ranks, deadline).finish(conversations)
        elif ranks.leads:
            out.clear_leftovers()
        if ranks.leads:
            work.clear(keeps_answers=settings.work_dir is not None)
            print(f"Wrote {settings.out}.")


def _inputs(settings: Settings) -> list[Path]:
    models = [source.local_path(name) for name in (settings.target, settings.init) if name]
    folders = [path if path.is_dir() else path.parent for path in models if path]
    return [*folders, *(settings.dataset_path or ())]


class _Run:
    """Everything that can be checked is, before the target's weights load."""

    def __init__(
        self, settings: Settings, out: DraftFolder, work: Workspace, ranks: Ranks, deadline: float
    ) -> None:
        self._settings, self._ranks, self._deadline = settings, ranks, deadline
        self._out, self._work = out, work
        config = read_config(settings.target, **settings.hub)
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        self._max_length = min(settings.max_model_len, positions or settings.max_model_len)
        self._chat = Chat(settings.target, settings.chat_template_kwargs, **settings.hub)
        self._spec = draft_spec(settings, config, self._chat.spare_token())
        self._start = start = read_safetensors(settings.init) if settings.init else None
        if start and (self._spec.quantization or "hf_quant_config.json" in start.files):
            raise DistillError(f"{settings.init} is quantized. Give --init the unquantized draft.")
        self._facts: dict[str, Any] = {"chat_template_kwargs": settings.chat_template_kwargs}

    def finish(self, conversations: Conversations | None) -> None:
        settings, ranks = self._settings, self._ranks
        with tempfile.TemporaryFile() as store:
            questions = self._questions(conversations, store)
            teacher = self._load_teacher(questions)
            held_out, corpus = self._answers(teacher, questions)
        if ranks.leads:
            print(
                f"Training on {corpus.answer_tokens:,} tokens of {len(corpus):,} answers, with "
                f"{held_out.answer_tokens:,} tokens of {len(held_out)} more held out.",
                flush=True,
            )
        student = Student(self._spec, self._start, teacher, corpus, settings.seed)
        if settings.init and ranks.leads:
            before = measure(student.draft(), held_out).draft
            print(f"Before training: {before:.2f} tokens per step on held-out prompts.", flush=True)
            self._facts["init"] = public_name(settings.init)
            self._facts["tokens_per_step_before"] = round(before, 3)
        self._facts |= {
            "training_prompts": len(corpus),
            "answer_tokens": corpus.answer_tokens,
            "batch_size": settings.batch_size * ranks.count,
            "seed": settings.seed,
            "steps": train(student, corpus, self._work, ranks, settings, self._deadline),
        }
        if ranks.leads:
            self._write(student, held_out)

    def _questions(self, conversations: Conversations | None, store: IO[bytes]) -> Questions:
        settings, questions = self._settings, None
        if conversations is not None:
            questions = GivenQuestions(conversations, self._chat, settings, self._max_length, store)
        asked = questions or WrittenQuestions(self._chat, settings, self._max_length)
        self._facts["prompts"] = asked.origin
        return asked

    def _load_teacher(self, questions: Questions) -> Teacher:
        """Also refuses a work folder that holds another run's work."""
        settings, ranks, claims = self._settings, self._ranks, None
        if ranks.leads:
            claims = Claims(self._work, settings, self._chat, questions.origin)
            claims.before_loading()
        teacher = Teacher.load(settings.target, ranks.device, settings.dtype, **settings.hub)
        if claims:
            claims.after_loading(teacher)
        return teacher

    def _answers(self, teacher: Teacher, questions: Questions) -> tuple[Corpus, Corpus]:
        """The held-out ones, and those to train on. Once training has begun, none are added."""
        settings, work, aux_layer_ids = self._settings, self._work, self._spec.aux_layer_ids or ()
        if not self._ranks.largest(work.checkpoint.exists()):
            self._collect(teacher, questions)
            self._ranks.largest(0)
        files = work.all_answers()
        if len(files) < 2 or files[0] != work.answers(0):
            fix = "Raise --time-limit" if settings.time_limit else "Give more prompts"
            raise DistillError(f"The target gave too few answers of two tokens or more. {fix}.")
        return Corpus(files[:1], teacher, aux_layer_ids), Corpus(files[1:], teacher, aux_layer_ids)

    def _collect(self, teacher: Teacher, questions: Questions) -> None:
        settings, ranks, aux_layer_ids = self._settings, self._ranks, self._spec.aux_layer_ids or ()
        stops = teacher.stops | self._chat.stops
        answerer = Answerer(teacher, aux_layer_ids, stops, settings.output_len, self._max_length)
        now = time.monotonic()
        end = now + _ANSWERING_SHARE * (self._deadline - now)
        total = None if questions.count == ENDLESS else math.ceil(questions.count / ranks.count)
        with tqdm(
            desc="Answering", total=total, unit=" answers", miniters=0, disable=not ranks.leads
        ) as bar:
            progress = AnsweringProgress(bar, end, ranks.count, settings.time_limit)
            Collector(answerer, questions, self._work, ranks, settings, end).collect(progress)

    def _write(self, student: Student, held_out: Corpus) -> None:
        settings, spec, tensors = self._settings, self._spec, student.finish()
        figures = measure(student.draft(tensors), held_out)
        facts = self._facts | {
            "held_out_prompts": len(held_out),
            "held_out_tokens": held_out.answer_tokens,
            "tokens_per_step": round(figures.draft, 3),
            "tokens_per_step_of_lookup": round(figures.lookup, 3),
            "tokens_per_step_with_lookup": round(figures.together, 3),
        }
        card = model_card(settings, spec, figures, facts).encode(errors="backslashreplace")
        self._work.write(self._work.card, lambda path: path.write_bytes(card))
        extras = {**(self._start.files if self._start else {}), _CARD: card}
        self._out.write(StoredDraft(spec, tensors, extras))
        print(
            f"{figures.draft:.2f} tokens per step on {len(held_out)} held-out prompts. Lookup "
            f"alone gives {figures.lookup:.2f}, and the two together {figures.together:.2f}."
        )
        print(verdict(settings, spec, figures))
