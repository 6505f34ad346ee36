"""The `grounding` command and its options. Commands import lazily, so that `--help` starts quickly."""

import logging
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Context, Exit, Option, Typer, echo

from grounding import __version__
from grounding.cli.upload import FREE_HARDWARE, run_model_upload, run_space_upload
from grounding.errors import GroundingError
from grounding.storage.catalog import DEFAULT_MODEL, SHIPPED_MODELS

cli = Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        echo(f"grounding {__version__}")
        raise Exit


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("grounding"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _enable_logging(context: Context, is_verbose: bool) -> bool:
    """Log until the command ends. `--verbose` may come before the command's name, after it, or both."""
    if is_verbose and not context.meta.get("grounding.verbose"):
        context.meta["grounding.verbose"] = True
        context.find_root().with_resource(_log_to_stderr())
    return is_verbose


VerboseOption = Annotated[
    bool,
    Option("--verbose", callback=_enable_logging, help="Log to stderr what is loaded and how long it takes."),
]
ModelOption = Annotated[
    str | None,
    Option(
        help=f"{', '.join(SHIPPED_MODELS)}, a checkpoint directory or a Hub id. Default: {DEFAULT_MODEL}."
    ),
]
DeviceOption = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
ThresholdOption = Annotated[
    float | None,
    Option(min=0, max=1, help="The score threshold; 0 always gives a box. Default: the model's."),
]
ClassesOption = Annotated[
    str | None,
    Option(metavar="A,B,C", help="Class names to detect, or a text file with one name per line."),
]
CloserOption = Annotated[bool, Option("--closer", help="Add tiled inference, for small objects. Slower.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
PrivateOption = Annotated[
    bool,
    Option(
        "--private",
        help="Make it private, even if it exists. Default: its current visibility, or the owner's default.",
    ),
]
DryRunOption = Annotated[bool, Option("--dry-run", help="List the files and upload nothing.")]


@cli.callback()
def declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
    verbose: VerboseOption = False,
) -> None:
    """Phrase grounding and open-vocabulary detection."""


@cli.command()
def app(
    model: Annotated[
        list[str] | None, Option(help="An additional checkpoint directory or Hub id. May be repeated.")
    ] = None,
    device: DeviceOption = "auto",
    host: Annotated[str | None, Option(help="The address to bind. Default: localhost only.")] = None,
    port: Annotated[
        int | None, Option(min=1, max=65535, help="Default: the first free port from 7860.")
    ] = None,
    verbose: VerboseOption = False,
) -> None:
    """Start the web app."""
    from grounding.ui.server import launch

    launch(model or (), device=device, host=host, port=port)


@cli.command()
def predict(
    source: Annotated[Path, Argument(help="An image or a video file.")],
    caption: Annotated[str | None, Argument(help="English text, in quotes.")] = None,
    classes: ClassesOption = None,
    closer: CloserOption = False,
    model: ModelOption = None,
    as_json: JsonOption = False,
    out: Annotated[
        list[Path] | None,
        Option(help="Write the annotated image or video, or a video's .jsonl or MOT .csv. May be repeated."),
    ] = None,
    explain: Annotated[Path | None, Option(help="Write the explanation figures to this directory.")] = None,
    threshold: ThresholdOption = None,
    device: DeviceOption = "auto",
    verbose: VerboseOption = False,
) -> None:
    """Ground a caption, or detect classes, in one image, or track them in a video."""
    if caption is None and classes is None:
        raise BadParameter("Give a caption or --classes.")
    from grounding.cli.predict import run_prediction
    from grounding.cli.prompt import parse_prompt
    from grounding.cli.video import run_video_prediction
    from grounding.preprocessing.video import is_video_file

    prompt = parse_prompt(caption, classes, closer, threshold)
    if not is_video_file(source):
        run_prediction(source, prompt, model, device, out or (), explain, as_json)
    elif explain:
        raise GroundingError(f"--explain needs an image, and '{source}' is a video.")
    else:
        run_video_prediction(source, prompt, model, device, out or (), as_json)


@cli.command()
def batch(
    source: Annotated[
        Path,
        Argument(help="An image directory, or a JSON Lines or CSV file with an image and a caption per row."),
    ],
    classes: ClassesOption = None,
    caption: Annotated[str | None, Option(help="Ground this caption in every image.")] = None,
    out: Annotated[Path | None, Option(help="Write the full results to this JSON Lines file.")] = None,
    coco: Annotated[Path | None, Option(help="Write COCO JSON to this file.")] = None,
    yolo: Annotated[Path | None, Option(help="Write a YOLO dataset to this directory.")] = None,
    val_fraction: Annotated[
        float, Option(help="The fraction of the --yolo images in the val split. 0 disables the split.")
    ] = 0.2,
    csv: Annotated[Path | None, Option(help="Write one row per box to this CSV file.")] = None,
    pictures: Annotated[Path | None, Option(help="Write annotated images to this directory.")] = None,
    masks: Annotated[bool, Option("--masks", help="Add segmentation polygons. Downloads SAM 2.1.")] = False,
    closer: CloserOption = False,
    sort: Annotated[
        Literal["input", "support"], Option(help="`support` puts the least supported captions first.")
    ] = "input",
    model: ModelOption = None,
    threshold: ThresholdOption = None,
    device: DeviceOption = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing outputs.")] = False,
    verbose: VerboseOption = False,
) -> None:
    """Label a directory, or ground every row of a file. Resumable."""
    from grounding.preprocessing.video import is_video_file

    if is_video_file(source):
        raise GroundingError(f"'{source}' is a video: use `grounding predict`, which tracks objects in it.")
    from grounding.cli.batch.outputs import BatchOutputs
    from grounding.cli.batch.run import run_batch
    from grounding.cli.prompt import parse_prompt

    outputs = BatchOutputs(out, coco, csv, yolo, pictures, masks, sort == "support", val_fraction)
    run_batch(source, parse_prompt(caption, classes, closer, threshold), outputs, model, device, overwrite)


@cli.command()
def teach(
    data: Annotated[list[Path], Option(help="A labeled dataset. May be repeated.")],
    out: Annotated[Path, Option(help="The output checkpoint directory.")],
    classes: Annotated[
        str | None, Option(metavar="A,B,C", help="The class names to teach. Default: all that have a box.")
    ] = None,
    model: ModelOption = None,
    device: DeviceOption = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another model in --out.")] = False,
    verbose: VerboseOption = False,
) -> None:
    """Teach a model new words from a few labeled images."""
    from grounding.cli.prompt import parse_prompt

    class_names = parse_prompt(None, classes).class_names
    from grounding.cli.teach import run_teaching

    run_teaching(data, out, class_names, model, device, overwrite)


@cli.command()
def train(
    data: Annotated[list[Path], Option(help="A training dataset. May be repeated.")],
    out: Annotated[Path, Option(help="The output directory. An unfinished run in it is resumed.")],
    model: Annotated[str | None, Option(help="The architecture: g3raphground or lspn.")] = None,
    init: Annotated[
        str | None, Option(help="Fine-tune this shipped model, checkpoint directory or Hub id.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Default: the recipe's.")] = None,
    val: Annotated[
        list[Path] | None,
        Option(help="A validation dataset. Default: each dataset's val split, or 15% of its images."),
    ] = None,
    recipe: Annotated[str | None, Option(help="A shipped recipe's name, or a .toml file.")] = None,
    overrides: Annotated[list[str] | None, Option("--set", help="Override a recipe key: seed=1.")] = None,
    device: DeviceOption = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    verbose: VerboseOption = False,
) -> None:
    """Train or fine-tune a model."""
    from grounding.training.run import TrainingJob, train

    command = shlex.join(["grounding", *sys.argv[1:]])
    progress = train(
        TrainingJob(
            data, out, model, val or (), init, recipe, epochs, overrides or (), device, overwrite, command
        )
    )
    if progress.best:
        echo(f"The best epoch reached {progress.best.accuracy:.1f}% on validation and is in '{out}'.")
    elif progress.history:
        echo(f"No epoch beat the starting weights on validation, so those are in '{out}'.")


@cli.command()
def evaluate(
    data: Annotated[Path, Option(help="A labeled dataset, or pairs of true and false captions.")],
    model: Annotated[
        str | None, Option(help="As for predict, or a baseline: backbone, or owlvit (as published).")
    ] = None,
    predictions: Annotated[
        Path | None, Option(help="Score this file instead of a model: JSON Lines or COCO results.")
    ] = None,
    split: Annotated[str | None, Option(help="The split, if the dataset has any. Default: val.")] = None,
    threshold: Annotated[
        float | None,
        Option(help="The score threshold for F1. Default: the model's, or every box of --predictions."),
    ] = None,
    probes: Annotated[
        bool, Option("--probes", help="Add synthetic captions with relations, negations, colors and counts.")
    ] = False,
    seen: Annotated[
        list[Path] | None, Option(help="The training data, to report rare nouns separately.")
    ] = None,
    off: Annotated[list[str] | None, Option(help="A graph to disable, for an ablation.")] = None,
    closer: CloserOption = False,
    report: Annotated[
        Path | None, Option(help="Write plots, tables and the worst errors to this directory.")
    ] = None,
    as_json: JsonOption = False,
    device: DeviceOption = "auto",
    verbose: VerboseOption = False,
) -> None:
    """Evaluate a model, or any model's predictions, on labeled data.

    Metrics are percentages, with 95% confidence intervals over images.
    """
    from grounding.cli.evaluate import ModelOptions, run_evaluation

    options = ModelOptions(model, device, probes, seen or (), off or (), closer)
    run_evaluation(data, split, predictions, options, threshold, report, as_json)


@cli.command()
def train_parser(
    data: Annotated[Path, Option(help="A Flickr30k Entities directory.")],
    out: Annotated[Path, Option(help="A new directory for the parser.")],
    teacher: Annotated[
        str, Option(help="The spaCy model that labels tags and dependencies.")
    ] = "en_core_web_trf",
    verbose: VerboseOption = False,
) -> None:
    """Train the caption parser, and evaluate it on the val split."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise GroundingError(f"'{out}' is not empty: choose another --out.")
    from grounding.training.parser import evaluate_parser, train_parser

    train_parser(data, out, teacher)
    echo(evaluate_parser(data, "val", out))


@cli.command()
def space(
    name: Annotated[str, Argument(metavar="OWNER/NAME", help="The Space to create or update.")],
    private: PrivateOption = False,
    hardware: Annotated[
        str | None,
        Option(help=f"Such as cpu-basic. Default: {FREE_HARDWARE} (ZeroGPU, free) for a new Space."),
    ] = None,
    dry_run: DryRunOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Upload the app as a Hugging Face Space."""
    run_space_upload(name, private, hardware, dry_run)


@cli.command()
def upload(
    name: Annotated[str, Argument(metavar="OWNER/NAME", help="The model repository to create or update.")],
    model: Annotated[Path, Option(help="A checkpoint directory.")],
    private: PrivateOption = False,
    dry_run: DryRunOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Upload a checkpoint to the Hub, without local paths."""
    run_model_upload(name, model, private, dry_run)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows cannot encode emoji.
    if not (sys.stderr and sys.stderr.isatty()):
        # The Hub's client and transformers both read this variable when they are imported.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        cli(arguments, prog_name="grounding")
    except (GroundingError, OSError) as error:
        echo(str(error), err=True)
        sys.exit(1)
