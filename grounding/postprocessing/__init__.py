"""From model outputs to boxes, scores, claims and masks."""
