"""Selects a font for each character: Matplotlib's DejaVu Sans, then Noto fonts from installed packages.

System fonts are never used, so an export is the same on every machine.
"""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from matplotlib import get_data_path
from matplotlib.font_manager import FontEntry, fontManager
from matplotlib.ft2font import FT2Font

FONT_FAMILY = "DejaVu Sans"
REGULAR_FONT_PATH = str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
BOLD_FONT_PATH = str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans-Bold.ttf"))
_NOTO_SCRIPTS = (
    *("Arabic", "Armenian", "Bengali", "Devanagari", "Ethiopic", "Georgian", "Gujarati", "Gurmukhi"),
    *("Kannada", "Khmer", "Lao", "Malayalam", "Myanmar", "Oriya", "Sinhala", "Tamil", "Telugu", "Thai"),
)


class FallbackFont(NamedTuple):
    family: str
    """The name in Matplotlib's font manager. Its prefix prevents a match with a system font."""
    path: str
    characters: frozenset[str]


@cache
def load_primary_characters() -> frozenset[str]:
    """Return the characters that DejaVu Sans has in both weights."""
    return _read_characters(REGULAR_FONT_PATH) & _read_characters(BOLD_FONT_PATH)


def find_fallback_font(character: str) -> FallbackFont | None:
    """Return the first fallback font with `character`, or `None` if DejaVu Sans has it or no font does."""
    if character in load_primary_characters():
        return None
    return next((font for font in _load_fallback_fonts() if character in font.characters), None)


def select_fallback_fonts(text: str) -> list[FallbackFont]:
    """Return the distinct fallback fonts that `text` needs."""
    return list(dict.fromkeys(filter(None, map(find_fallback_font, text))))


def needs_postscript_font(text: str) -> bool:
    """Return whether `text` needs a font with PostScript (CFF) outlines rather than TrueType ones."""
    return any(font.path.endswith(".otf") for font in select_fallback_fonts(text))


@cache
def _load_fallback_fonts() -> tuple[FallbackFont, ...]:
    """Register the fallback fonts with Matplotlib, and return them in order of priority."""
    names = ["NotoEmoji", "NotoSans", *(f"NotoSans{script}" for script in _NOTO_SCRIPTS), "NotoSansSymbols"]
    paths = [str(files("manimgx_fonts") / f"{name}[wght].ttf") for name in names]
    paths.append(str(files("noto_cjk_sans_jp_regular") / "NotoSansCJKjp-Regular.otf"))
    fonts = tuple(
        FallbackFont(f"grounding {Path(path).stem}", path, _read_characters(path)) for path in paths
    )
    # Each font also serves as its own bold, since Matplotlib logs a warning for a missing weight.
    fontManager.ttflist.extend(
        FontEntry(font.path, name=font.family, weight=weight, size="scalable")
        for font in fonts
        for weight in (400, 700)
    )
    return fonts


def _read_characters(path: str) -> frozenset[str]:
    return frozenset(map(chr, FT2Font(path).get_charmap()))
