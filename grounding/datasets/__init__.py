"""Dataset loading and validation, the feature caches, and synthetic examples."""
