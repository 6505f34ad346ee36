import logging
import os
import subprocess
import sys

import pytest

from grounding import __version__
from grounding.storage.resources import ASSETS

COMMANDS = ["app", "predict", "batch", "teach", "train", "evaluate", "train-parser", "space", "upload"]
HEAVY_MODULES = {"torch", "numpy", "gradio", "spacy", "pydantic", "rich", "huggingface_hub"}


@pytest.mark.slow
@pytest.mark.parametrize(("option", "expected_words"), [("--help", COMMANDS), ("--version", [__version__])])
def test_help_and_version_import_no_heavy_module(option, expected_words):
    command = [sys.executable, "-X", "importtime", "-m", "grounding", option]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert set(expected_words) <= set(process.stdout.split())
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules and not imported_modules & HEAVY_MODULES


def test_version_prints_package_version(run_cli):
    result = run_cli("--version")
    assert (result.status, result.out, result.err) == (0, f"grounding {__version__}\n", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_verbose_option(run_cli, command):
    assert "--verbose" in run_cli(command, "--help").out


@pytest.mark.parametrize(
    ("command_line", "expected_count"),
    [
        ("space a/b", 0),
        ("--verbose space a/b", 1),
        ("space a/b --verbose", 1),
        ("--verbose space a/b --verbose", 1),
    ],
)
def test_verbose_logs_info_until_command_ends(run_cli, monkeypatch, command_line, expected_count):
    def log_messages(*args, **kwargs):
        logging.getLogger("grounding.example").info("Loaded")
        logging.getLogger("grounding.example").debug("Detail")
        logging.getLogger("other_library").info("Unrelated")

    monkeypatch.setattr("grounding.cli.main.run_space_upload", log_messages)
    logger = logging.getLogger("grounding")
    initial_state = logger.level, list(logger.handlers)
    result = run_cli(*command_line.split())
    assert (result.status, result.out) == (0, "")
    assert result.err == "INFO grounding.example: Loaded\n" * expected_count
    assert (logger.level, logger.handlers) == initial_state


@pytest.mark.slow
def test_verbose_logs_model_load_to_stderr_only(run_cli):
    result = run_cli("predict", ASSETS / "chelsea.jpg", "a cat", "--device", "cpu", "--verbose")
    assert "Loaded model 'g3raphground' on cpu" in result.err and "Loaded" not in result.out


@pytest.mark.slow
def test_hub_and_transformers_draw_no_progress_bar_in_pipe():
    script = """
import contextlib
from grounding.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--version"])
import huggingface_hub.utils, transformers.utils.logging
print(sum(huggingface_hub.utils.tqdm(range(3))), sum(transformers.utils.logging.tqdm(range(3))))
"""
    environment = {name: value for name, value in os.environ.items() if "PROGRESS_BARS" not in name}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (process.stdout.splitlines()[-1], process.stderr) == ("3 3", "")


def test_hub_progress_bars_stay_enabled_in_terminal(run_cli, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert run_cli("--version").status == 0 and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ


@pytest.mark.slow
def test_app_forwards_options_to_launch(run_cli, monkeypatch):
    calls = []
    monkeypatch.setattr("grounding.ui.server.launch", lambda *args, **kwargs: calls.append((*args, kwargs)))
    assert run_cli("app", "--model", "a", "--model", "b", "--port", 7000).status == 0
    assert calls == [(["a", "b"], {"device": "auto", "host": None, "port": 7000})]
