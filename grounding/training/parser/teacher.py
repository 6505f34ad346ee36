"""Pseudo-labels tags and dependencies with a larger spaCy pipeline, which only training needs."""

import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path

import spacy
import torch
from spacy.language import Language
from tqdm import tqdm

from grounding.errors import GroundingError
from grounding.language.spacy_pipeline import make_doc
from grounding.storage.resources import get_cache_directory
from grounding.training.parser.samples import Sample
from grounding.utils.files import write_atomically
from grounding.utils.timing import log_duration

logger = logging.getLogger(__name__)

_Labels = tuple[list[str], list[int], list[str]]
"""The tags, heads and dependency labels of one sample."""


def add_teacher_labels(samples: list[Sample], teacher: str) -> list[Sample]:
    """Return `samples` with the labels of the pipeline `teacher`, which are cached on disk."""
    key = json.dumps([Path(teacher).name, [sample.words for sample in samples]])
    cache_path = get_cache_directory("parser") / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not cache_path.is_file():
        labels = _predict_labels(samples, _load_teacher(teacher))
        with write_atomically(cache_path) as temporary_path:
            temporary_path.write_text(json.dumps(labels), "utf-8")
    labels = json.loads(cache_path.read_text("utf-8"))
    return [
        replace(sample, tags=tags, heads=heads, deps=deps)
        for sample, (tags, heads, deps) in zip(samples, labels, strict=True)
    ]


def _load_teacher(teacher: str) -> Language:
    # The transformer teacher's library decorates one class with `torch.jit.script`, which newer torch lacks.
    vars(torch.jit).setdefault("script", lambda decorated: decorated)
    try:
        with log_duration(logger, "Loaded the teacher %s", teacher):
            return spacy.load(teacher, exclude=["ner", "lemmatizer", "attribute_ruler", "senter"])
    except (OSError, ValueError, ImportError) as error:
        raise GroundingError(
            f"Cannot load the teacher {teacher!r}: install that spaCy pipeline and its requirements, "
            "or give its directory."
        ) from error


def _predict_labels(samples: list[Sample], nlp: Language) -> list[_Labels]:
    # Sorting by length minimizes padding.
    order = sorted(range(len(samples)), key=lambda index: len(samples[index].words))
    docs = nlp.pipe((make_doc(nlp.vocab, samples[index].words) for index in order), batch_size=64)
    labels = {}
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.backends.cpu.get_cpu_capability() == "AVX512"):
        progress = tqdm(docs, "Teacher", len(order), unit="caption", disable=None)
        for index, doc in zip(order, progress, strict=True):
            tags, deps = [token.tag_ for token in doc], [token.dep_ for token in doc]
            labels[index] = tags, [token.head.i for token in doc], deps
    return [labels[index] for index in range(len(samples))]
