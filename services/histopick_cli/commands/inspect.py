"""`histopick inspect`"""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from histopick._utils.text import truncated_list
from histopick.schemas.readings import ReadOptions
from histopick_cli import options, suite_flags
from histopick_cli.terminal import print_fields, print_result, say

if TYPE_CHECKING:
    from histopick.encoders.inspection import Inspection


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A file, a model's folder or hf:OWNER/NAME.")],
    model: suite_flags.Model = None,
    key: suite_flags.Key = None,
    as_json: options.Json = False,
) -> None:
    """Show what a checkpoint holds, and what would be assumed of it. Its weights are not read."""
    from histopick.encoders.discovery import find_one_checkpoint

    how = ReadOptions.checked({"model": model, "key": key})
    file = find_one_checkpoint(checkpoint, options=how)

    from histopick.encoders.inspection import inspection_of  # brings torch

    print_result(as_json, inspection_of(file, how), _print)


def _print(found: "Inspection") -> None:
    facts = found.model_dump(include={"file", "epoch", "step", "loss"})
    print_fields(facts | {"skipped": truncated_list(found.skipped, 8)})
    for name, branch in found.branches.items():
        say(f"\n{name}{' (scored by default)' * (name == found.branch)}", "bold")
        settings = {
            setting: json.dumps(value) + (" (assumed)" if setting in found.assumed else "")
            for setting, value in branch.settings.items()
        }
        facts = {"key": branch.key, "model": branch.model, "parameters": f"{branch.parameters:,}"}
        print_fields(facts | {"projection head": "yes" if branch.has_head else "no"} | settings)
    for warning in found.warnings:
        say(f"\n{warning}", "yellow")
