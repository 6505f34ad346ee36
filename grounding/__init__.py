"""Phrase grounding that explains itself."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from grounding.errors import GroundingError

__version__ = "0.3.0"

if TYPE_CHECKING:
    from grounding.explanation import Explanation, Propagation
    from grounding.few_shot.support_set import LabeledImage
    from grounding.grounder import Grounder, Request, Spans
    from grounding.language.graph import CaptionGraph, Node, Relation
    from grounding.language.taught import TaughtWord
    from grounding.modeling.config import Switch
    from grounding.preprocessing.image import ImageSource, LazyImage
    from grounding.preprocessing.video import VideoSource
    from grounding.result import Box, Claim, ClaimKind, DetectionArrays, Phrase, Result, Verdict
    from grounding.visualization.figure import Figure
    from grounding.visualization.options import DrawingOptions

__all__ = [
    "Box",
    "CaptionGraph",
    "Claim",
    "ClaimKind",
    "DetectionArrays",
    "DrawingOptions",
    "Explanation",
    "Figure",
    "Grounder",
    "GroundingError",
    "ImageSource",
    "LabeledImage",
    "LazyImage",
    "Node",
    "Phrase",
    "Propagation",
    "Relation",
    "Request",
    "Result",
    "Spans",
    "Switch",
    "TaughtWord",
    "Verdict",
    "VideoSource",
]

# Imported at first access, so that the command line starts without PyTorch.
_EXPORTS_BY_MODULE = {
    "explanation": ("Explanation", "Propagation"),
    "few_shot.support_set": ("LabeledImage",),
    "grounder": ("Grounder", "Request", "Spans"),
    "language.graph": ("CaptionGraph", "Node", "Relation"),
    "language.taught": ("TaughtWord",),
    "modeling.config": ("Switch",),
    "preprocessing.image": ("ImageSource", "LazyImage"),
    "preprocessing.video": ("VideoSource",),
    "result": ("Box", "Claim", "ClaimKind", "DetectionArrays", "Phrase", "Result", "Verdict"),
    "visualization.figure": ("Figure",),
    "visualization.options": ("DrawingOptions",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"grounding.{module}"), name)
    raise AttributeError(f"module 'grounding' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
