import pytest

from grounding.storage.redaction import redact_command


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--data /home/alice/a.json --val alice --out ~/run", "--data PATH --val PATH --out PATH"),
        (r"--data='C:\Users\alice' --overwrite --out=run", "--data PATH --overwrite --out PATH"),
        ("--data --alice --out 'a=b c'", "--data PATH --out PATH"),
        ("--init alice/run --recipe alice.toml", "--init PATH --recipe PATH"),
        ("--recipe /home/alice/recipe", "--recipe PATH"),
        ("--set ' eye = alice' --set=backbone.glove=alice.txt", "--set eye=PATH --set backbone.glove=PATH"),
        ("--set region_head_checkpoint=alice", "--set region_head_checkpoint=PATH"),
        ("--unknown alice /home/alice --set unknown=/alice", "--unknown PATH PATH --set unknown=PATH"),
        ("--init lspn --recipe lspn-paper --epochs 3 --device cuda:1 --set learning_rate=1e-3", None),
    ],
)
def test_redact_command_replaces_paths(arguments, expected):
    redacted = redact_command(f"grounding train {arguments}")
    assert redacted == f"grounding train {expected or arguments}" == redact_command(redacted)


@pytest.mark.parametrize(
    "command", ["", "python /home/alice/train.py", "grounding train --data '/home/alice"]
)
def test_redact_command_drops_unrecognized_command(command):
    assert redact_command(command) == ""
