"""Finds a YOLO dataset's classes and splits, in the layouts of Ultralytics, Darknet and labeling tools."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import yaml
from pydantic import BaseModel, TypeAdapter

from grounding.datasets.formats.example import DEFAULT_SPLIT, normalize_split_name
from grounding.datasets.formats.paths import is_dataset_image, resolve_path
from grounding.datasets.formats.problems import read_text, report_read_errors
from grounding.errors import GroundingError
from grounding.preprocessing.image_files import is_image_file, walk_files

_YAML_SUFFIXES = (".yaml", ".yml")
_CLASS_NAME_PATTERNS = ("classes.txt", "obj.names", "*.names", "labels/classes.txt", "images/classes.txt")
_LABEL_STUDIO_FILE = "notes.json"
_ROBOFLOW_SOURCE_PATTERN = re.compile(r"\.\./(train|valid|test)/images")
"""Roboflow declares all three, even those that it left empty."""
_SOURCES_ADAPTER: TypeAdapter[str | list[str]] = TypeAdapter(str | list[str])


class _YamlConfig(BaseModel):
    names: list[str] | dict[int, str]
    path: str = ""
    kpt_shape: list[int] | None = None


class _Category(BaseModel):
    id: int
    name: str


class _LabelStudioNotes(BaseModel):
    categories: list[_Category]


@dataclass(frozen=True)
class YoloLayout:
    root: Path
    names_path: Path
    """The file that defines `class_names`."""
    class_names: dict[int, str]
    splits: dict[str, list[Path]]
    """Each split's sources: images, image directories, or text files that list images."""
    has_keypoints: bool = False
    missing_sources: dict[str, str] = field(default_factory=dict)
    """For each declared split that is incomplete, a source that does not exist."""

    @property
    def is_label_studio(self) -> bool:
        return self.names_path.name == _LABEL_STUDIO_FILE

    def iter_images(self, split: str) -> Iterator[Path]:
        for source in self.splits[split]:
            if source.is_dir():
                yield from sorted(filter(is_dataset_image, walk_files(source)))
            elif is_dataset_image(source):
                yield source
            else:
                roots = [source.parent, self.root, self.names_path.parent]
                for name in filter(None, map(str.strip, read_text(source).splitlines())):
                    yield _resolve_moved_path(name, roots) or resolve_path(source.parent, name)


def find_yolo_layout(path: Path) -> YoloLayout | None:
    """Return the layout of a directory or a YAML file, or `None` if `path` has another format."""
    if not path.is_dir():
        return _read_yaml_layout(path) if path.suffix.lower() in _YAML_SUFFIXES else None
    if (path / "ImageSets" / "Main").is_dir() and not _find_entry(path, "labels"):
        return None  # Pascal VOC, possibly with a class list.
    yaml_files = [file for file in path.iterdir() if file.suffix.lower() in _YAML_SUFFIXES]
    if standard_files := [file for file in yaml_files if file.stem in ("data", "dataset")]:
        return _read_yaml_layout(min(standard_files))
    for pattern in _CLASS_NAME_PATTERNS:
        if names_path := _find_entry(path, pattern):
            return _read_class_file_layout(path, names_path)
    return _read_yaml_layout(yaml_files[0]) if len(yaml_files) == 1 else None


def _find_entry(directory: Path, pattern: str) -> Path | None:
    entries = directory.glob(pattern, case_sensitive=False)
    return min((entry for entry in entries if not entry.name.startswith(".")), default=None)


def _read_class_file_layout(root: Path, names_path: Path) -> YoloLayout:
    """Label Studio's `classes.txt` is not in the order of the class ids, which are in `notes.json`."""
    notes_path = root / _LABEL_STUDIO_FILE
    if notes_path.is_file() and '"categories"' in (text := read_text(notes_path)):
        with report_read_errors(notes_path):
            categories = _LabelStudioNotes.model_validate_json(text).categories
        class_names = dict(sorted((category.id, category.name) for category in categories))
        if len(class_names) < len(categories):
            raise GroundingError(f"Two categories in '{notes_path}' have the same id.")
        return YoloLayout(root, notes_path, class_names, _find_splits_by_name(root))
    names = read_text(names_path).rstrip().splitlines()
    return YoloLayout(root, names_path, dict(enumerate(names)), _find_splits_by_name(root))


def _read_yaml_layout(path: Path) -> YoloLayout:
    with report_read_errors(path):
        try:
            # `BaseLoader` keeps every scalar a string: a class may be named `no` or `007`.
            content = yaml.load(read_text(path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        config = _YamlConfig.model_validate(content)
        declared_splits = {
            split: _SOURCES_ADAPTER.validate_python(content[key])
            for key in content
            if (split := normalize_split_name(key))
        }
    roots = [resolve_path(path.parent, config.path), path.parent]
    splits, missing_sources = _resolve_splits(declared_splits, roots)
    if declared_splits and not any(splits.values()):
        raise GroundingError(f"None of the directories or image lists in '{path}' exists.")
    # Ultralytics requires `val`, so a dataset that has none repeats its training images there.
    if "val" in splits and splits["val"] == splits.get("train") and not missing_sources.keys() - {"test"}:
        del splits["val"]
        splits = splits if splits.get("test") else {DEFAULT_SPLIT: splits["train"]}
    class_names = config.names if isinstance(config.names, dict) else dict(enumerate(config.names))
    return YoloLayout(
        root=roots[0] if roots[0].is_dir() else path.parent,
        names_path=path,
        class_names=dict(sorted(class_names.items())),
        splits=splits or _find_splits_by_name(path.parent),
        has_keypoints=bool(config.kpt_shape),
        missing_sources=missing_sources,
    )


def _resolve_splits(
    declared_splits: dict[str, str | list[str]], roots: list[Path]
) -> tuple[dict[str, list[Path]], dict[str, str]]:
    """Return the `splits` and the `missing_sources` of a `YoloLayout`."""
    splits: dict[str, list[Path]] = {}
    missing_sources: dict[str, str] = {}
    for split, value in declared_splits.items():
        for name in [value] if isinstance(value, str) else value:
            if name in ("", "null", "~"):
                continue
            if source := _resolve_moved_path(name, roots):
                splits.setdefault(split, []).append(source)
                continue
            missing_sources.setdefault(split, name)
            if not _ROBOFLOW_SOURCE_PATTERN.fullmatch(name):
                splits.setdefault(split, [])
    return splits, missing_sources


def _find_splits_by_name(root: Path) -> dict[str, list[Path]]:
    """Each split comes from the first of these places that has it."""
    splits: dict[str, list[Path]] = {}
    for pattern in ("*.txt", "images/*", "*"):
        new_splits: dict[str, list[Path]] = {}
        for source in sorted(root.glob(pattern, case_sensitive=False)):
            split = normalize_split_name(source.stem)
            if split and split not in splits and (source.is_dir() or _is_image_list(source)):
                new_splits.setdefault(split, []).append(source)
        splits |= new_splits
    return splits or {DEFAULT_SPLIT: [_find_entry(root, "images/") or root]}


def _is_image_list(path: Path) -> bool:
    """`train.txt` may also be the label file of `train.jpg`."""
    if path.suffix.lower() != ".txt":
        return False
    first_line = read_text(path).strip().partition("\n")[0]
    return is_image_file(Path(first_line.strip()))


def _resolve_moved_path(name: str, roots: list[Path]) -> Path | None:
    """Find `name` under `roots`, dropping leading components, since a moved dataset keeps its old paths."""
    parts = [part for part in PurePosixPath(name.replace("\\", "/")).parts if part not in ("..", "/")]
    # Keep two components, since `valid/images` is not `images`.
    tails = ["/".join(parts[start:]) for start in range(max(1, len(parts) - 1))]
    candidates = (resolve_path(root, tail) for tail in [name, *tails] for root in roots)
    return next((candidate for candidate in candidates if candidate.exists()), None)
