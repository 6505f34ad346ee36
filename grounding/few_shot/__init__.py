"""Few-shot learning: fits a word's embedding to a few labeled images. No model weight changes."""
