"""Converts any bit depth, alpha channel and color profile to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, TiffImagePlugin

from grounding.errors import GroundingError

_MAX_OVERSHOOT = 1 / 3
"""The fraction of the range by which bicubic or Lanczos resampling can overshoot at a sharp corner."""
_INTEGER_WHITE_LEVELS = tuple(2**bit_count - 1 for bit_count in (8, 10, 12, 14, 16))
_SEPARATE_PLANES = 2
"""OpenCV misreads a 16-bit TIFF with this planar configuration."""
_PROBE_COLORS = np.array([[[200, 100, 50], [60, 160, 90], [70, 80, 200], [128, 128, 128]]], np.uint8)
"""A profile that leaves these unchanged is treated as sRGB."""


def convert_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale to [0, 255] from the narrowest standard range that holds `values`: [0, 1], or 8 to 16 bits."""
    if values.dtype == np.uint8:
        return values
    minimum, maximum = float(values.min()), float(values.max())
    is_float = values.dtype.kind == "f"
    tolerance = _MAX_OVERSHOOT if is_float or minimum < 0 else 0
    white_levels = (1, *_INTEGER_WHITE_LEVELS) if values.dtype.kind in "bf" else _INTEGER_WHITE_LEVELS
    white_level = next((level for level in white_levels if maximum <= level * (1 + tolerance)), 0)
    # Standardized values, or HDR values far above 1, would become a black image.
    is_too_dark = is_float and white_level > 1 and values.mean(dtype=np.float64) < 3 and (values % 1).any()
    if not white_level or minimum < -white_level * tolerance or is_too_dark:
        raise GroundingError(
            f"The image's values must lie between 0 and 1, 255 or 65535, not {minimum:.3g} and {maximum:.3g}:"
            " undo any normalization."
        )
    return (values.astype(np.float32) * (255 / white_level)).round().clip(0, 255).astype(np.uint8)


def has_16_bit_color(image: Image.Image) -> bool:
    """Return whether `image` is an undecoded file of whose samples Pillow would keep only the high byte."""
    if image.mode not in ("RGB", "RGBA") or not getattr(image, "tile", None):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2[ExifTags.Base.BitsPerSample][0] == 16
    return isinstance(image, PngImagePlugin.PngImageFile) and ";16" in str(image.tile[0].args)


def load_pixels(image: Image.Image) -> Image.Image:
    """Decode `image`. Cameras store 10 to 14 bits in 16-bit samples, whose high byte is almost black."""
    file = getattr(image, "fp", None)
    if not (file and has_16_bit_color(image) and image.tell() == 0):
        image.load()
        return image
    file.seek(0)
    content = file.read()
    image.load()
    if np.asarray(image)[..., :3].max() > _INTEGER_WHITE_LEVELS[-2] >> 8:
        return image
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES:
        raise GroundingError(
            "A TIFF with 10 to 14 bits in separate color planes must be saved as interleaved."
        )

    import cv2

    samples = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise OSError("the 16-bit samples cannot be decoded")
    rescaled = Image.fromarray(convert_to_uint8(samples[..., 2::-1]))
    if image.has_transparency_data and samples.shape[2] == 4:
        rescaled.putalpha(Image.fromarray(convert_to_uint8(samples[..., 3])))
    rescaled.info = {"icc_profile": image.info.get("icc_profile")}
    return rescaled


def convert_to_opaque(image: Image.Image) -> Image.Image:
    """Return 8-bit RGB or CMYK in the image's color space, with any transparency composited over white."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(convert_to_uint8(np.asarray(image)))
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "CMYK") else image.convert("RGB")
    composite = Image.new("RGB", image.size, "white")
    composite.info = image.info
    image = image.convert("RGBA")
    composite.paste(image, mask=image)
    return composite


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Return a new sRGB image without metadata, from an output of `convert_to_opaque`."""
    profile = image.info.get("icc_profile")
    transform = _build_srgb_transform(profile, image.mode) if isinstance(profile, bytes) else None
    image = transform.apply(image) if transform else image.convert("RGB")
    image.info = {}
    return image


@lru_cache(maxsize=8)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return `None` if `profile` is sRGB or invalid. Image viewers also ignore an invalid profile."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,  # Threads share the transform.
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":
        transformed_colors = np.asarray(transform.apply(Image.fromarray(_PROBE_COLORS)))
        if np.allclose(transformed_colors, _PROBE_COLORS, atol=2):
            return None
    return transform
