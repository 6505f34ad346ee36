"""The architecture of the parser's spaCy pipeline, and its training loop."""

import gc
import random
from typing import Any

import numpy as np
import spacy
from spacy.language import Language
from spacy.pipeline.tok2vec import Tok2VecListener
from spacy.tokens import Doc
from spacy.training import Example
from thinc.api import Adam, NumpyOps, fix_random_seed, set_dropout_rate
from tqdm import tqdm

from grounding.language.spacy_pipeline import CHUNK_LABELS, make_doc
from grounding.training.parser.samples import ParserTrainingConfig, Sample, augment_sample

_WIDTH = 96
_MAX_INITIALIZATION_SAMPLES = 5000

_ENCODER_CONFIG = {
    "@architectures": "spacy.Tok2Vec.v2",
    "embed": {
        "@architectures": "spacy.MultiHashEmbed.v2",
        "width": _WIDTH,
        "attrs": ["ORTH", "SUFFIX", "SHAPE"],
        "rows": [8000, 2000, 200],
        "include_static_vectors": False,
    },
    "encode": {
        "@architectures": "spacy.MaxoutWindowEncoder.v2",
        "width": _WIDTH,
        "depth": 5,
        "window_size": 1,
        "maxout_pieces": 2,
    },
}
_LISTENER_CONFIG = {"@architectures": "spacy.Tok2VecListener.v1", "width": _WIDTH, "upstream": "tok2vec"}
_TAGGER_CONFIG = {"@architectures": "spacy.Tagger.v2", "tok2vec": _LISTENER_CONFIG}
_PARSER_CONFIG = {
    "@architectures": "spacy.TransitionBasedParser.v2",
    "state_type": "parser",
    "extra_state_tokens": False,
    "hidden_width": 64,
    "maxout_pieces": 2,
    "use_upper": True,
    "tok2vec": _LISTENER_CONFIG,
}


def train_pipeline(
    teacher_samples: list[Sample],
    chunk_samples: list[Sample],
    epochs: int,
    seed: int,
    config: ParserTrainingConfig,
) -> Language:
    """Train for `epochs` passes over `chunk_samples`, with random `teacher_samples` in every batch."""
    fix_random_seed(seed)
    rng = random.Random(seed)
    nlp = _create_pipeline()
    pipes: dict[str, Any] = dict(nlp.pipeline)
    for label in CHUNK_LABELS:
        pipes["chunker"].add_label(label)
    examples = [_make_example(nlp, sample) for sample in teacher_samples[:_MAX_INITIALIZATION_SAMPLES]]
    for tag in sorted({tag for sample in teacher_samples for tag in sample.tags or ()}):
        pipes["tagger"].add_label(tag)
    nlp.initialize(lambda: examples)
    # NumPy's matrix multiplication is about twice as fast as thinc's BLIS.
    for pipe in pipes.values():
        for layer in pipe.model.walk():
            layer.ops = NumpyOps(use_blis=False)

    chunk_samples = list(chunk_samples)
    batch_starts = range(0, len(chunk_samples), config.chunk_batch_size)
    total_steps = epochs * len(batch_starts)
    optimizer = Adam(config.learning_rate, L2=config.weight_decay, use_averages=False)
    gc.freeze()  # Otherwise the garbage collector repeatedly traverses all samples.
    with tqdm(desc="Parser", total=total_steps, unit="batch", disable=None) as progress:
        for epoch in range(epochs):
            rng.shuffle(chunk_samples)
            for step, start in enumerate(batch_starts, epoch * len(batch_starts)):
                warmup = (step + 1) / (config.warmup_fraction * total_steps)
                optimizer.learn_rate = config.learning_rate * min(warmup, 1 - step / total_steps)
                batch = rng.choices(teacher_samples, k=config.teacher_batch_size)
                batch += chunk_samples[start : start + config.chunk_batch_size]
                loss = _compute_gradients(
                    nlp, [augment_sample(sample, rng, config) for sample in batch], config
                )
                for pipe in pipes.values():
                    pipe.finish_update(optimizer)
                progress.set_postfix(phrase_loss=f"{loss:.3f}", refresh=False)
                progress.update()
    gc.unfreeze()

    # Copy the weights to a new pipeline, whose vocabulary has none of the training words.
    excluded = ["vocab", "tokenizer"]
    trained = _create_pipeline().from_bytes(nlp.to_bytes(exclude=excluded), exclude=excluded)
    for label in (*pipes["tagger"].labels, *CHUNK_LABELS):
        trained.vocab.strings.add(label)
    return trained


def _create_pipeline() -> Language:
    nlp = spacy.blank("en")
    nlp.add_pipe("tok2vec", config={"model": _ENCODER_CONFIG})
    nlp.add_pipe("tagger", config={"model": _TAGGER_CONFIG})
    nlp.add_pipe(
        "parser", config={"model": _PARSER_CONFIG, "min_action_freq": 5, "update_with_oracle_cut_size": 0}
    )
    nlp.add_pipe("tagger", "chunker", config={"model": _TAGGER_CONFIG})
    return nlp


def _make_example(nlp: Language, sample: Sample) -> Example:
    reference = Doc(nlp.vocab, words=sample.words, heads=sample.heads, deps=sample.deps)
    return Example(make_doc(nlp.vocab, sample.words), reference)


def _compute_gradients(nlp: Language, batch: list[Sample], config: ParserTrainingConfig) -> float:
    """Accumulate the gradients of `batch`, whose teacher samples are first, and return the chunker's loss.

    `Language.update` would run every component on every caption, including the slow dependency parser.
    """
    pipes: dict[str, Any] = dict(nlp.pipeline)
    teacher_count = config.teacher_batch_size
    examples = [_make_example(nlp, sample) for sample in batch[:teacher_count]]
    docs = [example.predicted for example in examples]
    docs += [make_doc(nlp.vocab, sample.words) for sample in batch[teacher_count:]]
    set_dropout_rate(pipes["tok2vec"].model, config.dropout)
    doc_vectors, backpropagate_encoder = pipes["tok2vec"].model.begin_update(docs)
    word_vectors = np.concatenate(doc_vectors)

    chunk_labels = [label for sample in batch for label in sample.chunks]
    loss, gradient = _compute_cross_entropy(pipes["chunker"], word_vectors, chunk_labels)
    tags = [tag for sample in batch[:teacher_count] for tag in sample.tags or ()]
    gradient[: len(tags)] += _compute_cross_entropy(pipes["tagger"], word_vectors[: len(tags)], tags)[1]
    doc_gradients = np.split(gradient, np.cumsum([len(doc) for doc in docs])[:-1])

    def add_parser_gradients(parser_gradients: list[np.ndarray]) -> list[Doc]:
        for doc_gradient, parser_gradient in zip(doc_gradients, parser_gradients, strict=False):
            doc_gradient += parser_gradient
        return []

    (listener,) = pipes["tok2vec"].listener_map["parser"]
    batch_id = Tok2VecListener.get_batch_id(docs[:teacher_count])
    listener.receive(batch_id, doc_vectors[:teacher_count], add_parser_gradients)
    pipes["parser"].update(examples, drop=config.dropout)
    backpropagate_encoder(doc_gradients)
    return loss


def _compute_cross_entropy(tagger: Any, vectors: np.ndarray, labels: list[str]) -> tuple[float, np.ndarray]:
    """Return the mean loss, and the gradient of the summed loss with respect to (words, width) `vectors`."""
    label_ids = {label: index for index, label in enumerate(tagger.labels)}
    targets = np.arange(len(labels)), [label_ids[label] for label in labels]
    probabilities, backpropagate = tagger.model.get_ref("softmax").begin_update(vectors)
    logit_gradient = probabilities.copy()
    logit_gradient[targets] -= 1
    return float(-np.log(probabilities[targets] + 1e-9).mean()), backpropagate(logit_gradient)
