"""Writes tracks in MOTChallenge's CSV format."""

from grounding.result import Result


def format_mot_rows(result: Result) -> str:
    """Return a line for each box of a frame from `Grounder.track`.

    The columns are frame (from 1), id, left, top, width, height, confidence, and three unused ones.
    """
    assert result.frame_index is not None
    lines = []
    for phrase in result.phrases:
        rows = zip(phrase.track_ids or (), phrase.boxes, phrase.box_scores, strict=True)
        for track_id, (x1, y1, x2, y2), score in rows:
            box_text = f"{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f}"
            lines.append(f"{result.frame_index + 1},{track_id},{box_text},{score:.4f},-1,-1,-1\n")
    return "".join(lines)
