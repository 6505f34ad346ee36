"""The Gradio app."""

from grounding.utils.device import ON_ZEROGPU

if ON_ZEROGPU:
    # `spaces` patches CUDA, and fails if anything has queried CUDA before, as importing spaCy does.
    import spaces  # noqa: F401
