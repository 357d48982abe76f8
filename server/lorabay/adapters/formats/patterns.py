"""The regexes of `rank_pattern` and `alpha_pattern`. This runs confined."""

import re


def first_matches(patterns: list[str], modules: list[list[str]]) -> list[int | None]:
    """For each module, the index of the first pattern that fits one of its spellings."""
    compiled = [_compile(pattern) for pattern in patterns]
    return [
        next((i for i, regex in enumerate(compiled) for name in names if regex.match(name)), None)
        for names in modules
    ]


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({pattern})$")  # as in PEFT
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern[:80]!r} is not a regex: {error}") from error
