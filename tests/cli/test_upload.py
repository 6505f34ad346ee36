import base64
import json
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from huggingface_hub import constants, metadata_load
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from safetensors.torch import save

from grounding.backbones.owlvit import FILES, REPOSITORY, REVISION
from grounding.checkpoint import CONFIG_FILE, WEIGHTS_FILE, read_weights
from grounding.cli import upload
from grounding.cli.upload import collect_space_files

ROOT = Path(__file__).parents[2]
NO_REPOSITORY = {"X-Error-Code": "RepoNotFound"}
# The builder of a ZeroGPU Space adds these, and Gradio, to requirements.txt.
BUILDER_REQUIREMENTS = ["torch<=2.11.0", "uvicorn>=0.14.0", "websockets>=10.4", "spaces"]


def read_requirements():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    return {requirement.name: requirement.specifier for requirement in map(Requirement, lines)}


def test_space_front_matter_matches_code():
    metadata = metadata_load(ROOT / "README.md")
    requirements = read_requirements()
    assert metadata["sdk"] == "gradio"
    assert metadata["app_file"] in collect_space_files() and metadata["models"] == [REPOSITORY]
    assert metadata["preload_from_hub"] == [f"{REPOSITORY} {','.join(FILES)} {REVISION}"]
    # The Python and PyTorch versions that ZeroGPU supports.
    assert metadata["python_version"] == "3.12"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert metadata["python_version"] in SpecifierSet(project["requires-python"])
    assert all(release in requirements["torch"] for release in ("2.9.1", "2.11.0"))


def test_gradio_is_pinned_to_tested_sdk_minor_version():
    sdk_version = Version(metadata_load(ROOT / "README.md")["sdk_version"])
    major, minor = sdk_version.release[:2]
    assert read_requirements()["gradio"] == SpecifierSet(f">={major}.{minor},<{major}.{minor + 1}")
    assert Version(version("gradio")).release[:2] == (major, minor)


@pytest.mark.slow
def test_requirements_resolve_with_space_builder_requirements():
    """Read package metadata from the index, and install nothing."""
    metadata = metadata_load(ROOT / "README.md")
    command = [sys.executable, "-m", "uv", "pip", "compile", "requirements.txt", "-", "--quiet"]
    command += ["--python", sys.executable, "--python-version", metadata["python_version"]]
    command += ["--python-platform", "x86_64-manylinux_2_36", "--only-binary", ":all:", "--no-annotate"]
    additions = [f"gradio[oauth,mcp]=={metadata['sdk_version']}", *BUILDER_REQUIREMENTS]
    process = subprocess.run(command, input="\n".join(additions), cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    resolved = dict(line.split("==") for line in process.stdout.splitlines() if not line.startswith("#"))
    assert (resolved["gradio"], resolved["torch"]) == (metadata["sdk_version"], "2.11.0")
    assert {"authlib", "mcp", "spaces", "pillow-heif"} <= set(resolved) and "pi-heif" not in resolved


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="Needs a Git checkout.")
def test_collect_space_files_includes_every_tracked_app_file():
    command = [
        "git",
        "ls-files",
        "README.md",
        "app.py",
        "requirements.txt",
        "assets",
        "checkpoints",
        "grounding",
    ]
    tracked_paths = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert set(tracked_paths) - set(collect_space_files()) == set(), "Add these files to space_manifest.txt."


@pytest.fixture
def checkout_copy(tmp_path, monkeypatch):
    """A copy of the app's files, which `collect_space_files` reads instead of the checkout."""
    root = tmp_path / "checkout"
    for name in collect_space_files():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, root / name)
    monkeypatch.setattr(upload, "_RESOURCE_DIRECTORY", root)
    monkeypatch.setattr(upload, "_PACKAGE_DIRECTORY", root / "grounding")
    monkeypatch.setattr(upload, "CHECKPOINTS", root / "checkpoints")
    return root


def test_collect_space_files_excludes_unlisted_files(checkout_copy):
    expected = set(collect_space_files())
    for name in (
        "assets/passport.jpg",
        "checkpoints/lspn/state.safetensors",
        "checkpoints/lspn/last/config.json",
        "checkpoints/parser/notes.txt",
        "grounding/token.txt",
        "grounding/grounder.py.orig",
        "grounding/grounder copy.py",
        "grounding/scratch/experiment.py",
        "grounding/training/recipes/custom.toml",
        "grounding/ui/static/screenshot.png",
    ):
        (checkout_copy / name).parent.mkdir(exist_ok=True)
        (checkout_copy / name).write_text("private")
    assert set(collect_space_files()) == expected


def add_local_paths(checkpoint_directory):
    """Rewrite the config as version 0.2.0 stored it."""
    path = checkpoint_directory / CONFIG_FILE
    command = "grounding train --data /home/alice/set.jsonl --out /home/alice/run"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"command": command}))


def test_collect_space_files_redacts_local_paths_of_checkpoint(checkout_copy):
    add_local_paths(checkout_copy / "checkpoints/lspn")
    uploaded = json.loads(collect_space_files()["checkpoints/lspn/config.json"])
    assert uploaded["command"] == "grounding train --data PATH --out PATH"


def test_space_dry_run_lists_only_app_files(run_cli, use_hub, closed_port):
    use_hub(closed_port)
    result = run_cli("space", "me/demo", "--dry-run")
    names = result.out.splitlines()
    top_level_names = {"README.md", "app.py", "requirements.txt", "assets", "checkpoints", "grounding"}
    assert result.status == 0 and {name.partition("/")[0] for name in names} == top_level_names
    assert {"checkpoints/lspn/model.safetensors", "checkpoints/parser/config.cfg"} <= set(names)
    assert all((ROOT / name).is_file() and "__pycache__" not in name for name in names)


@pytest.fixture
def hub(mock_hub, monkeypatch):
    """A mock Hub with one repository, which contains `hub["files"]` and exists if `hub["hardware"]` is set.

    The account may use the hardware in `hub["allowed_hardware"]`. A Space's upload is reduced to two files.
    """
    reduced_files = {name: collect_space_files()[name] for name in ("README.md", "grounding/__init__.py")}
    monkeypatch.setattr("grounding.cli.upload.collect_space_files", lambda: reduced_files)
    state = {
        "files": {".gitattributes": b""},
        "status": 200,
        "hardware": None,
        "allowed_hardware": ["zero-a10g"],
    }
    state |= {"visibility": "public", "default_visibility": "public"}

    def assign_hardware(hardware, response):
        if hardware not in state["allowed_hardware"]:
            return 402, {}, {"error": "Subscribe first."}
        state["hardware"] = hardware
        return 200, {}, response

    def handle_request(method, path, body):
        url = f"{constants.ENDPOINT}/spaces/me/demo"
        if state["status"] != 200:
            return state["status"], {}, {"error": "You may not\nwrite here."}
        if path == "/api/repos/create":
            if state["hardware"]:
                return 409, {}, {"url": url}
            state["created"] = json.loads(body)
            state["visibility"] = state["created"].get("visibility", state["default_visibility"])
            if state["created"].get("type") != "space":
                return 200, {}, {"url": f"{constants.ENDPOINT}/me/demo"}
            return assign_hardware(state["created"].get("hardware", "cpu-basic"), {"url": url})
        if method == "PUT" and path.endswith("/me/demo/settings"):
            if state.get("settings_forbidden"):
                return 403, {}, {"error": "Only an admin may change the visibility."}
            state["visibility"] = json.loads(body)["visibility"]
        if path in ("/api/spaces/me/demo", "/api/models/me/demo"):
            return (200, {}, {"id": "me/demo"}) if state["hardware"] else (404, NO_REPOSITORY, {})
        if path == "/api/spaces/me/demo/hardware":
            return assign_hardware(json.loads(body)["flavor"], {"stage": "BUILDING"})
        if "/tree/" in path:
            return 200, {}, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in state["files"]]
        if "/preupload/" in path:
            modes = [
                {**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]
            ]
            return 200, {}, {"files": modes}
        if "/commit/" in path:
            state["visibility_at_commit"] = state["visibility"]
            for operation in map(json.loads, body.splitlines()):
                if operation["key"] == "file":
                    state["files"][operation["value"]["path"]] = base64.b64decode(
                        operation["value"]["content"]
                    )
                elif operation["key"] == "deletedFile":
                    del state["files"][operation["value"]["path"]]
            return 200, {}, {"commitUrl": f"{url}/commit/1", "commitOid": "1"}
        return 200, {}, {}

    mock_hub(handle_request)
    return state


def test_space_is_created_on_free_hardware(run_cli, hub):
    result = run_cli("space", "me/demo", "--private")
    assert result.status == 0 and result.out.endswith("/spaces/me/demo\n")
    created = hub["created"]
    assert hub["hardware"] == "zero-a10g"
    assert created["sdk"] == "gradio" and (created.get("private") or created["visibility"] == "private")
    assert hub["files"]["README.md"] == (ROOT / "README.md").read_bytes()


UPLOAD_COMMANDS = pytest.mark.parametrize(
    "command", [["space"], ["upload", "--model", ROOT / "checkpoints/lspn"]], ids=["space", "model"]
)


@UPLOAD_COMMANDS
@pytest.mark.parametrize(
    ("existing", "default", "options", "expected"),
    [
        (None, "public", [], "public"),
        (None, "private", [], "private"),
        (None, "public", ["--private"], "private"),
        ("public", "private", [], "public"),
        ("private", "public", [], "private"),
        ("public", "public", ["--private"], "private"),
    ],
)
def test_upload_sets_visibility_before_commit(run_cli, hub, command, existing, default, options, expected):
    hub.update(default_visibility=default, visibility=existing, hardware=existing and "zero-a10g")
    assert run_cli(*command, "me/demo", *options).status == 0
    assert hub["visibility_at_commit"] == expected


@UPLOAD_COMMANDS
def test_upload_aborts_if_repository_cannot_become_private(run_cli, hub, command):
    hub.update(hardware="zero-a10g", settings_forbidden=True)
    result = run_cli(*command, "me/demo", "--private")
    assert result.status == 1 and "Only an admin" in result.err
    assert set(hub["files"]) == {".gitattributes"}


def test_upload_sends_checkpoint_without_local_paths_or_other_files(run_cli, hub, tmp_path):
    directory = shutil.copytree(ROOT / "checkpoints/lspn", tmp_path / "run")
    add_local_paths(directory)
    (directory / "state.safetensors").write_text("private")
    assert run_cli("upload", "me/demo", "--model", directory, "--dry-run").out.split() == [
        CONFIG_FILE,
        WEIGHTS_FILE,
    ]
    assert "created" not in hub
    assert run_cli("upload", "me/demo", "--model", directory).status == 0
    assert set(hub["files"]) == {".gitattributes", CONFIG_FILE, WEIGHTS_FILE}
    assert b"alice" not in hub["files"][CONFIG_FILE] and "alice" in (directory / CONFIG_FILE).read_text()
    assert hub["files"][WEIGHTS_FILE] == save(read_weights(directory))


def test_space_update_deletes_only_stale_code(run_cli, hub):
    hub["files"] = dict.fromkeys(["grounding/__init__.py", "grounding/old.py", "checkpoints/custom/x"], b"")
    assert run_cli("space", "me/demo").status == 0
    assert set(hub["files"]) == {"README.md", "grounding/__init__.py", "checkpoints/custom/x"}


@pytest.mark.parametrize(
    ("initial_hardware", "options", "expected_hardware"),
    [
        (None, ["--hardware", "cpu-basic"], "cpu-basic"),
        ("t4-small", [], "t4-small"),
        ("t4-small", ["--hardware", "cpu-basic"], "cpu-basic"),
    ],
)
def test_space_changes_hardware_only_if_requested(run_cli, hub, initial_hardware, options, expected_hardware):
    hub.update(hardware=initial_hardware, allowed_hardware=["zero-a10g", "cpu-basic"])
    assert run_cli("space", "me/demo", *options).status == 0 and hub["hardware"] == expected_hardware


@pytest.mark.parametrize(
    ("initial_hardware", "options", "advice"),
    [
        (None, [], "may host two such Spaces"),
        (None, ["--hardware", "cpu-basic"], "only --hardware zero-a10g"),
        ("zero-a10g", ["--hardware", "t4-small"], "only --hardware zero-a10g"),
    ],
)
def test_space_explains_payment_required_error(run_cli, hub, initial_hardware, options, advice):
    hub.update(hardware=initial_hardware, allowed_hardware=[])
    result = run_cli("space", "me/demo", *options)
    assert result.status == 1 and advice in result.err and "402: Subscribe first" in result.err
    assert "README.md" not in hub["files"]


def test_space_does_not_overwrite_another_app(run_cli, hub):
    hub.update(files={"app.py": b"other app"}, hardware="t4-small")
    assert "contains another app" in run_cli("space", "me/demo", "--hardware", "zero-a10g", "--private").err
    assert hub["visibility"] == "public"
    assert (hub["files"], hub["hardware"]) == ({"app.py": b"other app"}, "t4-small")


def test_space_reports_failures_with_advice(run_cli, hub, use_hub, closed_port, monkeypatch):
    assert "use OWNER/NAME" in run_cli("space", "demo").err
    assert "use OWNER/NAME" in run_cli("space", "me/my demo").err
    assert (
        "Unknown hardware 'zerogpu': use cpu-basic"
        in run_cli("space", "me/demo", "--hardware", "zerogpu").err
    )
    hub["status"] = 403
    assert (
        run_cli("space", "me/demo").err
        == "The upload to 'me/demo' failed (status 403: You may not write here).\n"
    )
    hub["status"] = 429
    assert "rate limit" in run_cli("space", "me/demo").err
    use_hub(closed_port)
    assert "check the connection" in run_cli("space", "me/demo").err
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    assert "hf auth login" in run_cli("space", "me/demo").err
