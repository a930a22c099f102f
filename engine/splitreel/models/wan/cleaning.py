"""Cleans a prompt as Wan's makers do, at a cost in proportion to its length.

They call `ftfy.fix_text`, which repeats its repairs until the text stops changing. Text such as `&amp;amp;amp;...` or
`ÂÂÂ...©` loses one layer in each pass, and so takes time in proportion to the square of its length. ftfy has no
setting that limits the passes, so this file turns those two repairs off, and repeats them in loops that count the work.
"""

import html
import itertools
import re
import unicodedata

import ftfy
from ftfy.badness import is_bad
from ftfy.chardata import UTF8_DETECTOR_RE
from ftfy.fixes import fix_c1_controls, unescape_html

from splitreel.errors import RequestError

MAX_PASSES = 24  # Text that was decoded wrongly three times over needs about ten.
MAX_COMBINING_MARKS = 100  # on one character
# Decoding all of a text again halves its non-ASCII characters, so ftfy's own loop over that repair soon ends.
WHOLE_TEXT_ONLY = ftfy.TextFixerConfig(decode_inconsistent_utf8=False, fix_c1_controls=False)
LAST_RESORT = ftfy.ExplanationStep("decode", "windows-1252")
CHARACTERS_ONLY = ftfy.TextFixerConfig(unescape_html=False, fix_encoding=False, normalization=None, explain=False)


def clean_prompt(prompt: str) -> str:
    """Repairs wrongly decoded text, replaces HTML escapes and collapses white space."""
    repairer, lines, is_html = _Repairer(MAX_PASSES * max(len(prompt), 1000)), [], False
    for line in re.findall(r".+\n?|\n", prompt):
        is_html = is_html or "<" in line  # ftfy leaves the escapes alone from the first line that may have a tag.
        lines.append(repairer.fix_line(line, is_html))
    try:
        unescaped = html.unescape(html.unescape("".join(lines)))
    except ValueError as error:  # Python refuses to read a number of more than 4,300 digits.
        raise RequestError("the text has an HTML escape (&#...) with thousands of digits") from error
    return " ".join(unescaped.split())


class _Repairer:
    """Repeats ftfy's repairs, and gives up once its passes have read more characters than it is allowed."""

    def __init__(self, allowance: int) -> None:
        self._allowance = allowance

    def fix_line(self, line: str, is_html: bool) -> str:
        while True:
            fixed = self._fix_encoding(line if is_html else unescape_html(line))
            fixed = _normalize(ftfy.fix_text_segment(fixed, CHARACTERS_ONLY))
            if fixed == line:
                return line
            line = fixed

    def _fix_encoding(self, text: str) -> str:
        def fix_part(match: re.Match[str]) -> str:
            return self._fix_encoding(match[0]) if match[0] != text else text

        while True:
            self._allowance -= len(text)
            if self._allowance < 0:
                raise RequestError("the text has too many layers of HTML escapes (&amp;amp;...) or of wrong encodings")
            if text.isascii() or not is_bad(text):
                return text
            # The first of these repairs that changes the text is used.
            fixed = _decode_whole(text)
            if fixed == text:
                fixed = UTF8_DETECTOR_RE.sub(fix_part, text)
            if fixed == text:
                fixed = fix_c1_controls(text)
            if fixed == text:
                return text
            text = fixed


def _decode_whole(text: str) -> str:
    """Undoes the wrong decodings that were applied to all of the text."""
    steps = ftfy.fix_encoding_and_explain(text, WHOLE_TEXT_ONLY).explanation or []
    if LAST_RESORT in steps:  # ftfy would try this pair of steps only after it has repaired the parts.
        steps = steps[: steps.index(LAST_RESORT) - 1]
    return ftfy.apply_plan(text, list(steps))


def _normalize(text: str) -> str:
    """Returns the text in NFC. Python sorts a run of combining marks in quadratic time, so a long run is refused."""
    marks = {each for each in set(text) if unicodedata.combining(unicodedata.normalize("NFKD", each)[0])}
    runs = (list(run) for is_mark, run in itertools.groupby(text, marks.__contains__) if is_mark)
    if marks and any(len(run) > MAX_COMBINING_MARKS for run in runs):
        raise RequestError(f"the text has more than {MAX_COMBINING_MARKS} combining marks on one character")
    return unicodedata.normalize("NFC", text)
