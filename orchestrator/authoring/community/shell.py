"""Splits bash text into simple commands and words, without running or expanding any of it."""

import codecs
import json
import re
from dataclasses import dataclass, field

MAX_NESTING = 32

_BLANKS = re.compile(r"(?:[ \t]|\\\n|\\\Z)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&|[;&|()\n]")
_REDIRECTION = re.compile(r"[0-9]{0,3}(<<<|<<-?|>>|>&|<&|>\||<>|[<>](?!\())|&>>?")
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|[0-9@*#?$!-])", re.ASCII)
_ANSI_QUOTED = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_ANSI_ESCAPE = re.compile(r"\\(?:[abfnrtv\\'\"]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3]?[0-7]{1,2})")
_BACKTICKS = re.compile(r"`(?:[^`\\]|\\.)*`", re.DOTALL)
_OPENERS = {"if", "for", "while", "until", "case", "select", "{"}
_CLOSERS = {"fi", "done", "esac", "}"}
_KEYWORDS = _OPENERS | _CLOSERS | {"then", "else", "elif", "do", "!"}
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=", re.ASCII)


class ShellError(ValueError):
    pass


@dataclass(frozen=True)
class Expansion:
    """A part of a word that only the container's shell can know, such as `$HOME` or `$(nproc)`."""

    raw: str
    quoted: bool


@dataclass(frozen=True)
class Word:
    raw: str
    parts: tuple[str | Expansion, ...]
    start: int = 0
    array: "tuple[Word, ...] | None" = None
    """The items, if the word is `NAME=(...)`."""

    @property
    def text(self) -> str | None:
        """What the program receives, if that is known."""
        literal = [part for part in self.parts if isinstance(part, str)]
        return "".join(literal) if len(literal) == len(self.parts) else None


@dataclass
class Command:
    start: int
    end: int
    nested: bool
    """Inside a condition, a loop, a function or a subshell."""
    opener: str
    """The operator before it."""
    closer: str = ""
    words: list[Word] = field(default_factory=list)
    redirections: list[str] = field(default_factory=list)


def split_commands(text: str) -> list[Command]:
    return _Scanner(text).commands(0)


def split_words(text: str) -> list[Word]:
    return [word for command in split_commands(text) for word in command.words]


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self._documents: list[str] = []

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def _unclosed(self, what: str, start: int) -> ShellError:
        return ShellError(f"{what} on its line {self.text.count(chr(10), 0, start) + 1} is never closed")

    def commands(self, nesting: int) -> list[Command]:
        """Up to the end of the text or, when nested, past the closing bracket."""
        commands: list[Command] = []
        current: Command | None = None
        blocks = brackets = 0
        opener, began = "", self.at
        while self._match(_BLANKS) and self.at < len(self.text):
            start = self.at
            redirection = self._match(_REDIRECTION)
            if not redirection and (operator := self._match(_OPERATOR)):
                if operator[0] == ")" and nesting and not brackets and not blocks:
                    return commands
                brackets = max(0, brackets + (operator[0] == "(") - (operator[0] == ")"))
                if current:
                    current.closer = operator[0]
                if current or operator[0] != "\n":
                    opener = operator[0]
                if operator[0] == "\n":
                    self._skip_documents()
                current = None
                continue
            if redirection:
                self._match(_BLANKS)
            word = self._word(nesting)
            opens_function = word.raw == "{" and current and [w.raw for w in current.words[:1]] == ["function"]
            is_keyword = word.raw in _KEYWORDS and current is None
            if not redirection and (is_keyword or opens_function):
                blocks = max(0, blocks + (word.raw in _OPENERS) - (word.raw in _CLOSERS))
                current = None
                continue
            if current is None:
                current = Command(start, start, nested=bool(blocks or brackets), opener=opener)
                commands.append(current)
            current.end = self.at
            if not redirection:
                current.words.append(word)
                continue
            current.redirections.append(self.text[start : self.at])
            if redirection[1] in ("<<", "<<-"):
                self._documents.append(word.text or word.raw)
        if nesting:
            raise self._unclosed("a bracket", began)
        return commands

    def _skip_documents(self) -> None:
        for delimiter in self._documents:
            end = re.compile(rf"^\t*{re.escape(delimiter)}$", re.MULTILINE).search(self.text, self.at)
            self.at = end.end() if end else len(self.text)
        self._documents = []

    def _word(self, nesting: int) -> Word:
        start = self.at
        parts: list[str | Expansion] = []
        while self.at < len(self.text):
            character, so_far = self.text[self.at], self.text[start : min(self.at, start + 200)]
            if character == "(" and re.fullmatch(r"\w+\+?=", so_far):
                self.at += 1
                items = tuple(word for command in self._nested(nesting) for word in command.words)
                raw = self.text[start : self.at]
                return Word(raw, (so_far, Expansion(raw[len(so_far) :], False)), start, items)
            if character in " \t\n;&|()<>" and not self.text.startswith(("<(", ">("), self.at):
                break
            if character in "{[" and (not so_far or so_far.endswith("=")) and (found := self._json()):
                parts.append(found)
            elif character == "~" and (not so_far or ASSIGNMENT.fullmatch(so_far)):
                self.at += 1
                parts.append(Expansion("~", False))
            else:
                parts += self._piece(nesting, quoted=False)
        return Word(self.text[start : self.at], tuple(parts), start)

    def _json(self) -> str:
        """Unquoted JSON, which bash would tear apart. Whoever wrote it meant it whole."""
        if not re.compile(r'[{\[]\s*"').match(self.text, self.at):
            return ""
        try:
            _, end = json.JSONDecoder().raw_decode(self.text, self.at)
        except (ValueError, RecursionError):
            return ""
        if self.text.startswith("[ ", self.at):
            return ""  # This is the `test` command.
        start, self.at = self.at, end
        return self.text[start:end]

    def _nested(self, nesting: int) -> list[Command]:
        return self.commands(self._deeper(nesting))

    def _deeper(self, nesting: int) -> int:
        if nesting >= MAX_NESTING:
            raise ShellError(f"it nests deeper than {MAX_NESTING} levels")
        return nesting + 1

    def _piece(self, nesting: int, *, quoted: bool) -> list[str | Expansion]:
        start, pair = self.at, self.text[self.at : self.at + 2]
        if pair == "$(" or (pair in ("<(", ">(") and not quoted):
            self.at += 2
            self._nested(nesting)
        elif pair == "${":
            self.at += 2
            self._until("}", start, self._deeper(nesting), quoted)
        elif not (self._match(_VARIABLE) or self._match(_BACKTICKS)):
            return self._literal(nesting, quoted)
        return [Expansion(self.text[start : self.at], quoted)]

    def _literal(self, nesting: int, quoted: bool) -> list[str | Expansion]:
        start = self.at
        if not quoted and (ansi := self._match(_ANSI_QUOTED)):
            return [_ANSI_ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), ansi[1])]
        character, following = self.text[start], self.text[start + 1 : start + 2]
        self.at += 1
        if character == "\\" and (not quoted or following in '$`"\\\n'):
            self.at += len(following)
            return [following.replace("\n", "")]
        if character == '"':
            return ["", *self._until('"', start, self._deeper(nesting), True)]
        if character == "'" and not quoted:
            if (end := self.text.find("'", self.at)) < 0:
                raise self._unclosed("a quote", start)
            self.at = end + 1
            return [self.text[start + 1 : end]]
        if character == "`":
            raise self._unclosed("a backtick", start)
        return [character]

    def _until(self, closer: str, start: int, nesting: int, quoted: bool) -> list[str | Expansion]:
        parts: list[str | Expansion] = []
        while not self.text.startswith(closer, self.at):
            if self.at >= len(self.text):
                raise self._unclosed("a quote" if closer == '"' else "a brace", start)
            parts += self._piece(nesting, quoted=quoted)
        self.at += 1
        return parts
