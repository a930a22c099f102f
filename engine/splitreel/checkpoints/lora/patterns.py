"""Matches PEFT's `alpha_pattern`. Its keys are regular expressions from a file, so their cost is bounded."""

import math
import re
import time
from typing import Any

import regex  # type: ignore[import-untyped]

PLAIN_NAME = re.compile(r"[\w.]+")
LONGEST_PATTERN = 10_000
MOST_REPEATS = 1000  # The library unrolls counted repeats while it compiles, when no timeout applies.
MATCH_SECONDS, TOTAL_SECONDS = 1.0, 20.0  # of CPU time; a real pattern matches in microseconds


def match_patterns(patterns: dict[str, Any], modules: dict[str, tuple[str, ...]]) -> dict[str, Any]:
    """Gives each module the value of the first pattern that matches the end of one of its names, as PEFT does."""
    by_ending: dict[str, set[str]] = {}
    for module, names in modules.items():
        for steps in (name.split(".") for name in names):
            for start in range(len(steps)):
                by_ending.setdefault(".".join(steps[start:]), set()).add(module)

    values: dict[str, Any] = {}
    deadline = time.thread_time() + TOTAL_SECONDS
    for pattern, value in patterns.items():
        if PLAIN_NAME.fullmatch(pattern):  # diffusers may list every module, and a lookup keeps that linear.
            matched = by_ending.get(pattern.removesuffix(".alpha"), set())
        else:
            matched = _matching(pattern, modules, deadline)
        for module in matched:
            values.setdefault(module, value)
    return values


def _matching(pattern: str, modules: dict[str, tuple[str, ...]], deadline: float) -> set[str]:
    too_costly = ValueError(f"its alpha_pattern {pattern[:80]!a} is too costly to match: list the modules by name")
    if len(pattern) > LONGEST_PATTERN or re.search(r"\(\?(?![:=!]|<[=!])", pattern):  # flags and recursion
        raise too_costly
    if math.prod(int(count) or 1 for count in re.findall(r"\{(\d+)", pattern)) > MOST_REPEATS:
        raise too_costly
    matched = set()
    try:
        compiled = regex.compile(rf"(.*\.)?({pattern})")
        for module, names in modules.items():
            if time.thread_time() > deadline:
                raise too_costly
            if any(compiled.fullmatch(name, timeout=MATCH_SECONDS) for name in names):
                matched.add(module)
    except TimeoutError:
        raise too_costly from None
    except regex.error as error:
        raise ValueError(f"its alpha_pattern {pattern[:80]!a} is not a regular expression: {error}") from error
    return matched
