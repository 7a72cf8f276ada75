"""From a file's bytes to a tree. PyYAML only parses: its own types would turn `off` into False and 26.10 into 26.1."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml

from orchestrator.config.lookup import similar_file
from orchestrator.config.tree import Map, Text, Tree, bad_file, is_null, where_is
from orchestrator.errors import Refusal
from orchestrator.text import MIB

MAX_BYTES = MIB
MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_EXPANDED = 4 * MIB

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff\ud800-\udfff]")
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")
_ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u2060\u3000\ufeff]"
_ODD_LAYOUT = re.compile(rf"^[ -]*(?:[\w.-]+:? *)?{_ODD_SPACE}")
_CURLY = "“”‘’„"
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("int", "float", "bool", "null", "map", "seq")}

OnDuplicate = Callable[[Text, str], None]


def refuse_duplicate(key: Text, first: str) -> None:
    raise bad_file(key.where, f"`{key}` is a duplicate key; it is already set at {first}.", "Keep one of the two.")


def read_document(path: Path, on_duplicate: OnDuplicate = refuse_duplicate) -> Map:
    return parse_document(read_text(path), str(path), on_duplicate)


def read_text(path: Path) -> str:
    """With the line ends of Unix."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        guess = similar_file(path) if isinstance(error, FileNotFoundError) else ""
        fix = guess or "Give the path of a YAML file that you can read."
        raise bad_file(str(path), f"{error.strerror}.", fix) from None
    if len(data) > MAX_BYTES:
        raise bad_file(str(path), "The file is larger than the limit of 1 MiB.", "Move long text into a mod.")
    return _plain_lines(_decode(data, str(path)))


def _plain_lines(text: str) -> str:
    return re.sub(r"\r*\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")


def parse_document(text: str, name: str, on_duplicate: OnDuplicate = refuse_duplicate) -> Map:
    tree = parse(text, lambda line: f"{name}:{line}", on_duplicate)
    if not isinstance(tree, Map):
        found = "is empty" if is_null(tree) else "is not a map of keys"
        raise bad_file(f"{name}:1", f"The file {found}.", "Write `key: value` lines, starting with `version: 1`.")
    return tree


def _decode(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise bad_file(f"{name}:{line}", "This is not UTF-8 or UTF-16 text.", "Save the file as UTF-8.") from None


def refuse_controls(text: str, place: Callable[[int], str]) -> None:
    if control := _CONTROL.search(text):
        kind = "a NUL byte" if control[0] == "\0" else f"the control character U+{ord(control[0]):04X}"
        raise bad_file(place(text.count("\n", 0, control.start()) + 1), f"The line holds {kind}.", "Remove it.")


def parse(text: str, place: Callable[[int], str], on_duplicate: OnDuplicate = refuse_duplicate) -> Tree:
    text = _plain_lines(text)
    refuse_controls(text, place)
    lines = text.split("\n")
    try:
        trees = _Builder(yaml.parse(text, _LOADER), place, on_duplicate).documents()
    except yaml.YAMLError as error:
        raise _syntax_error(error, lines, place) from None
    if len(trees) > 1:
        where = trees[1].where if not isinstance(trees[1], list) else place(1)
        raise bad_file(where, "A second YAML document starts here.", "Remove the `---` above, or split the file.")
    return trees[0] if trees else Text("", place(1), plain=True)


def _syntax_error(error: yaml.YAMLError, lines: list[str], place: Callable[[int], str]) -> Refusal:
    marks = [mark for name in ("problem_mark", "context_mark") if (mark := getattr(error, name, None))]
    numbers = [min(mark.line, len(lines) - 1) for mark in marks] or [0]
    for number in [*numbers, max(numbers[0] - 1, 0)]:
        line, where = lines[number], place(number + 1)
        if re.match(r"[ -]*\t", line):
            return bad_file(where, "The line is indented with a tab, which YAML forbids.", "Indent with spaces.")
        if line.startswith("```"):
            return bad_file(where, "The line is a Markdown code fence.", "Remove it, and the one that closes it.")
        if _ODD_LAYOUT.match(line):
            return _odd_space(where)
        if re.search(f"[:,\\[{{-] *[{_CURLY}]", line):
            return _curly_quotes(where)
    problem, context = getattr(error, "problem", error), getattr(error, "context", None)
    if "nesting depth" in str(problem):
        return _too_deep(place(numbers[0] + 1))
    start = f" ({context} from line {numbers[-1] + 1})" if context else ""
    fix = "Check the indentation, brackets and quotes. Quote a value that holds `: ` or starts with one of *&!%@{[."
    return bad_file(place(numbers[0] + 1), f"This is not valid YAML: {problem}{start}.", fix)


def _too_deep(where: str) -> Refusal:
    return bad_file(where, f"Values nest deeper than the limit of {MAX_DEPTH} levels.", "Flatten them.")


def _odd_space(where: str) -> Refusal:
    return bad_file(where, "The line holds a non-breaking or invisible space.", "Retype it with ordinary spaces.")


def _curly_quotes(where: str) -> Refusal:
    return bad_file(where, "YAML does not read curly quotes as quotes.", "Use straight quotes: \" or '.")


def refuse_typography(text: str) -> None:
    """What a word processor or a web page leaves in pasted text would otherwise reach the engine."""
    if isinstance(text, Text) and text.plain and text:
        if text[0] in _CURLY or re.search(f"[{{\\[] *[{_CURLY}]", text):
            raise _curly_quotes(text.where)
        if re.search(f"^{_ODD_SPACE}|:{_ODD_SPACE}|{_ODD_SPACE}$", text):
            raise _odd_space(text.where)


class _Builder:
    """Builds trees from parser events, counting what aliases would expand to without expanding them."""

    def __init__(self, events: Iterator[yaml.Event], place: Callable[[int], str], on_duplicate: OnDuplicate) -> None:
        self._events, self._place, self._on_duplicate = events, place, on_duplicate
        self._anchors: dict[str, tuple[Tree, int, int, int]] = {}
        self._values = self._characters = self._deepest = 0

    def documents(self) -> list[Tree]:
        trees = [self._tree(event, 1) for event in self._events if isinstance(event, yaml.NodeEvent)]
        return [tree for tree in trees if not is_null(tree)]

    def _count(self, where: str, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise _too_deep(where)
        if self._values > MAX_VALUES or self._characters > MAX_EXPANDED:
            message = f"With its aliases expanded, the file passes the limit of {MAX_VALUES} values or 4 MiB."
            raise bad_file(where, message, "Use fewer values and aliases.")

    def _tree(self, event: yaml.NodeEvent, depth: int) -> Tree:
        where = self._place(event.start_mark.line + 1 if event.start_mark else 1)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", where, depth)
        tag = getattr(event, "tag", None)
        if tag and tag not in _PLAIN_TAGS and tag != _TAG + "str":
            raise bad_file(where, f"The YAML tag {tag} is not supported.", "Remove it, or quote the value.")
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(where, 1, len(getattr(event, "value", "")), depth)
        tree: Tree
        if isinstance(event, yaml.ScalarEvent):
            if _NOT_TEXT.search(event.value):
                raise bad_file(where, "The value holds a NUL byte or half a character.", "Remove the escape.")
            tree = Text(event.value, where, plain=tag in _PLAIN_TAGS if tag else not event.style)
        else:
            items = []
            while isinstance(child := next(self._events), yaml.NodeEvent):
                items.append(self._tree(child, depth + 1))
            tree = self._map(items, where) if isinstance(event, yaml.MappingStartEvent) else items
        if event.anchor:
            size = (self._values - values, self._characters - characters, self._deepest - depth)
            self._anchors[event.anchor] = (tree, *size)
        self._deepest = max(self._deepest, deepest)
        return tree

    def _alias(self, name: str, where: str, depth: int) -> Tree:
        if name not in self._anchors:
            fix = f"Define `&{name}` above and outside it, or quote the value."
            raise bad_file(where, f"`*{name}` is an alias, but no such anchor is complete here.", fix)
        tree, values, characters, height = self._anchors[name]
        self._count(where, values, characters, depth + height)
        if isinstance(tree, Map):
            tree.aliased = True
        return tree

    def _map(self, items: list[Tree], where: str) -> Map:
        result = Map()
        result.where = where
        own: dict[str, str] = {}
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key, Text):
                raise bad_file(where, "A key here is a map or a list.", "Quote a value that starts with `{{`.")
            if key == "<<" and key.plain:
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, Map):
                        raise bad_file(key.where, "`<<` merges maps only.", "Give it the alias of a map.")
                    result.update({name: item for name, item in base.items() if name not in result})
                continue
            if key in own:
                self._on_duplicate(key, own[key])
            own[key] = where_is(key)
            result[key] = value
        return result
