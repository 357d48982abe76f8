"""Matches the regexes of `rank_pattern` and `alpha_pattern`. It runs in a sandbox."""

import re


def first_matches(patterns: list[str], modules: list[list[str]]) -> list[int | None]:
    """Returns, for each module, the index of the first pattern that matches one of its names."""
    compiled = [_compile(pattern) for pattern in patterns]
    return [_first_match(compiled, names) for names in modules]


def _first_match(patterns: list[re.Pattern[str]], names: list[str]) -> int | None:
    for index, pattern in enumerate(patterns):
        for name in names:
            if pattern.match(name):
                return index
    return None


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({pattern})$")  # as in PEFT
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern[:80]!r} is not a regex: {error}") from error
