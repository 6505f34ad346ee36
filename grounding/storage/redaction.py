"""Removes local paths from the command line that a checkpoint records."""

import re
import shlex

from grounding.migrations import migrate_recipe_key
from grounding.storage.catalog import SHIPPED_MODELS

PATH_PLACEHOLDER = "PATH"
_PATH_SETTINGS = ("region_head_checkpoint", "backbone.glove")
# The values that are kept, by option. Any other value is treated as a path.
_SAFE_VALUE_PATTERNS = {
    "--model": "|".join(SHIPPED_MODELS),
    "--init": "|".join(SHIPPED_MODELS),
    "--recipe": r"[\w-]+",
    "--epochs": r"\d+",
    "--device": r"\w+(:\d+)?",
}


def redact_command(command: str) -> str:
    """Return the `grounding train` command line with `PATH_PLACEHOLDER` for every path and Hub id.

    Return an empty string if `command` is not such a command line. The function is idempotent.
    """
    try:
        tokens = shlex.split(command)
    except ValueError:
        return ""
    if tokens[:2] != ["grounding", "train"]:
        return ""
    redacted, arguments = tokens[:2], iter(tokens[2:])
    for argument in arguments:
        option, separator, value = argument.partition("=")
        if not re.fullmatch(r"--[a-z-]*", option):
            redacted.append(PATH_PLACEHOLDER)
        elif option in ("--overwrite", "--"):
            redacted.append(option)
        else:
            redacted += [option, _redact_value(option, value if separator else next(arguments, ""))]
    return shlex.join(redacted)


def _redact_value(option: str, value: str) -> str:
    if option == "--set" and (setting := re.fullmatch(r"\s*([\w.]+)\s*=\s*(.*?)\s*", value)):
        key, text = setting.groups()
        is_safe = migrate_recipe_key(key) not in _PATH_SETTINGS and re.fullmatch(r"[\w.,+ -]*", text)
        return f"{key}={text if is_safe else PATH_PLACEHOLDER}"
    pattern = _SAFE_VALUE_PATTERNS.get(option)
    return value if pattern and re.fullmatch(pattern, value) else PATH_PLACEHOLDER
