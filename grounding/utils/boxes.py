"""Box operations on (..., 4) tensors. A box is (x1, y1, x2, y2) unless a name says otherwise."""

import torch
from torch import Tensor

_EPSILON = 1e-4
_MIN_DECODED_SIZE = 10 * _EPSILON
_MAX_LOG_SCALE = 4


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    center, size = boxes.chunk(2, -1)
    return torch.cat([center - size / 2, center + size / 2], -1)


def get_center_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return (..., 2) centers and (..., 2) sizes. Sizes are clamped to be positive."""
    top_left, bottom_right = boxes.chunk(2, -1)
    return (top_left + bottom_right) / 2, (bottom_right - top_left).clamp(min=_EPSILON)


def box_area(boxes: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 - x1) * (y2 - y1)


def box_intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the area of the intersection. Leading dimensions broadcast."""
    left, top, right, bottom = first.unbind(-1)
    other_left, other_top, other_right, other_bottom = second.unbind(-1)
    width = torch.minimum(right, other_right) - torch.maximum(left, other_left)
    height = torch.minimum(bottom, other_bottom) - torch.maximum(top, other_top)
    return width.relu_() * height.relu_()


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection over union. Leading dimensions broadcast."""
    intersection = box_intersection(first, second)
    return intersection / (box_area(first) + box_area(second) - intersection).clamp(min=_EPSILON**2)


def pairwise_box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the (..., A, B) IoU of (..., A, 4) and (..., B, 4) boxes."""
    return box_iou(first.unsqueeze(-2), second.unsqueeze(-3))


def enclose_boxes(boxes: Tensor) -> Tensor:
    """Return the (..., 4) smallest box that encloses all (..., A, 4) `boxes`."""
    return torch.cat([boxes[..., :2].amin(-2), boxes[..., 2:].amax(-2)], -1)


def enclose_boxes_cumulative(boxes: Tensor) -> Tensor:
    """Return the (..., A, 4) enclosing boxes of each prefix of (..., A, 4) `boxes`."""
    return torch.cat([boxes[..., :2].cummin(-2).values, boxes[..., 2:].cummax(-2).values], -1)


def encode_offsets(anchors: Tensor, boxes: Tensor) -> Tensor:
    """Return the regression targets (tx, ty, tw, th) from `anchors` to `boxes` (LSPN Eq. 9 and 10)."""
    (anchor_center, anchor_size), (center, size) = get_center_and_size(anchors), get_center_and_size(boxes)
    return torch.cat([(center - anchor_center) / anchor_size, (size / anchor_size).log()], -1)


def decode_offsets(anchors: Tensor, offsets: Tensor) -> Tensor:
    """Apply `offsets` to `anchors` (LSPN Eq. 11 and 12). The boxes are clipped to [0, 1], and never empty."""
    anchor_center, anchor_size = get_center_and_size(anchors)
    center = anchor_center + anchor_size * offsets[..., :2]
    size = anchor_size * offsets[..., 2:].clamp(max=_MAX_LOG_SCALE).exp()
    boxes = cxcywh_to_xyxy(torch.cat([center, size], -1))
    top_left = boxes[..., :2].clamp(0, 1 - _MIN_DECODED_SIZE)
    bottom_right = torch.maximum(boxes[..., 2:], top_left + _MIN_DECODED_SIZE).clamp(max=1)
    return torch.cat([top_left, bottom_right], -1)


def match_boxes(predicted: Tensor, targets: Tensor, min_iou: float = 0.5, greedy: bool = False) -> Tensor:
    """Match (A, 4) boxes to (B, 4) boxes one to one. Return the (A,) target indices, or -1 for no match.

    Of the matchings with the most pairs at `min_iou` or more, it takes the one that favors earlier rows.
    So for `predicted` in descending score order, every prefix is matched as fully as it can be.

    `greedy` is COCO's rule instead: each row in turn takes the unmatched target with the highest IoU.
    """
    ious = pairwise_box_iou(predicted, targets)
    is_match = ious >= min_iou
    if greedy:
        matches = torch.full((len(predicted),), -1)
        for row in is_match.any(1).nonzero()[:, 0].tolist():
            iou, column = ious[row].max(0)
            if iou >= min_iou:
                matches[row], ious[:, column] = column, -1
        return matches

    from scipy.optimize import linear_sum_assignment  # Its import would slow every start.

    priorities = torch.arange(len(predicted), 0, -1)[:, None]
    rows, columns = map(torch.from_numpy, linear_sum_assignment(is_match * priorities, maximize=True))
    return torch.full((len(predicted),), -1).index_put((rows,), columns.where(is_match[rows, columns], -1))
