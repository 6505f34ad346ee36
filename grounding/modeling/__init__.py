"""The networks: `ModelInputs` in, `ModelOutput` out. No file, parser or cache is used here."""
