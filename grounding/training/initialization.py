"""Initializes a run's model: its class names, its taught words and its weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from grounding.checkpoint import CheckpointConfig, load_model, read_config, resolve_checkpoint
from grounding.datasets.class_labels import gather_class_labels, list_labeled_names, teach_from_labels
from grounding.datasets.formats.example import Example
from grounding.datasets.samples import SampleBuilder, parse_class_names
from grounding.errors import GroundingError
from grounding.language.class_names import build_noun_query
from grounding.language.lexicon import common_nouns, lookup_entry, singular
from grounding.language.taught import MAX_TAUGHT_WORDS, TaughtWord
from grounding.language.tokenizer import is_lexical, split_words
from grounding.language.vocabulary import TaughtVocabulary
from grounding.language.word_lists import FUNCTION_WORDS
from grounding.modeling.config import ModelConfig
from grounding.modeling.instance_head import PROMPT_SCALE, InstanceHead
from grounding.modeling.model import GroundingModel
from grounding.preprocessing.queries import embed_prompt_ensemble
from grounding.training.config import HYPERPARAMETERS, TrainConfig

_REGION_HEAD_PREFIX = "region_head."
_CLASS_EMBEDDINGS_KEY = "region_head.instance_head.class_embeddings.weight"
_MISMATCH_MESSAGE = "The initial weights do not fit the model's settings."


@dataclass(frozen=True)
class InitialCheckpoint:
    """The checkpoint that `--init` names."""

    directory: Path
    """For error messages and migrations. A resumed run may read the other fields from its state."""
    config: CheckpointConfig
    weights: dict[str, Tensor]


def add_class_names(
    config: TrainConfig, examples: Sequence[Example], resumed_model: ModelConfig | None
) -> TrainConfig:
    """Set the region head's sizes: those of its source, plus the new classes in `examples` if it trains.

    A resumed run already has the region head of `region_head_checkpoint`, in `resumed_model`.
    """
    if not config.model.use_region_head:
        return config
    source = config.model
    if config.region_head_checkpoint:
        source = resumed_model or read_config(resolve_checkpoint(config.region_head_checkpoint)).model
    names_by_query = {build_noun_query(name): name for name in source.class_names}
    if config.trainable != "graphs":
        for caption in dict.fromkeys(example.caption for example in examples if example.inventory):
            for name in parse_class_names(caption):
                names_by_query.setdefault(build_noun_query(name), name)
    sizes = {
        "class_names": tuple(names_by_query.values()),
        "negative_count": source.negative_count or len(common_nouns()),
    }
    return config.model_copy(update={"model": config.model.model_copy(update=sizes)})


def teach_missing_words(
    config: ModelConfig, examples: Sequence[Example], builder: SampleBuilder
) -> tuple[TaughtWord, ...]:
    """Return the model's taught words, plus the names in `examples` that it lacks or misreads."""
    classes = gather_class_labels(list_labeled_names(examples, builder), examples, builder)
    images = list(dict.fromkeys(example.image for example in examples))
    class_queries = set(map(build_noun_query, config.class_names))
    familiar_queries = class_queries | set(map(build_noun_query, common_nouns()))
    words, phrase_count = list(config.words), 0
    for labels in sorted(classes, key=lambda labels: -len(labels.boxes)):
        query = build_noun_query(labels.name)
        is_corrected = bool(labels.absent) and not labels.is_class
        is_required = (
            builder.query_builder.vocabulary.find_word(labels.name) is not None
            or _is_out_of_vocabulary(labels.name)
            or is_corrected
            or (labels.is_class and query not in class_queries)
        )
        may_be_redefined = len(labels.boxes) >= HYPERPARAMETERS.min_redefinition_images and (
            labels.is_class or query not in familiar_queries
        )
        has_capacity = len(words) < MAX_TAUGHT_WORDS and (
            labels.is_class or phrase_count < HYPERPARAMETERS.max_taught_phrases
        )
        if not (has_capacity and (labels.boxes or is_corrected) and (is_required or may_be_redefined)):
            continue
        if not labels.is_class:
            phrase_count += 1
        with suppress(GroundingError):  # A name that cannot be taught is left to the graph network.
            word = teach_from_labels(labels, classes, images, builder)
            if is_required or word.redefined:
                words.append(word)
    return TaughtVocabulary(words).words


def _is_out_of_vocabulary(name: str) -> bool:
    parts = [part for word in split_words(name) for part in word.text.split("-") if is_lexical(part)]
    return not all(
        part in FUNCTION_WORDS or any(lookup_entry(part)) or any(lookup_entry(singular(part)))
        for part in parts
    )


@torch.no_grad()
def create_initial_model(
    config: TrainConfig, init: InitialCheckpoint | None, builder: SampleBuilder
) -> GroundingModel:
    """Return a model with the weights of `init`. A region head or class that `init` lacks is initialized."""
    backbone = builder.backbone
    model = GroundingModel(config.model, backbone.patch_dim, backbone.text_dim, pretrained=init is None)
    weights = {} if init is None else dict(init.weights)
    if config.region_head_checkpoint is not None:
        directory = resolve_checkpoint(config.region_head_checkpoint)
        source = load_model(directory, read_config(directory), backbone).state_dict()
        weights = {name: weights[name] for name in weights if not name.startswith(_REGION_HEAD_PREFIX)}
        weights |= {name: source[name] for name in source if name.startswith(_REGION_HEAD_PREFIX)}
    if model.region_head is not None:
        head, stored_embeddings = model.region_head.instance_head, weights.get(_CLASS_EMBEDDINGS_KEY)
        first_new_row = 1 if stored_embeddings is None else len(stored_embeddings)  # Row 0 is padding.
        _initialize_class_embeddings(head, config.model.class_names, first_new_row, builder)
        if stored_embeddings is None:
            nouns = list(map(build_noun_query, common_nouns()))
            builder.text_cache.add(nouns)
            head.negative_embeddings.copy_(builder.text_cache.embed_phrases(nouns))
        elif stored_embeddings.shape[1] == head.class_embeddings.embedding_dim:
            new_rows = head.class_embeddings.weight[first_new_row:]
            weights[_CLASS_EMBEDDINGS_KEY] = torch.cat([stored_embeddings.cpu(), new_rows])
    try:
        incompatible = model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise GroundingError(_MISMATCH_MESSAGE) from error
    has_new_modules = init is None or (config.model.use_region_head and not init.config.model.use_region_head)
    if incompatible.unexpected_keys or (incompatible.missing_keys and not has_new_modules):
        raise GroundingError(_MISMATCH_MESSAGE)
    return model


def _initialize_class_embeddings(
    head: InstanceHead, class_names: Sequence[str], first_row: int, builder: SampleBuilder
) -> None:
    """Start each class from `first_row` on as a prompt ensemble, which is better than any one prompt."""
    if queries := list(map(build_noun_query, class_names[first_row - 1 :])):
        embed_phrases = builder.text_cache.embed_phrases
        shifts = embed_prompt_ensemble(queries, embed_phrases) - embed_phrases(queries)
        head.class_embeddings.weight[first_row:, : builder.backbone.text_dim] = shifts / PROMPT_SCALE
