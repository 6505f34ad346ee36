import gc
import weakref
from itertools import count, islice

import numpy as np
import pytest
from PIL import Image

from grounding.postprocessing.tracking import TrackingConfig, track_video
from grounding.preprocessing.video import Frame, Video, load_video
from helpers.video import SQUARE_SIDE, WIDTH, build_square_result, draw_frame, find_squares

CONFIG = TrackingConfig(key_frame_interval=0.4)


def detect_squares(image):
    return build_square_result(image, find_squares(image))


def track_frames(frames, ground_image=detect_squares):
    """Return the first phrase of each frame, at 30 fps."""
    return [result.phrases[0] for result in track_video(load_video(frames), ground_image, CONFIG)]


def test_box_follows_object_that_moves_past_its_width_between_key_frames():
    positions = [(10 + 6 * index, 60 + round(30 * np.sin(index / 6))) for index in range(40)]
    phrases = track_frames(draw_frame(red=position) for position in positions)
    for phrase, (left, top) in zip(phrases, positions, strict=True):
        assert phrase.track_ids == [1]
        assert phrase.box == pytest.approx((left, top, left + SQUARE_SIDE, top + SQUARE_SIDE), abs=3)


def test_key_frames_are_selected_by_timestamp():
    key_frame_lefts = []

    def record_key_frame(image):
        key_frame_lefts.append(find_squares(image)[0][0])
        return detect_squares(image)

    timestamps = [0, 0.1, 0.39, 0.4, 0.5, 2.1, 2.2, 2.4]
    frames = (Frame(i, time, Image.fromarray(draw_frame(red=(i, 9)))) for i, time in enumerate(timestamps))
    results = list(track_video(Video(frames, 3), record_key_frame, CONFIG))
    assert key_frame_lefts == [0, 3, 5, 7]
    assert [(result.frame_index, result.timestamp) for result in results] == list(enumerate(timestamps))
    assert [find_squares(result.image)[0][0] for result in results] == list(range(8))


@pytest.mark.parametrize(("speed", "occluded_count", "expected_id"), [(0, 45, 1), (3, 30, 1), (0, 100, 2)])
def test_id_survives_only_short_occlusion(speed, occluded_count, expected_id):
    occluded = range(20, 20 + occluded_count)
    phrases = track_frames(
        draw_frame(red=None if index in occluded else (10 + speed * index, 60))
        for index in range(occluded.stop + 15)
    )
    assert not any(phrase.found or phrase.track_ids for phrase in phrases[24 : occluded.stop])
    assert (phrases[0].track_ids, phrases[-1].track_ids) == ([1], [expected_id])


def test_id_survives_passing_behind_obstacle():
    frames = [draw_frame(red=(10 + 2 * index, 60)) for index in range(125)]
    for frame in frames:
        frame[:, 110:180] = 90
    phrases = track_frames(frames)
    assert {track_id for phrase in phrases for track_id in phrase.track_ids} == {1}
    assert phrases[-1].found and not phrases[62].found


def test_crossing_objects_keep_ids():
    phrases = track_frames(draw_frame(red=(10 + 4 * i, 50), blue=(260 - 4 * i, 65)) for i in range(62))
    assert [phrase.track_ids for phrase in (phrases[0], phrases[-1])] == [[1, 2], [1, 2]]
    assert phrases[-1].boxes[0][0] > phrases[-1].boxes[1][0]


def test_missed_detection_is_bridged_by_flow():
    call_counter = count()

    def miss_third_call(image):
        return build_square_result(image, [] if next(call_counter) == 2 else find_squares(image))

    phrases = track_frames((draw_frame(red=(10 + 2 * index, 60)) for index in range(40)), miss_third_call)
    assert [phrase.track_ids for phrase in phrases] == [[1]] * 40


def test_singular_phrase_stays_on_first_object():
    call_counter = count()

    def prefer_blue_after_first_call(image):
        return build_square_result(image, find_squares(image)[:: -1 if next(call_counter) else 1], True)

    frames = (draw_frame(red=None if 50 <= i < 70 else (20, 20), blue=(200, 90)) for i in range(150))
    phrases = track_frames(frames, prefer_blue_after_first_call)
    assert all(phrase.found for phrase in phrases[:50] + phrases[72:])
    assert not any(phrase.found for phrase in phrases[60:72])
    assert all(phrase.track_ids == [1] and phrase.box[2] < 100 for phrase in phrases if phrase.found)


def test_boxes_stay_inside_frame():
    phrases = track_frames(draw_frame(red=(250 + 5 * index, 60)) for index in range(30))
    assert all(0 <= x1 < x2 <= WIDTH for phrase in phrases for x1, _, x2, _ in phrase.boxes)
    assert phrases[0].found and not phrases[-1].found


def test_endless_source_is_streamed_and_frames_are_released():
    results = track_video(load_video(draw_frame(red=(20, 20)) for _ in count()), detect_squares, CONFIG)
    references = [weakref.ref(result.image.content) for result in islice(results, 50)]
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 2


def test_other_object_does_not_inherit_lost_id():
    phrases = track_frames([draw_frame(red=(100, 60))] * 20 + [draw_frame(blue=(150, 60))] * 10)
    assert (phrases[0].track_ids, phrases[-1].track_ids) == ([1], [2])


def test_box_grows_while_object_enters_frame():
    phrases = track_frames(draw_frame(red=(WIDTH - 12 - 2 * index, 60)) for index in range(14))
    assert [phrase.track_ids for phrase in phrases] == [[1]] * 14
    assert phrases[11].box == pytest.approx((WIDTH - 34, 60, WIDTH, 100), abs=3)


def test_singular_phrase_abandons_single_false_detection():
    boxes = iter([(200, 90, 240, 130), (20, 20, 60, 60)])
    frames = [draw_frame(red=(20, 20))] * 13
    phrases = track_frames(frames, lambda image: build_square_result(image, [next(boxes)], True))
    assert (phrases[-1].box, phrases[-1].track_ids) == ((20, 20, 60, 60), [2])
