"""Defines the result of a check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """Holds a check's verdict, and the line that explains it."""

    verdict: Literal["ok", "warning", "failed"]
    text: str


def ok_if(fact: str, fine: bool, advice: str, otherwise: Literal["warning", "failed"] = "warning") -> Finding:
    return Finding("ok", fact) if fine else Finding(otherwise, f"{fact}: {advice}")
