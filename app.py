"""Runs the app: `python app.py`. A Hugging Face Space starts here."""

from grounding.ui.server import launch

if __name__ == "__main__":
    launch()
