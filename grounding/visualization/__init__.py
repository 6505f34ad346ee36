"""Annotated images, heat maps and figures of a `Result`. Nothing here depends on Gradio."""
