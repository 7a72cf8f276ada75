"""How models mark their thoughts and tool calls."""

import re

_TAG = r"(?:\w+:)?(?:think|thinking|thoughts?|reasoning|scratchpad|inner_monologue)"
OPENER = re.compile(
    rf"<\|?{_TAG}\|?>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis(?:<\|message\|>)?"
    r"|\bto=self(?:<\|message\|>)?|<\|open\|>think<\|sep\|>|<\|(?:start|begin)_\w*(?:thinking|thought)\|>"
    r"|Here (?:is my thought process|are my reasoning steps):",
    re.IGNORECASE,
)
# `assistantfinal` and `assistant to=user` are what channel formats leave once special tokens are stripped.
CLOSER = re.compile(
    rf"<\|?/{_TAG}\|?>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final(?:<\|message\|>)?|assistantfinal"
    r"|assistant to=user(?:<\|message\|>)?|<\|close\|>think<\|sep\|>|<\|end_\w*(?:thinking|thought)\|>"
    r"|\[BEGIN FINAL RESPONSE\]",
    re.IGNORECASE,
)
TOOL_MARKUP = re.compile(
    r"<[|｜]?(?:\w+:)?(?:tool|function)[_▁]?calls?|<function[= ]|<arg_key>|｜DSML｜|<(?:\w+:)?invoke\b"
    r"|\[TOOL_CALLS\]|<\|python_tag\|>|\bto=functions\.",
    re.IGNORECASE,
)
_SELF_TALK = re.compile(
    r"\A\s*(?:thought\n|(?-i:analysis[A-Z]))|\b(?:thinking|thought) process\b"
    r"|\b(?:the user|user) (?:is asking|ask(?:s|ed)|wants|says|said|just|has asked|requested)\b"
    r"|用户(?:问|想|询问|要求)",
    re.IGNORECASE,
)
_MUSING = re.compile(r"\A\W*(?:ok(?:ay)?|alright|hmm+|so|first|let me|let's|we need|we are|i need)\b", re.IGNORECASE)


def call_in(text: str, tool: str) -> re.Match[str] | None:
    """Where a call that no parser took begins: at its markup, or else as bare JSON or code."""
    bare = rf"""["']name["']\s*:\s*["']{tool}|\A\W*(?:call:)?{tool}\s*[({{]"""
    return TOOL_MARKUP.search(text) or re.search(bare, text)


def talks_to_itself(text: str) -> bool:
    """Whether the text opens as only a model's private thoughts do."""
    return bool(_SELF_TALK.search(text[:200]))


def muses(text: str) -> bool:
    """Whether the text opens as thoughts often do, and as a chatty answer might."""
    return bool(_MUSING.search(text))


def ends_in_thought(prompt: str) -> bool:
    """Whether a rendered prompt leaves the model inside its thoughts."""
    tail = prompt.rstrip()[-60:]
    return any(match.end() == len(tail) for match in OPENER.finditer(tail))


def split_thoughts(text: str) -> tuple[str, str]:
    """The thoughts and the answer in a text that no parser has split."""
    if closers := list(CLOSER.finditer(text)):
        return OPENER.sub("", text[: closers[-1].start()]), text[closers[-1].end() :]
    return (OPENER.sub("", text), "") if OPENER.search(text) else ("", text)
