"""Telling degenerate text from text that is merely long, odd or wrong."""

import re
import unicodedata
from collections import Counter

WINDOW = 4000
_COMMON = frozenset(
    re.findall(
        r"\w+",
        "a an and answer are as at be but by can do for from has have i if in is it let me my need no not of on or "
        "question so that the this to user was we what with yes you",
    )
)
_EAST_ASIAN = frozenset({"CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH"})


def loop_period(text: str, at_least: int = 60) -> int | None:
    """The length of the piece that the text's end repeats over and over, if it does."""
    tail = text[-WINDOW:]
    for period in range(1, len(tail) // 5 + 1):
        span = max(at_least, period * 5)
        if span <= len(tail) and tail[-span:-period] == tail[period - span :]:
            return period
    return None


def noise(text: str) -> str | None:
    """What shows that the text is in no language at all."""
    sample = text.strip()[:WINDOW]
    broken = sum(char == "\ufffd" or (unicodedata.category(char) == "Cc" and not char.isspace()) for char in sample)
    if broken >= max(3, len(sample) / 25):
        return "is full of control characters and broken bytes"
    scripts = Counter(unicodedata.name(char, "?").split()[0] for char in sample if char.isalpha())
    others = {name for name, count in scripts.items() if count >= 3} - _EAST_ASIAN - {"LATIN", "GREEK", "MATHEMATICAL"}
    if len(others) + bool(scripts.keys() & _EAST_ASIAN) >= 3:
        return "jumps between unrelated scripts"
    return None


def word_salad(text: str) -> bool:
    """Whether a reply to an English question lacks the small words that hold sentences together."""
    sample = text[:WINDOW]
    marks = "".join(sample.split())
    if len(marks) >= 200 and sum(map(str.isalpha, marks)) < len(marks) / 4:
        return True
    words = re.findall(r"[a-z]+", sample.lower())
    if len(words) < 30 or sum(map(len, words)) < len(sample) / 3:
        return False
    return sum(word in _COMMON for word in words) < len(words) / 20


def one_sign(text: str) -> bool:
    """Whether the text is little but one mark, as it is when every logit is NaN and the first token wins."""
    marks = "".join(text[:WINDOW].split())
    mark, count = next(iter(Counter(marks).most_common(1)), ("a", 0))
    return not mark.isalnum() and count >= max(12, 0.9 * len(marks))
