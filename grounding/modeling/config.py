"""A model's architecture settings, stored with its weights."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field, field_serializer

from grounding.errors import GroundingError
from grounding.language.taught import TaughtWord
from grounding.storage.settings import TIMM_NAME, FrozenConfig

Switch = Literal[
    # G³raphGround's Table 3.
    "phrase_graph",
    "visual_graph",
    "fusion_graph",
    "image_context",
    "caption_context",
    "count_head",
    "fusion_per_phrase",
    # LSPN's Table 3.
    "enhance",
    "propagation",
    "to_subject",
    "to_object",
    "parsed_edges",
    # Additions to LSPN.
    "category_edges",
    "shortcut",
    # Additions to both.
    "backbone_score",
    "proposals",
    "candidate_messages",
    "geometry",
    "refinement",
    "presence",
    "relations",
    "colors",
]
"""A component that can be disabled for an ablation."""

ABLATABLE_GRAPHS: dict[str, dict[Switch, str]] = {
    "g3raphground": {
        "phrase_graph": "Phrase graph: messages between phrases",
        "visual_graph": "Visual graph: messages between regions",
        "fusion_graph": "Fusion graph: a phrase's candidates are compared",
    },
    "lspn": {
        "propagation": "Propagation: messages pass along relations",
        "to_subject": "Messages from object to subject",
        "to_object": "Messages from subject to object",
    },
}
"""The components that `Grounder.what_if` can disable in a trained model, with their descriptions."""


class ModelConfig(FrozenConfig):
    name: Literal["g3raphground", "lspn"]
    use_region_head: bool = False
    """Whether the model has a `RegionHead`, which detects instances and classifies their colors."""
    class_names: tuple[str, ...] = ()
    """The exhaustively labeled training classes. Each has a learned embedding in the region head."""
    words: tuple[TaughtWord, ...] = ()
    """The words added by `Grounder.teach`. They change no weight."""
    negative_count: int = Field(default=0, ge=0, le=100_000)
    """The number of common-noun embeddings that the region head uses as negatives. Set by training."""
    width: int = Field(default=128, ge=8, le=2048, multiple_of=2)
    """The hidden size."""
    candidates: int = Field(default=32, ge=2)
    """The maximum number of candidate regions for each phrase."""
    steps: int = Field(default=2, ge=1, le=16)
    """The number of message-passing steps."""
    dropout: float = Field(default=0.1, ge=0, lt=0.5)
    decoder: Literal["sets", "threshold", "best"] = "sets"
    """`sets` ranks instance sets with single boxes. `threshold` is G³raphGround's rule, and `best` LSPN's."""
    cnn: str | None = Field(default=None, pattern=TIMM_NAME)
    """A timm model to train as the image encoder, with the `anchors` backbone."""
    off: frozenset[Switch] = frozenset()
    """The disabled components."""

    @field_serializer("off")
    def _sort_switches(self, off: frozenset[Switch]) -> list[Switch]:
        return sorted(off)

    @property
    def graphs(self) -> dict[Switch, str]:
        """The enabled entries of `ABLATABLE_GRAPHS`."""
        return {name: text for name, text in ABLATABLE_GRAPHS[self.name].items() if name not in self.off}

    def check_graphs(self, names: Iterable[str]) -> frozenset[Switch]:
        """Return `names` as switches, or raise `GroundingError` if one is not in `graphs`."""
        requested = set(names)
        if unknown := requested - set(self.graphs):
            raise GroundingError(f"This model can switch off {', '.join(self.graphs)}, not '{min(unknown)}'.")
        return frozenset(name for name in self.graphs if name in requested)
