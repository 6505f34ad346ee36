"""OWL-ViT B/32 (Minderer et al. 2022), the default backbone: its pinned checkpoint and its architecture."""

REPOSITORY = "google/owlvit-base-patch32"
REVISION = "cbc355fb364588351c5d51c7f74465e8e7ec6f72"
FILES = ("config.json", "merges.txt", "vocab.json", "model.safetensors")

PATCH_SIZE = 32
PUBLISHED_GRID = (24, 24)
GRID = (20, 20)
"""640 px: the finest grid that should keep a CPU without int8 instructions within the latency budget."""
PATCH_COUNT = GRID[0] * GRID[1]
LAYER_COUNT = 12
HEAD_DIM = 64
ATTENTION_MAP_LAYERS = range(3, 8)
"""The layers that `compute_attention` averages. Their attention follows the shapes of objects."""
PIXEL_MEAN, PIXEL_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
