"""The conversions of a `Result` for other tools."""

from dataclasses import replace

import numpy as np
import pytest
import supervision

from helpers.figures import LEFT_BOX, MIDDLE_BOX, RIGHT_BOX, build_result


@pytest.fixture
def result():
    return build_result(("cups", [LEFT_BOX, MIDDLE_BOX]), ("a fork", []), ("a spoon", [RIGHT_BOX]))


@pytest.fixture
def frame_result(result):
    rows = zip(result.raw_phrases, ([7, 3], [5], [9]), strict=True)
    raw_phrases = tuple(replace(phrase, track_ids=track_ids) for phrase, track_ids in rows)
    return replace(result, raw_phrases=raw_phrases, frame_index=0, timestamp=0.0)


def test_to_arrays_lists_boxes_in_phrase_order(result):
    xyxy, confidence, class_id, class_name = result.to_arrays()
    np.testing.assert_array_equal(xyxy, [LEFT_BOX, MIDDLE_BOX, RIGHT_BOX])
    assert confidence == pytest.approx([0.9, 0.7, 0.9])
    assert (class_id.tolist(), class_name.tolist()) == ([0, 0, 2], ["cups", "cups", "a spoon"])


def test_empty_result_keeps_shapes_and_dtypes(frame_result):
    empty_result = frame_result.with_threshold(1)
    arrays = empty_result.to_arrays()
    assert [array.shape for array in arrays] == [(0, 4), (0,), (0,), (0,)]
    assert [array.dtype for array in arrays] == [array.dtype for array in frame_result.to_arrays()]
    detections = empty_result.to_supervision(masks=True)
    assert (len(detections), detections.mask.shape, detections.tracker_id.shape) == (0, (0, 400, 600), (0,))


def test_to_supervision_of_image_has_no_masks_or_ids(result):
    detections = result.to_supervision()
    assert isinstance(detections, supervision.Detections)
    assert detections.mask is None and detections.tracker_id is None
    assert detections[detections.class_id == 2]["class_name"].tolist() == ["a spoon"]


def test_to_supervision_aligns_masks_and_track_ids(frame_result, monkeypatch):
    def fill_box(box):
        mask, (x1, y1, x2, y2) = np.zeros((400, 600), bool), map(int, box)
        mask[y1:y2, x1:x2] = True
        return mask

    monkeypatch.setattr(
        "grounding.postprocessing.masks.compute_masks",
        lambda result, _: [list(map(fill_box, phrase.boxes)) for phrase in result.phrases],
    )
    detections = frame_result.to_supervision(masks=True)
    assert detections.tracker_id.tolist() == [7, 3, 9]
    np.testing.assert_allclose(supervision.mask_to_xyxy(detections.mask), detections.xyxy, atol=1)
    annotator = supervision.MaskAnnotator(color_lookup=supervision.ColorLookup.TRACK)
    scene = annotator.annotate(np.zeros((400, 600, 3), np.uint8), detections)
    np.testing.assert_array_equal(scene.any(axis=2), detections.mask.any(axis=0))


def test_to_dict_has_video_keys_only_for_frames(result, frame_result):
    image_data, frame_data = result.to_dict(), frame_result.to_dict()
    assert frame_data.keys() - image_data.keys() == {"frame_index", "timestamp"}
    assert "track_ids" not in image_data["phrases"][0]
    assert [phrase["track_ids"] for phrase in frame_data["phrases"]] == [[7, 3], [], [9]]
