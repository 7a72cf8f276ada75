"""Text from users, logs and models, made safe to show."""

import json
import re
from collections.abc import Iterable

GIB = 1024**3
MIB = 1024**2
REDACTED = "[redacted]"
_SHORTEST_LINE = 8
_SECRET_WORDS = "token|key|api_?keys?|secret|passw(or)?d"

# Control characters could move a terminal's cursor, and direction overrides could reorder what it shows.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# systemd and syslog spell the escape character out.
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|#033\[[0-9;]*m")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text or "#033" in text else text


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_surely_a_secret(name: str) -> bool:
    """By a variable's name. Sure enough to refuse a recipe."""
    return bool(re.search(r"(^|_)(TOKEN|API_KEY|SECRET|PASSWORD)$", name))


def is_likely_a_secret(name: str) -> bool:
    """Likely enough to leave the value out of an imported recipe, which then asks for it."""
    harmless = r"(?i)^key$|(^|_)(MODEL|CACHE|EOS|BOS|PAD|STOP|PER|MAX|SSH|SSL|USE|REQUIRE)_"
    return bool(re.search(rf"(?i)(^|_)({_SECRET_WORDS})$|_(pass|pat)$", name)) and not re.search(harmless, name)


def may_be_a_secret(name: str) -> bool:
    """Of a flag too. Enough to hide the value from strangers, where a mistake costs nothing."""
    others = "keys|secrets|credentials?|auth|hft"
    return is_likely_a_secret(name) or bool(re.search(rf"(?i)(^|[\W_])({_SECRET_WORDS}|{others})$", name))


class Redactor:
    """Replaces secret values, also as JSON or Python would have escaped them."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        values = set(filter(None, secrets))
        # A log brings a value of several lines one line at a time.
        values |= {line for value in values for line in value.splitlines() if len(line) >= _SHORTEST_LINE}
        self._forms = {form for value in values for form in (value, json.dumps(value)[1:-1], repr(value)[1:-1])}
        # The marker matches too, so that a second pass leaves it whole.
        self._pattern = re.compile("|".join(map(re.escape, sorted({REDACTED, *self._forms}, key=len, reverse=True))))

    def __call__(self, text: str) -> str:
        return self._pattern.sub(REDACTED, text) if any(form in text for form in self._forms) else text
