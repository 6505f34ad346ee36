"""The names of the shipped models and baselines. This module has no imports, so that `--help` stays fast."""

SHIPPED_MODELS = {"g3raphground": "G³raphGround", "lspn": "LSPN"}
"""Maps each model's name to its display name."""
DEFAULT_MODEL = "g3raphground"
"""The more accurate model on the validation sets."""
BASELINE_BACKBONES = {
    "backbone": "owlvit",
    "backbone-float32": "owlvit-float32",
    "owlvit": "owlvit-published",
}
"""Maps each baseline that `evaluate` accepts as a model to its `BackboneConfig.name`."""
