"""Tracking: the model runs on key frames, optical flow moves its boxes, and OC-SORT associates them.

OC-SORT is updated on every frame, with the moved boxes between key frames. So it sees small displacements
although key frames are far apart, and it has a velocity with which to extrapolate an occluded object.
A partial occlusion distorts that velocity, so a detection that OC-SORT takes as new is first compared with
the lost tracks, by distance and color.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import cv2
import numpy as np
import torch

from grounding.postprocessing.nms import batched_nms
from grounding.postprocessing.optical_flow import FlowBox, FlowEstimator
from grounding.preprocessing.image import LazyImage, load_image
from grounding.preprocessing.video import Frame, Video
from grounding.result import Box, Phrase, Result, compute_enclosing_box
from grounding.utils.extras import require_extra

with require_extra("video"):
    from trackforge import OCSORT

_HISTOGRAM_BIN_COUNT = 4
_TIMESTAMP_TOLERANCE = 1e-3
"""Containers round timestamps, Matroska to milliseconds."""


@dataclass(frozen=True)
class TrackingConfig:
    """Durations are in seconds of video."""

    key_frame_interval: float
    max_occlusion_duration: float = 2.0
    """An object that is undetected for longer gets a new id."""
    max_coast_duration: float = 1.0
    """How long after its last detection a box is still reported, if optical flow follows it."""
    min_coast_point_fraction: float = 0.5
    """Optical flow follows a box while this fraction of its points remains."""
    min_association_iou: float = 0.15
    max_occluded_speed: float = 2.0
    """For re-identification: how fast an occluded object may move, in lengths of its box per second."""
    min_color_similarity: float = 0.5
    """The intersection of normalized color histograms at which two boxes may show one object."""
    max_candidate_count: int = 6
    """The number of boxes that are tracked for a singular phrase, of which one is reported."""
    candidate_nms_iou: float = 0.5
    min_candidate_score_ratio: float = 0.15
    """A singular phrase's candidate needs this fraction of the best instance score."""


class _Detection(NamedTuple):
    box: np.ndarray
    box_score: float
    phrase_score: float
    timestamp: float
    histogram: np.ndarray


@dataclass(eq=False)
class _Track:
    last_detection: _Detection
    flow_box: FlowBox
    detection_count: int = 1
    track_id: int | None = None
    """Assigned when the track is first reported."""


class _PhraseTracker:
    """The tracks of one phrase."""

    def __init__(self, id_counter: Iterator[int], frame_rate: float, config: TrackingConfig) -> None:
        self._id_counter, self._config = id_counter, config
        self._timeout = config.max_occlusion_duration + config.key_frame_interval
        max_age = math.ceil(frame_rate * (self._timeout + config.key_frame_interval))
        self._associator = OCSORT(max_age=max_age, min_hits=1, iou_threshold=config.min_association_iou)
        self._tracks_by_key: dict[int, _Track] = {}
        """By OC-SORT's id, including occluded tracks."""
        self.visible_tracks: list[_Track] = []
        self._is_singular = False
        self._target: _Track | None = None
        """The track that a singular phrase refers to."""

    def update_from_flow(self) -> None:
        """Pass the moved boxes to OC-SORT. Their identities are known, so they override its association."""
        keys = self._associate_boxes([track.flow_box.box for track in self.visible_tracks])
        occluded = {
            key: track for key, track in self._tracks_by_key.items() if track not in self.visible_tracks
        }
        self._tracks_by_key = occluded | dict(zip(keys, self.visible_tracks, strict=True))

    def update_from_result(
        self, result: Result, phrase_index: int, pixels: np.ndarray, timestamp: float
    ) -> None:
        """Continue or start a track for each detection of a key frame."""
        self._is_singular = _is_singular(result, phrase_index)
        phrase_score = result.phrases[phrase_index].score
        detections = [
            _Detection(box, box_score, phrase_score, timestamp, _compute_histogram(pixels, box))
            for box, box_score in _list_boxes(result, phrase_index, self._is_singular, self._config)
        ]
        self._tracks_by_key = {
            key: track for key, track in self._tracks_by_key.items() if self._is_alive(track, timestamp)
        }
        self.visible_tracks = [
            track for track in self.visible_tracks if self._can_coast(track, pixels, timestamp)
        ]
        detected = []
        keys = self._associate_boxes([detection.box for detection in detections])
        for key, detection in zip(keys, detections, strict=True):
            flow_box = FlowBox(detection.box, (result.width, result.height))
            if track := self._tracks_by_key.get(key) or self._pop_lost_track(detection, keys):
                track.last_detection, track.flow_box = detection, flow_box
                track.detection_count += 1
            else:
                track = _Track(detection, flow_box)
            self._tracks_by_key[key] = track
            detected.append(track)
        self.visible_tracks = detected + [track for track in self.visible_tracks if track not in detected]
        if detected and self._target not in detected and not self._should_await_target(timestamp):
            self._target = detected[0]

    def build_phrase(self, phrase: Phrase, size: tuple[int, int]) -> Phrase:
        """Return the key frame's `phrase` with the current boxes, clipped to a frame of `size`."""
        boxes: list[Box] = []
        tracks, track_ids = [], []
        for track in sorted(self.visible_tracks, key=lambda track: -track.last_detection.box_score):
            x1, y1, x2, y2 = track.flow_box.box.clip(0, size * 2).tolist()
            if x1 < x2 and y1 < y2 and (track is self._target or not self._is_singular):
                track.track_id = track.track_id or next(self._id_counter)
                boxes.append((x1, y1, x2, y2))
                tracks.append(track)
                track_ids.append(track.track_id)
        if not tracks:
            score = 0.0 if phrase.found else phrase.score
            return replace(phrase, score=score, found=False, boxes=[], box=None, box_scores=[], track_ids=[])
        return replace(
            phrase,
            score=max(track.last_detection.phrase_score for track in tracks),
            found=True,
            boxes=boxes,
            box=compute_enclosing_box(boxes),
            box_scores=[track.last_detection.box_score for track in tracks],
            track_ids=track_ids,
        )

    def _associate_boxes(self, boxes: Sequence[np.ndarray]) -> list[int]:
        """Advance OC-SORT by one frame, and return its id for each box."""
        rows = [([x1, y1, max(x2 - x1, 1), max(y2 - y1, 1)], 1.0, 0) for x1, y1, x2, y2 in boxes]
        keys_by_index = {index: key for key, *_, index in self._associator.update(rows)}
        return [keys_by_index[index] for index in range(len(boxes))]

    def _pop_lost_track(self, detection: _Detection, detected_keys: Sequence[int]) -> _Track | None:
        """Remove and return the undetected track that is within reach of `detection` and most like it."""
        similarities = {}
        for key, track in self._tracks_by_key.items():
            if key in detected_keys:
                continue
            last_detection = track.last_detection
            is_followed = track in self.visible_tracks
            lost_duration = 0 if is_followed else detection.timestamp - last_detection.timestamp
            box = track.flow_box.box if is_followed else last_detection.box
            max_distance = max(box[2:] - box[:2]) * (0.5 + self._config.max_occluded_speed * lost_duration)
            distance = np.linalg.norm((detection.box - box).reshape(2, 2).mean(axis=0))
            similarity = _intersect_histograms(detection.histogram, last_detection.histogram)
            if distance <= max_distance and similarity >= self._config.min_color_similarity:
                similarities[key] = similarity
        return (
            self._tracks_by_key.pop(max(similarities, key=similarities.__getitem__)) if similarities else None
        )

    def _is_alive(self, track: _Track, timestamp: float) -> bool:
        return timestamp - track.last_detection.timestamp <= self._timeout + _TIMESTAMP_TOLERANCE

    def _should_await_target(self, timestamp: float) -> bool:
        """Whether an undetected target keeps its phrase. A single detection may be a false positive."""
        target = self._target
        return target is not None and target.detection_count > 1 and self._is_alive(target, timestamp)

    def _can_coast(self, track: _Track, pixels: np.ndarray, timestamp: float) -> bool:
        """Whether `track` stays visible if undetected. A single detection may be a false positive."""
        histogram = _compute_histogram(pixels, track.flow_box.box)
        return (
            (track.detection_count > 1 or (self._is_singular and track is self._target))
            and timestamp - track.last_detection.timestamp <= self._config.max_coast_duration
            and track.flow_box.point_fraction >= self._config.min_coast_point_fraction
            and _intersect_histograms(histogram, track.last_detection.histogram)
            >= self._config.min_color_similarity
        )


def track_video(
    video: Video, ground_image: Callable[[LazyImage], Result], config: TrackingConfig
) -> Iterator[Result]:
    """Yield a result for each frame as soon as it is decoded, and call `ground_image` on the key frames.

    A key frame is the first frame in each `config.key_frame_interval` of the timestamps.
    """
    flow_estimator, id_counter, previous_interval = FlowEstimator(), count(1), None
    trackers: list[_PhraseTracker] = []
    for frame in video.frames:
        flow_boxes = [track.flow_box for tracker in trackers for track in tracker.visible_tracks]
        flow_estimator.move_boxes(flow_boxes, frame.image)
        interval = (frame.timestamp + _TIMESTAMP_TOLERANCE) // config.key_frame_interval
        if interval == previous_interval:
            for tracker in trackers:
                tracker.update_from_flow()
        else:
            key_result, previous_interval = ground_image(load_image(frame.image)), interval
            trackers = trackers or [
                _PhraseTracker(id_counter, video.frame_rate, config) for _ in key_result.phrases
            ]
            pixels = np.asarray(frame.image)
            for index, tracker in enumerate(trackers):
                tracker.update_from_result(key_result, index, pixels, frame.timestamp)
        yield _build_frame_result(key_result, frame, trackers)


def _build_frame_result(key_result: Result, frame: Frame, trackers: Sequence[_PhraseTracker]) -> Result:
    rows = zip(trackers, key_result.phrases, strict=True)
    return replace(
        key_result,
        raw_phrases=tuple(tracker.build_phrase(phrase, frame.image.size) for tracker, phrase in rows),
        image=LazyImage(frame.image),
        frame_index=frame.index,
        timestamp=frame.timestamp,
    )


def _is_singular(result: Result, phrase_index: int) -> bool:
    """Whether the phrase's text refers to one object."""
    explanation = result.explanation
    node = explanation.graph.nodes[phrase_index]
    if node.every or explanation.is_class_name[phrase_index]:
        return False
    return node.count.most == 1 if node.count else bool(explanation.plural_scores[phrase_index] < 0.5)


def _compute_histogram(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the normalized RGB histogram of `box` in (H, W, 3) `pixels`."""
    left, top, right, bottom = box.clip(0, (pixels.shape[1] - 1, pixels.shape[0] - 1) * 2).astype(int)
    crop = pixels[top : bottom + 1, left : right + 1]
    histogram = cv2.calcHist([crop], [0, 1, 2], None, [_HISTOGRAM_BIN_COUNT] * 3, [0, 256] * 3)
    return histogram / max(histogram.sum(), 1)


def _intersect_histograms(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.minimum(first, second).sum())


def _list_boxes(
    result: Result, phrase_index: int, is_singular: bool, config: TrackingConfig
) -> list[tuple[np.ndarray, float]]:
    """Return the phrase's boxes with their scores, best first.

    A singular phrase also gets the model's other likely candidates, as the best may alternate between
    similar objects while the phrase has to stay on one.
    """
    phrase = result.phrases[phrase_index]
    boxes, scores = np.array(phrase.boxes, float), np.array(phrase.box_scores)
    if is_singular and phrase.found:
        candidate_scores = result.explanation.instance_scores[phrase_index]
        order = np.argsort(-candidate_scores, kind="stable")
        order = order[candidate_scores[order] >= config.min_candidate_score_ratio * candidate_scores.max()]
        boxes = np.concatenate([boxes, result.explanation.candidate_boxes[phrase_index, order]])
        scores = np.concatenate([scores, candidate_scores[order]])
        priorities = -torch.arange(len(boxes), dtype=torch.float64)
        indices, valid_mask = batched_nms(
            torch.from_numpy(boxes)[None],
            priorities[None],
            config.candidate_nms_iou,
            config.max_candidate_count,
        )
        kept_indices = indices[valid_mask].numpy()
        boxes, scores = boxes[kept_indices], scores[kept_indices]
    return list(zip(boxes, scores.tolist(), strict=True))
