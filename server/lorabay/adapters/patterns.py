"""The regexes of `rank_pattern` and `alpha_pattern`. This runs confined."""

import re


def first_matches(patterns: list[str], modules: list[str]) -> list[int | None]:
    """For each module, the index of the first pattern that fits."""
    compiled = [_compile(pattern) for pattern in patterns]
    return [
        next((index for index, regex in enumerate(compiled) if regex.match(module)), None)
        for module in modules
    ]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({pattern})$")  # as in PEFT
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern[:80]!r} is not a regex: {error}") from error
