"""What a checkpoint's name says of its place in a run."""

import re

EPOCH = re.compile(r"(?<![a-z])ep(?:och)?[=_-]?(\d+)", re.I)
# As Lightning, Megatron, DINOv2 and transformers' Trainer name them.
_STEP = re.compile(
    r"(?:(?<![a-z])(?:steps?|iter(?:ation)?)[=_-]?|training_|checkpoint-)(\d+)(?:(\.\d+)?([km])(?![a-z]))?",
    re.I,
)
# As in `acc0.85`, `dinov2`, `vits16`, `patch16_224`, `seed42` and a date.
_OTHER_NUMBERS = re.compile(
    r"\d+\.\d+|v\d+|(vit|deit)[_-]?([tsblhg]|tiny|small|base)(8|14|16|32)(?!\d)"
    r"|patch\d+(_224|_256|_384|_518)?"
    r"|(?<![a-z])(acc|auc|loss|seed|fold|rank|fp|bf)[=_-]?\d+(\.\d+)?|20\d\d-\d\d-\d\d",
    re.I,
)


def numbers_in(name: str) -> list[str]:
    """Return the numbers in a file's name that could be its epoch."""
    return EPOCH.findall(name) or re.findall(r"\d+", _OTHER_NUMBERS.sub("_", name))


def number_in(name: str) -> int | None:
    return int(numbers[-1]) if (numbers := numbers_in(name)) else None


def step_in(name: str) -> int | None:
    if not (steps := _STEP.findall(name)):
        return None
    whole, decimals, suffix = steps[-1]
    return round(float(whole + decimals) * {"": 1, "k": 10**3, "m": 10**6}[suffix.lower()])
