"""Finds `model` and `stream` in a request, and changes the one. Every other byte reaches the engine as it was sent.

Nothing is parsed into objects, which can take thirty times a body's size of memory that the model needs.
"""

import json
import re
from dataclasses import dataclass

MOST_PARTS = 1_000_000
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'
_PART = re.compile(rb'[][{}]|"[^"]*+"?')
_VALUE = re.compile(rb"\s*+:\s*+(true|" + _STRING + rb")?", re.DOTALL)
_FORM_FIELD = re.compile(rb'; name="model"\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{0,1024})\r\n--')
_LONGEST_NAME = 1024


class TooManyParts(Exception):
    pass


@dataclass(frozen=True)
class Body:
    content: bytes
    model: str | None = None
    stream: bool = False
    span: tuple[int, int] = (0, 0)
    is_form: bool = False

    def for_model(self, name: str | None) -> tuple[memoryview, ...]:
        """In pieces, which copies nothing."""
        whole = memoryview(self.content)
        if name in (None, self.model):
            return (whole,)
        written = str(name) if self.is_form else json.dumps(name)
        return whole[: self.span[0]], memoryview(written.encode()), whole[self.span[1] :]


def scan(content: bytes, content_type: bytes) -> Body:
    """What is not JSON is left for the engine to refuse."""
    if content_type.lower().startswith(b"multipart/form-data"):
        found = _FORM_FIELD.search(content)
        return (
            Body(content, found[1].decode(errors="replace"), span=found.span(1), is_form=True)
            if found
            else Body(content)
        )
    depth, values = 0, {}
    # With no escaped quote left, a string is passed in one step. An agent's prompt has an escape on every line.
    plain = content.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    for count, part in enumerate(_PART.finditer(plain)):
        if count > MOST_PARTS:
            raise TooManyParts
        first = content[part.start()]
        if first in b"[{":
            depth += 1
        elif first in b"]}":
            depth -= 1
        elif depth == 1 and content.startswith((b'"model"', b'"stream"'), part.start()):
            values.update({part[0]: value} if (value := _VALUE.match(content, part.end())) else {})
    stream = b'"stream"' in values and values[b'"stream"'][1] == b"true"
    if (model := values.get(b'"model"')) and model[1] and model[1] != b"true":
        try:
            return Body(content, json.loads(model[1][: 6 * _LONGEST_NAME]), stream, model.span(1))
        except ValueError:
            return Body(content, model[1][:_LONGEST_NAME].decode(errors="replace"), stream, model.span(1))
    return Body(content, stream=stream)
