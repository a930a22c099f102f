"""Cleans a prompt as Wan's makers do, at a cost in proportion to its length.

The cleaning is mostly ftfy, which repeats its repairs until the text stops changing. Text such as `&amp;amp;amp;...`
or `ÂÂÂ...©` loses one layer in each pass, and so takes time in proportion to the square of its length. ftfy has no
setting that limits the passes. Each of its loops calls one private function, though, so this file wraps that function
to count the work. The wrapper changes no result, and does nothing outside `clean_prompt`.
"""

import html
import re
import unicodedata
from contextvars import ContextVar

import ftfy
from ftfy.fixes import remove_control_chars, remove_terminal_escapes

from splitreel.errors import RequestError

MAX_PASSES = 24  # Text that was decoded wrongly three times over needs about ten.
MAX_COMBINING_MARKS = 100  # on one character

_characters_left: ContextVar[int | None] = ContextVar("characters_left", default=None)
_ftfy_step = ftfy._fix_encoding_one_step_and_explain


def clean_prompt(prompt: str) -> str:
    """Repairs wrongly decoded text, replaces HTML escapes and collapses white space."""
    allowance = _characters_left.set(MAX_PASSES * max(len(prompt), 1000))
    try:
        repaired = ftfy.fix_text(prompt)
    finally:
        _characters_left.reset(allowance)
    try:
        unescaped = html.unescape(html.unescape(repaired))
    except ValueError as error:  # Python refuses to read a number of more than 4,300 digits.
        raise RequestError("the text has an HTML escape (&#...) with thousands of digits") from error
    return " ".join(unescaped.split())


def _counted_step(text: str, config: ftfy.TextFixerConfig) -> ftfy.ExplainedText:
    if (left := _characters_left.get()) is not None:
        if len(text) > left:
            raise RequestError("the text has too many layers of HTML escapes (&amp;amp;...) or of wrong encodings")
        _characters_left.set(left - len(text))
        _check_combining_marks(text)
    return _ftfy_step(text, config)


def _check_combining_marks(text: str) -> None:
    """ftfy normalises the text next, and Python sorts each run of combining marks in quadratic time."""
    if text.isascii() or len(text) <= MAX_COMBINING_MARKS:
        return
    marks = "".join(each for each in set(text) if unicodedata.combining(unicodedata.normalize("NFKD", each)[0]))
    if not marks:
        return
    runs = re.findall(f"[{marks}]+", remove_control_chars(remove_terminal_escapes(text)))
    if any(len(run) > MAX_COMBINING_MARKS for run in runs):
        raise RequestError(f"the text has more than {MAX_COMBINING_MARKS} combining marks on one character")


ftfy._fix_encoding_one_step_and_explain = _counted_step
