"""`grounding batch`: resumable inference over an image directory, or over the rows of a file."""
