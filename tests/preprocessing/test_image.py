import io
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version
from PIL import Image, ImageCms, ImageFile, ImageOps

from grounding import Grounder, GroundingError
from grounding.preprocessing.image import FORMATS, MAX_BYTES, MIN_SIDE, load_image, read_image_size
from grounding.storage.resources import ASSETS

REFERENCE = Image.open(ASSETS / "chelsea.jpg").resize((96, 64))
# For each EXIF orientation, the transform from the displayed pixels to the stored pixels.
INVERSE_ORIENTATIONS = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def compute_mean_error(image, expected=REFERENCE):
    assert image.mode == "RGB" and image.size == expected.size
    return np.abs(np.asarray(image, int) - np.asarray(expected.convert("RGB"), int)).mean()


def encode_with_orientation(orientation, image_format, image=REFERENCE):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_image(
        Image.fromarray(INVERSE_ORIENTATIONS[orientation](np.asarray(image))),
        image_format,
        exif=exif.tobytes(),
    )


def make_png_header(width, height):
    def make_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + make_chunk(header)
        + make_chunk(b"IDAT" + zlib.compress(bytes(99)))
        + make_chunk(b"IEND")
    )


@pytest.mark.parametrize("image_format", FORMATS)
def test_load_image_detects_format_from_content(image_format, tmp_path):
    path = tmp_path / "Kätzchen 猫.txt"
    path.write_bytes(encode_image(REFERENCE, image_format))
    assert compute_mean_error(load_image(path).decode()) < 6
    assert load_image(str(path)).size == read_image_size(path) == REFERENCE.size


@pytest.mark.parametrize("orientation", INVERSE_ORIENTATIONS)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_load_image_applies_exif_orientation(image_format, orientation, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(encode_with_orientation(orientation, image_format))
    loaded = Image.open(path)
    loaded.load()
    assert read_image_size(path) == REFERENCE.size
    with Image.open(path) as unloaded:
        for source in (path, unloaded, loaded, load_image(path).decode()):
            lazy_image = load_image(source)
            assert lazy_image.size == REFERENCE.size
            assert compute_mean_error(lazy_image.decode()) < 6
            assert compute_mean_error(lazy_image.resize((24, 16)), REFERENCE.resize((24, 16))) < 6


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        ("1", "PNG"),
        ("L", "JPEG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("P", "BMP"),
        ("RGBA", "PNG"),
        ("RGBA", "HEIF"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("YCbCr", "TIFF"),
        ("LAB", "TIFF"),
    ],
)
def test_load_image_converts_mode_to_rgb(mode, image_format):
    image = REFERENCE.convert(mode)
    options = {"compression": "tiff_lzw"} if image_format == "TIFF" else {}
    assert (
        compute_mean_error(
            load_image(encode_image(image, image_format, **options)).resize(REFERENCE.size), image
        )
        < 6
    )


@pytest.mark.parametrize(
    ("dtype", "white_level", "image_format"),
    [("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("<u2", 4095, "TIFF"), ("f4", 1, "TIFF")],
)
def test_load_image_scales_high_bit_depth_grayscale(dtype, white_level, image_format):
    grayscale = REFERENCE.convert("L")
    values = (np.asarray(grayscale) / 255 * white_level).astype(dtype)
    for source in (values, encode_image(Image.fromarray(values), image_format)):
        assert compute_mean_error(load_image(source).decode(), grayscale) < 1


@pytest.mark.parametrize("white_level", [1, 255, 4095, 65535])
def test_load_image_clips_resampling_overshoot(white_level):
    checkerboard = np.kron(np.indices((4, 4)).sum(0) % 2, np.ones((4, 4))).astype("f4")
    resized = np.asarray(Image.fromarray(checkerboard).resize((50, 50), Image.Resampling.LANCZOS))
    for values in (resized, checkerboard * 1.001, checkerboard - 0.001):
        expected = Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))
        assert compute_mean_error(load_image(values * white_level).decode(), expected) < 0.1


def test_load_image_accepts_tensors():
    pixels = torch.tensor(np.asarray(REFERENCE)).permute(2, 0, 1)
    floats = (pixels / 255).requires_grad_()
    for tensor in (pixels, pixels.permute(1, 2, 0), floats, floats[None], floats.bfloat16()):
        assert compute_mean_error(load_image(tensor).decode()) < 0.5


def test_load_image_accepts_open_files_and_rejects_closed_file():
    unrewound_file = io.BytesIO()
    REFERENCE.save(unrewound_file, "PNG")
    assert compute_mean_error(load_image(unrewound_file).decode()) == 0
    with (ASSETS / "coffee.jpg").open("rb") as file:
        assert load_image(file).content_hash == load_image(ASSETS / "coffee.jpg").content_hash
        assert not file.closed
    with pytest.raises(GroundingError, match="closed"):
        load_image(file)


@pytest.mark.slow
def test_load_image_decodes_heic_with_patched_libheif():
    """pi-heif bundles libheif 1.23.0, which has the heap overflow CVE-2026-84383."""
    assert Version(pillow_heif.libheif_version()) > Version("1.23.0")
    program = """
import sys
from grounding.preprocessing.image import Image, load_image
print(load_image(sys.stdin.buffer).decode().size)
assert Image.OPEN["HEIF"][0].__module__.startswith("pillow_heif")
"""
    assert b"(96, 64)" in subprocess.check_output(
        [sys.executable, "-c", program], input=encode_image(REFERENCE, "HEIF")
    )


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "GIF", "TIFF"])
def test_load_image_composites_transparency_over_white(image_format):
    image = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (0, 0, 16, 32))
    decoded = load_image(encode_image(image, image_format, lossless=True)).decode()
    assert (decoded.getpixel((4, 4)), decoded.getpixel((28, 4))) == ((0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize("image_format", ["MPO", "GIF", "TIFF", "WEBP", "PNG"])
def test_load_image_uses_first_frame(image_format):
    content = encode_image(REFERENCE, image_format, save_all=True, append_images=[ImageOps.invert(REFERENCE)])
    assert compute_mean_error(load_image(content).decode()) < 6


def test_load_image_applies_icc_profile():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    bgr_profile = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = Image.merge("RGB", REFERENCE.split()[::-1])
    for image in (swapped, swapped.convert("RGBA")):
        lazy_image = load_image(encode_image(image, "PNG", icc_profile=bgr_profile))
        assert (
            compute_mean_error(lazy_image.decode()) < 1
            and compute_mean_error(lazy_image.resize(REFERENCE.size)) < 1
        )
    for no_op_profile in (srgb, b"not a profile"):
        assert (
            compute_mean_error(load_image(encode_image(REFERENCE, "PNG", icc_profile=no_op_profile)).decode())
            == 0
        )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_load_image_ignores_corrupt_exif(image_format):
    assert (
        compute_mean_error(
            load_image(encode_image(REFERENCE, image_format, exif=b"Exif\0\0nonsense")).decode()
        )
        < 6
    )


def test_resize_matches_bicubic_resampling_of_training():
    path = ASSETS / "coffee.jpg"
    expected = Image.open(path).resize((640, 640), Image.Resampling.BICUBIC)
    assert compute_mean_error(load_image(path).resize((640, 640)), expected) == 0


def test_decode_reduces_large_jpeg_to_requested_size():
    lazy_image = load_image(encode_with_orientation(6, "JPEG", REFERENCE.resize((1600, 800))))
    assert (lazy_image.size, lazy_image.decode(at_least=(400, 100)).size) == ((1600, 800), (400, 200))


def test_read_image_size_does_not_decode_pixels(tmp_path, monkeypatch):
    REFERENCE.save(tmp_path / "a.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("The pixels were decoded."))
    assert read_image_size(tmp_path / "a.png") == REFERENCE.size


def test_load_image_copies_pil_image():
    image = Image.open(io.BytesIO(encode_with_orientation(1, "PNG")))
    lazy_image = load_image(image)
    image.paste("red", (0, 0, 96, 64))
    lazy_image.decode().paste("red", (0, 0, 96, 64))
    assert (
        compute_mean_error(lazy_image.decode()) == 0
        and "exif" in image.info
        and lazy_image.decode().info == {}
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "empty"),
        (b"%PDF-1.7\n" * 9, "not a readable JPEG"),
        (encode_image(Image.new("RGB", (1, 1)), "PNG"), "too small: 1 × 1"),
        (make_png_header(12_000, 10_001), "120 megapixels"),
        (make_png_header(90_000, 90_000), "120 megapixels"),
        ("nowhere.jpg", "'nowhere.jpg' does not exist"),
        ("a\0.jpg", "does not exist"),
        (ASSETS, "is not a file"),
        (make_png_header(8, 15_000_000), "limit is 65,535 pixels"),
        ("https://example.org/a.jpg", "not downloaded"),
        (ASSETS / "HTTP://example.org/a.jpg", "not downloaded"),
        ("data:image/png;base64," + "A" * 9000, "not downloaded"),
        (io.StringIO("text"), "open as text"),
        (torch.zeros(2, 3, 32, 32), "shape"),
        (np.linspace(-1, 1, 1024).reshape(32, 32), "undo any normalization"),
        (np.linspace(-2.1, 2.6, 1024).reshape(32, 32), "undo any normalization"),
        (np.linspace(0, 4, 1024).reshape(32, 32), "values must lie"),
        (None, "not NoneType"),
        (np.zeros((3, 32, 32)), "shape"),
        (np.full((32, 32, 3), np.nan), "values must lie"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_image_rejects_invalid_source(source, message):
    with pytest.raises(GroundingError, match=message):
        load_image(source).decode()


@pytest.mark.parametrize("image_format", FORMATS)
def test_resize_rejects_truncated_file(image_format):
    content = encode_image(REFERENCE, image_format)
    with pytest.raises(GroundingError, match=r"cut short|not a readable"):
        load_image(content[: len(content) * 3 // 4]).resize((16, 16))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", FORMATS)
def test_corrupt_file_decodes_or_raises_grounding_error(image_format):
    content, rng = encode_with_orientation(6, image_format), random.Random(0)
    for _ in range(40):
        corrupted = bytearray(content)
        corrupted[rng.randrange(min(400, len(content)))] = rng.randrange(256)
        try:
            assert load_image(corrupted).resize((16, 16)).mode == "RGB"
        except GroundingError as error:
            assert str(error).startswith("The image")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS needs Linux.")
def test_load_image_checks_limits_before_allocating(tmp_path):
    (tmp_path / "wide.png").write_bytes(make_png_header(13_000, 13_000))
    (tmp_path / "legal.png").write_bytes(make_png_header(10_000, 10_000))
    with (tmp_path / "heavy.jpg").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    program = """
import resource, psutil
from grounding.preprocessing.image import GroundingError, load_image
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 60_000_000,) * 2)
for name in "wide.png", "heavy.jpg", "legal.png":
    try:
        load_image(name).decode()
    except GroundingError as error:
        print(error)
"""
    wide, heavy, legal = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).splitlines()
    assert b"120 megapixels" in wide and b"200 MB" in heavy and b"free memory" in legal


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.integers(1, 900), st.integers(1, 900), st.sampled_from(list(INVERSE_ORIENTATIONS)))
def test_load_image_accepts_any_size_from_min_side(width, height, orientation):
    lazy_image = load_image(encode_with_orientation(orientation, "JPEG", REFERENCE.resize((width, height))))
    if min(width, height) < MIN_SIDE:
        with pytest.raises(GroundingError, match="too small"):
            lazy_image.decode()
    else:
        assert lazy_image.size == lazy_image.decode().size == (width, height)
        assert lazy_image.resize((64, 32)).size == (64, 32)
        assert max(lazy_image.make_preview(50).size) == min(50, max(width, height))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "height"), [(MIN_SIDE, MIN_SIDE), (15, 9), (333, 701), (899, 371), (MIN_SIDE, 60_000)]
)
def test_ground_returns_boxes_inside_image_of_any_size(grounder, width, height):
    result = grounder.ground(REFERENCE.resize((width, height)), "a cat", threshold=0.0)
    assert (result.width, result.height) == (width, height) and result.phrases[0].boxes
    for x1, y1, x2, y2 in result.phrases[0].boxes:
        assert 0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height


@pytest.mark.slow
def test_ground_is_invariant_to_image_encoding():
    grounder = Grounder.load(device="cpu")
    image = Image.open(ASSETS / "astronaut.jpg")

    def predict_box(source):
        result = grounder.ground(source, "a woman", threshold=0.0)
        return np.array(result.phrases[0].boxes[0]) / ((result.width, result.height) * 2)

    large = encode_with_orientation(6, "JPEG", image.resize((3500, 3500)))
    for content in (
        encode_with_orientation(8, "WEBP", image),
        encode_image(image.convert("CMYK"), "JPEG"),
        large,
    ):
        assert predict_box(content) == pytest.approx(predict_box(image), abs=0.05)
