"""The frozen image and text encoders."""
