"""Finds which of several hundred phrases a line holds, for the price of splitting it into words.

A phrase is literal text, matched without regard to case. `...` is a gap, `<n>` captures a number (`12`, `12/39`,
`1,024`, `-2.5`), `<x>` captures text up to a space and `<$>` is the line's end.
Its longest word must be whole in the line.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Generic, TypeVar

T = TypeVar("T")

_LETTERS_ONLY = bytes(byte | 0x20 if bytes([byte]).isalpha() else 0x20 for byte in range(256))
_WILDCARDS = {"<n>": r"(-?\d{1,20}(?:[,./]\d{1,20}){0,6})", "<x>": r"(\S{1,200})", "<$>": r"\s{0,40}$", " ": " {1,40}"}


def words(line: str) -> list[bytes]:
    return line.encode("ascii", "replace").translate(_LETTERS_ONLY).split()


@cache
def _pattern(phrase: str) -> re.Pattern[str]:
    first, *rest = (
        "".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in re.split("(<[nx$]>| )", part.strip()))
        for part in phrase.split("...")
    )
    # Gaps are short and never backtrack, so no line can make a search slow.
    return re.compile(first + "".join(f"(?>.{{0,500}}?{part})" for part in rest), re.IGNORECASE)


class Phrases(Generic[T]):
    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._by_word: dict[bytes, list[tuple[int, str, T]]] = {}
        for order, (phrase, value) in enumerate(entries):
            longest = max(words(re.sub("<[nx]>", " ", phrase)), key=len)
            self._by_word.setdefault(longest, []).append((order, phrase, value))
        self.keys = frozenset(self._by_word)
        """A line with none of these words holds no phrase."""

    def find(self, line: str, line_words: Iterable[bytes]) -> Iterator[tuple[T, re.Match[str]]]:
        """In the order that the phrases were given."""
        for _, phrase, value in sorted(e for word in self.keys.intersection(line_words) for e in self._by_word[word]):
            if match := _pattern(phrase).search(line):
                yield value, match
