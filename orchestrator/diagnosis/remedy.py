"""Turns what an error says of a flag, a variable or a package into a change of the recipe.

It repeats the engine and adds no cure of its own: a value is given only where the error gives it.
"""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.engines import ENGINES
from orchestrator.engines.named import NAMED_FLAGS, NO_CURES, VARIABLE_PREFIXES

_LONGEST = 2000
_MOST = 4
_NOT_FOR_RECIPES = {"help"}.union(*(engine.flags.owned for engine in ENGINES.values()))
_OPENING = re.compile(r"Value error, |Assertion failed, |(?:Error|Exception|error|fatal): |\d E ")
_SPELLED = "|".join(name.replace("-", "[_-]") for name in NAMED_FLAGS if "-" in name)
_IN_WORDS = re.compile("|".join(rf"\b{name.replace('-', '[_ -]')}\b" for name in NAMED_FLAGS), re.IGNORECASE)
_SETTING = re.compile(
    rf"(?<![\w./-])(?:--(?P<dashed>[a-z][\w-]*(?:\.[a-z_]+)*)|(?P<named>{_SPELLED})"
    rf"|(?P<variable>(?:{'|'.join(VARIABLE_PREFIXES)})_[A-Z]\w+|[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+(?==| env)))(?![\w/-])"
)
_WORD = r"\w(?:[\w.:/+-]*\w)?"
_PROSE = "to|or|and|a|an|the|if|when|for|with|in|as|so|is|too|only|instead|first|flag|option|argument|value|[a-z]+ly"
_PROSE += "|lower|higher|smaller|larger|again|here"
_VALUE = re.compile(
    rf"""[`'"]?(?:=| to (?:at most |at least )?| )[`'"]?(?!(?:{_PROSE})\b)(?P<value>(?:/|-(?=\d))?{_WORD})[`'"]?"""
    r"(?=$|[;)]|,(?!\d)|\.(?: |$)| \(| --| (?:or|and|to|for|in|with|instead)\b)"
)
_SWITCH = ("enable-", "disable-", "no-", "allow-", "trust-", "enforce-", "skip-")
_VERB = re.compile(
    r"\b(?:(?P<remove>remov|unset|omit|drop|(?:not|n't|without) (?:specif|set|pass|us))|(?P<off>disabl|turn off)"
    r"|(?P<change>lower|reduc|decreas|increas|rais|adjust|chang|(?:use|select|choose) a)"
    r"|set|use|using|pass|add|enabl|specif|export|(?:re)?run|(?:re)?launch|install|upgrad)(?:e|y|t?ing|ying)?\b",
    re.IGNORECASE,
)
_ORDER = re.compile(
    r"(?:^|[,;:(] ?|\b(?:please|try|consider|either|can|should|must|need to|by) )"
    rf"(?:{_VERB.pattern}|do not (?:specify|set|pass|use)\b)",
    re.IGNORECASE,
)
_ASIDE = re.compile(r" (?:when|if|unless|because|since|instead of|rather than|but got) ")
_PIP = re.compile(
    r"""pip3? install (?:(-U|--upgrade) )?["']?(?!(?:git|the|an?|it|them|this|to)\b(?!-))"""
    r"""([A-Za-z][\w-]*(?:\[[\w,-]+\])?(?:[<>=]=[\w.]*\w)?)(?![\w+:])((?: [\w.=<>\[\]-]+)*)"""
)
_MODULE = re.compile(r"No module named '([\w.]+)'|cannot import name '\w+' from '([\w.]+)'")
_UNKNOWN = re.compile(r"(?:unrecognized arguments|invalid argument|unknown argument): (-.*)")
_COMPARISON = re.compile(
    r"(\w+)`? \((\d+)\) (?:(must be (?:<=|at most|less than or equal to)|(?:must not|cannot) exceed|exceeds)"
    r"|must be (?:>=|at least|greater than or equal to)) `?(\w+)`? \((\d+)\)"
)
_CHOICES = re.compile(
    r"(?:one of|choo?se from|(?:valid|supported|available) (?:options|values|choices)(?: are)?):? *[\[({]?([^\])}]+)",
    re.IGNORECASE,
)
_REFUSES = re.compile(r"(?i)support|valid|must|require|cannot|compatible|only|should|unknown|expected|not allowed")
# These name a setting as code does, or quote another program's command line.
_NOT_ABOUT_SETTINGS = re.compile(r"(?:Attribute|Type|Key|Name|Import|CalledProcess)Error|Command '|ptxas|nvcc")


class _Setting(NamedTuple):
    section: str
    name: str
    start: int
    end: int

    def set_to(self, value: str) -> str:
        return f"`--set {self.section}.{self.name}={value}`"

    def __str__(self) -> str:
        return f"`{self.name}` under `{self.section}`"


def remedy(line: str) -> str:
    """Empty where the line names nothing to change."""
    text = _message(line)
    if found := _unknown_flags(text) or _comparison(text) or _choices(text) or advice(line) or _module(text):
        return found
    named = list(dict.fromkeys(str(setting) for setting in _settings(text)))[:_MOST]
    if not named or not _REFUSES.search(text) or _NOT_ABOUT_SETTINGS.search(line[:_LONGEST]):
        return ""
    return f"Change {' or '.join(named)}, as the line requires."


def advice(line: str) -> str:
    """What the line itself tells its reader to do, and the same in a recipe's terms."""
    text = _message(line)
    if pip := _PIP.search(text):
        # Only quotes tell a second package from the next word of the sentence.
        is_quoted = text[pip.start() - 1 : pip.start()] == "`" and text[pip.end() : pip.end() + 1] == "`"
        more = pip[3].split() if is_quoted else re.findall(r" (--(?:no-build-isolation|no-deps|upgrade|pre))\b", pip[3])
        command = shlex.join(["pip", "install", *filter(None, pip.group(1, 2)), *more])
        return f"The engine asks for `{command}`. Add that line to the recipe's `before`, or use an image that has it."
    said, changes = [], []
    for sentence in re.split(r"(?<!e\.g)(?<!i\.e)[.!] +", text):
        if (order := _ORDER.search(sentence)) and (found := list(_changes(sentence[order.start() :]))):
            said.append(sentence.rstrip(". ") + ".")
            changes += found
    if not changes:
        return ""
    return f'The engine says: "{" ".join(said)}" In a recipe: {"; ".join(list(dict.fromkeys(changes))[:_MOST])}.'


def _message(line: str) -> str:
    line = line[:_LONGEST].partition(" [type=")[0].rstrip()
    return line[opening.end() :] if (opening := _OPENING.search(line)) else line


def _settings(text: str) -> Iterator[_Setting]:
    for match in _SETTING.finditer(text):
        if variable := match["variable"]:
            if variable not in NO_CURES:
                yield _Setting("env", variable, *match.span())
            continue
        flag, dot, field = (match["dashed"] or match["named"]).partition(".")
        if (flag := flag.replace("_", "-")) not in _NOT_FOR_RECIPES:
            yield _Setting("args", flag + dot + field, *match.span())


def _changes(order: str) -> Iterator[str]:
    order = _ASIDE.split(order)[0]
    for setting in _settings(order):
        verbs = [one for one in _VERB.finditer(order, 0, setting.start) if order[one.start() - 1 : one.start()] != "-"]
        verb, given = verbs[-1].lastgroup if verbs else "change", _VALUE.match(order, setting.end)
        # In "disable the cache with --size 0", the flag is the means.
        is_object = bool(verbs) and re.fullmatch(r" (?:the |with )?[`'\"]?", order[verbs[-1].end() : setting.start])
        if verb == "remove" or (verb == "off" and is_object):
            off = verb == "off" and setting.name.startswith("enable-")
            yield setting.set_to("false" if off else "") if is_object and (off or verb == "remove") else str(setting)
        elif given:
            is_truth = setting.section == "args" and given["value"] in ("True", "False")
            yield setting.set_to(given["value"].lower() if is_truth else given["value"])
        elif verb is None and is_object and setting.name.startswith(_SWITCH):
            yield setting.set_to("true")
        else:
            yield str(setting)


def _unknown_flags(text: str) -> str:
    words = found[1].split() if (found := _UNKNOWN.search(text)) else []
    flags = [flag[0].removeprefix("--") for word in words if (flag := re.match(r"--?[A-Za-z][\w.-]*", word))][:_MOST]
    settings = " ".join(f"--set args.{flag}=" for flag in flags)
    return settings and f"Remove it (`{settings}`), or use the image that the recipe was written for."


def _comparison(text: str) -> str:
    if not (match := _COMPARISON.search(text)) or advice(text):
        return ""
    left, right = match.group(1, 2), match.group(4, 5)
    (small, least), (large, most) = (left, right) if match[3] else (right, left)
    ways = [f"raise {one} to {least} or more ({one.set_to(least)})" for one in _settings(large)]
    ways += [f"lower {one} to {most} or less ({one.set_to(most)})" for one in _settings(small)]
    either = ", or ".join(ways)
    return either and f"{either[0].upper()}{either[1:]}."


def _choices(text: str) -> str:
    if not (listed := _CHOICES.search(text)) or _ORDER.search(text, 0, listed.start()):
        return ""
    subject = text[: listed.start()]
    words = _IN_WORDS.search(subject)
    settings = list(_settings(subject)) or list(_settings(f"--{words[0].lower().replace(' ', '-')}" if words else ""))
    choices = [choice.strip(" '\"`.") for choice in listed[1].split(". ")[0].split(",")]
    if len({setting.name for setting in settings}) != 1 or not all(re.fullmatch(_WORD, one) for one in choices):
        return ""
    return f"Remove {settings[0]} ({settings[0].set_to('')}), or set it to one of: {', '.join(choices)}."


def _module(text: str) -> str:
    if not (match := _MODULE.search(text)):
        return ""
    package, dot, _ = (match[1] or match[2]).partition(".")
    if dot or match[2]:
        return (
            f"The installed `{package}` is not the version that the engine, or a mod or patch, was written for. "
            "Use another image, or install the right version with a `pip install` line in the recipe's `before`."
        )
    return (
        f"Use an image that has `{package}`, or install its package with a `pip install` line in the recipe's `before`."
    )
