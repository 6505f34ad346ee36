"""Training settings: `TrainConfig`, which recipes and `--set` fill, and the fixed hyperparameters."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, model_validator

from grounding.backbones.registry import BackboneConfig
from grounding.errors import GroundingError, format_validation_error
from grounding.migrations import migrate_recipe, migrate_recipe_name
from grounding.modeling.config import ModelConfig
from grounding.storage.settings import FrozenConfig

RECIPES = Path(__file__).parent / "recipes"


class TrainConfig(FrozenConfig):
    model: ModelConfig
    backbone: BackboneConfig = BackboneConfig()
    epochs: int = Field(default=6, ge=1)
    min_steps: int = Field(default=0, ge=0)
    """Without `--epochs`, `epochs` is raised until the run has this many steps."""
    batch_size: int = Field(default=16, ge=1)
    """Images per step, over all processes. Each image comes with its captions."""
    max_images: int | None = Field(default=None, ge=1)
    """Train on only this many images from the start of each dataset."""
    loss: Literal["ranking", "g3raphground", "lspn"] = "ranking"
    """`ranking` is the shipped models' loss. The others are the papers'."""
    pretrain_epochs: int = Field(default=0, ge=0)
    """The length of each of G³raphGround's two pretraining stages, which precede `epochs`."""
    optimizer: Literal["adamw", "muon", "rmsprop"] = "adamw"
    learning_rate: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.05, ge=0)
    warmup_ratio: float = Field(default=0.03, ge=0, lt=1)
    """The fraction of steps with a linear warmup. The learning rate then decays linearly to zero."""
    cpu_bfloat16: bool = False
    """Mixed precision on a CPU: faster with bfloat16 instructions, and much slower without."""
    synthetic_per_image: int = Field(default=4, ge=0)
    """The synthetic examples that are added to an image's captions in each epoch."""
    captions_per_image: int | None = Field(default=None, ge=1)
    """The captions that are sampled for an image in each epoch. By default, all."""
    trainable: Literal["all", "region_head", "graphs"] = "all"
    """`graphs` is every module but the region head."""
    region_head_checkpoint: str | None = None
    """A checkpoint to copy the region head from. Both models have the same region head architecture."""
    preserve_base_model: bool = False
    """With `--init`: teach new words first, freeze the modules that all classes share, and keep the
    initial weights unless an epoch scores higher."""
    l2_sp_weight: float = Field(default=0.2, ge=0, le=1)
    """With `preserve_base_model`, the fraction of its distance from the initial value that a weight loses
    in each step. 0 disables L2-SP."""
    absent_per_image: int = Field(default=6, ge=0)
    """The phrases that are sampled as negatives of the presence head, for each image and epoch."""
    horizontal_flip: bool = True
    """Add a flipped copy of each image that has referring expressions or fewer than three sentences."""
    graph_drop_rate: float = Field(default=0.08, ge=0, le=1)
    """The fraction of steps with one graph disabled, so that `what_if` stays in distribution."""
    store_float16: bool = False
    """Halves the checkpoint's size."""
    seed: int = Field(default=0, ge=0)
    save_interval_seconds: float = Field(default=120, ge=0)
    """The time between saves of the training state within an epoch."""

    @model_validator(mode="after")
    def _check_consistency(self) -> "TrainConfig":
        if (self.backbone.name == "anchors") != (self.model.cnn is not None):
            raise ValueError("model.cnn and backbone.name=anchors require each other")
        if self.model.cnn and "presence" not in self.model.off:
            raise ValueError("model.cnn requires presence in model.off")
        if self.model.use_region_head and not self.backbone.name.startswith("owlvit"):
            raise ValueError("model.use_region_head requires the owlvit backbone")
        needs_region_head = self.trainable == "region_head" or self.region_head_checkpoint
        if needs_region_head and not self.model.use_region_head:
            raise ValueError("trainable=region_head and region_head_checkpoint require model.use_region_head")
        if self.pretrain_epochs and (self.model.name != "g3raphground" or self.model.cnn):
            raise ValueError("pretrain_epochs requires g3raphground on a frozen backbone")
        return self


@dataclass(frozen=True)
class LossWeights:
    """The weight of each loss term. The field names are the terms' TensorBoard tags."""

    # `losses.compute_grounding_losses`.
    proposals: float = 0.3
    candidates: float = 0.3
    boxes: float = 1.0
    plural: float = 0.3
    present: float = 1.0
    unboxed: float = 0.25
    absent_labels: float = 1.0
    absent_samples: float = 1.0
    instances: float = 0.3
    instance_boxes: float = 1.0
    merged_box: float = 1.0
    instance_set: float = 0.4
    auxiliary: float = 0.3
    relations: float = 1.0
    attention: float = 0.3
    edges: float = 0.01
    edge_logits: float = 5e-4
    """An L2 penalty that keeps the edge weights from saturating. It is logged with `edges`."""
    maps: float = 0.1

    # `losses.compute_region_losses`.
    region_instances: float = 1.0
    region_coarse: float = 0.3
    region_presence: float = 3.0
    region_boxes: float = 1.5
    region_colors: float = 1.0
    region_modifiers: float = 1.0

    # `paper_losses`.
    count: float = 0.5
    """G³raphGround's λ, which the paper tuned and does not give."""
    regression: float = 5.0
    """LSPN's λ."""


@dataclass(frozen=True)
class Hyperparameters:
    """The thresholds and rates of training that no recipe sets."""

    # Optimization.
    max_gradient_norm: float = 5.0
    cnn_learning_rate_scale: float = 0.1
    """The learning rate of a pretrained CNN, relative to the other modules' (LSPN §4.2)."""

    # Sampling.
    validation_fraction: float = 0.15
    """The images that are held out of a dataset without a validation split."""
    blank_image_rate: float = 0.05
    """The probability that a blank image is added to an image's absent phrases."""
    regions_per_image: int = 128
    """The region head trains on an image's top regions for the queries. More only add time."""
    hard_negative_classes: int = 9
    """The absent classes of an image that are sampled by backbone logit."""
    cooccurring_negative_classes: int = 3
    """The absent classes of an image that are sampled by co-occurrence with its classes."""
    negative_nouns: int = 5
    """The absent nouns of an image that has only captions."""
    negative_modifiers: int = 4
    """The false verbs or adjectives for each true one."""
    class_embedding_dropout: float = 0.3
    """The rate at which a known class is queried as unknown, which trains the open-vocabulary path."""

    # Losses.
    positive_iou: float = 0.5
    """Above this IoU, a box covers a target."""
    min_candidate_match_iou: float = 0.45
    """The IoU that a graph network's candidate needs to be matched to an instance."""
    min_refinement_iou: float = 0.35
    """A candidate with at most this IoU is not trained to regress to the answer."""
    min_region_refinement_iou: float = 0.25
    """A region with less IoU is not trained to regress to an instance."""
    caption_noun_weight: float = 0.6
    """The weight of a query from a caption, relative to a class of median frequency."""
    unlabeled_region_weight: float = 0.1
    """The weight of a region far from all boxes of a caption, which may not label every instance."""
    negatives_per_positive: int = 3
    """G³raphGround §4.1."""
    ranking_margin: float = 0.2
    """G³raphGround's γ, which the paper does not give."""

    # Calibration.
    target_recall: float = 0.958
    """Of present validation phrases. Slightly above 95%, so that other data has about 95%."""
    min_threshold_records: int = 200
    """With fewer validation phrases, the initial threshold is kept."""
    min_constraint_exponent: float = 1.2
    """With a lower exponent, a phrase could be found although its color claim is contradicted."""
    calibration_l2_weight: float = 10.0
    """An L2 penalty toward the initial calibration, which dominates on a tiny validation set."""

    # Fine-tuning with `preserve_base_model`.
    min_redefinition_images: int = 3
    """Fewer images cannot show that a dictionary word has another meaning in the data."""
    max_taught_phrases: int = 100
    """The captions of a large dataset have thousands of unknown names. Only the most frequent are tried."""
    negative_words_per_image: int = 4
    """The new words that validation queries in each image whose captions do not have them."""


DEFAULT_LOSS_WEIGHTS = LossWeights()
HYPERPARAMETERS = Hyperparameters()


def read_recipe(name: str) -> dict[str, Any]:
    """Read a shipped recipe by its name, or a TOML file by its path."""
    is_path = name.lower().endswith(".toml")
    path = Path(name) if is_path else RECIPES / f"{migrate_recipe_name(name)}.toml"
    if not path.is_file():
        shipped_names = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.toml")))
        raise GroundingError(f"There is no recipe '{name}': use a .toml file or one of {shipped_names}.")
    try:
        return migrate_recipe(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeError, OSError) as error:
        raise GroundingError(f"The recipe '{path}' cannot be read as UTF-8 TOML: {error}.") from error


def parse_setting(setting: str) -> dict[str, Any]:
    """Parse `model.steps=1` or `model.off=geometry,presence` as a recipe. Validation converts the strings."""
    key, separator, text = (part.strip() for part in setting.partition("="))
    if not separator:
        raise GroundingError(f"'{setting}' is not a setting such as seed=1 or model.steps=1.")
    value: Any = [name.strip() for name in text.split(",") if name] if key == "model.off" else text
    for name in reversed(key.split(".")):
        value = {name: value}
    return migrate_recipe(value)


def merge_recipes(*recipes: Mapping[str, Any]) -> TrainConfig:
    """Merge and validate. A later recipe overrides earlier ones, key by key in `model` and `backbone` too."""
    merged: dict[str, Any] = {}
    for recipe in recipes:
        for key, value in recipe.items():
            is_table = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = {**merged[key], **value} if is_table else value
    try:
        return TrainConfig.model_validate(merged)
    except ValidationError as error:
        raise GroundingError(f"The recipe has a bad setting, {format_validation_error(error)}.") from error
