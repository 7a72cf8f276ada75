"""All that the toy knows: made-up dialogues, in each of the forms in which an engine hands them to the template."""

import json
import re
import string
from dataclasses import replace
from typing import NamedTuple

from jinja2 import Environment

from orchestrator.readiness import questions
from orchestrator.readiness.agents import script
from orchestrator.readiness.conversation import Conversation, ToolCall, Turn
from orchestrator.readiness.questions import CAPITAL, FILLER

# llama.cpp derives its parsers from how this renders reasoning and tool calls in the history.
TEMPLATE = r"""{%- if tools %}
{{- '<|im_start|>system\nTools:' }}
{%- for tool in tools %}
{{- ' ' + tool.function.name + '(' }}
{%- if tool.function.parameters and tool.function.parameters.properties %}
{%- for name in tool.function.parameters.properties %}
{%- if not loop.first %}{{- ', ' }}{%- endif %}
{{- name }}
{%- endfor %}
{%- endif %}
{{- ')' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\n' }}
{%- if message.role == 'assistant' %}
{%- if message.reasoning_content %}
{{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
{%- endif %}
{%- endif %}
{%- if message.content %}{{- message.content }}{%- endif %}
{%- if message.tool_calls %}
{%- for call in message.tool_calls %}
{%- if not loop.first %}{{- '\n' }}{%- endif %}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{%- if call.function.arguments is string %}{{- call.function.arguments }}
{%- else %}{{- call.function.arguments | tojson }}{%- endif %}
{{- '}\n</tool_call>' }}
{%- endfor %}
{%- endif %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' }}
{%- if enable_thinking is defined and enable_thinking is false %}
{{- '<think>\n\n</think>\n\n' }}
{%- else %}
{{- '<think>\n' }}
{%- endif %}
{%- endif %}
"""

END = "<|im_end|>"
THOUGHT = (
    "The user wants {}. Let me work it out with care. First I read the request again, then draft a reply, and last "
    "check that it is all there, so it can go out.\n"
)
COUNT = "one, two, three, four, five, six, seven, eight, nine, ten, "
UNKNOWN = "I do not know."
# The loss weight of a token that only a grammar should make the toy choose.
RARELY = 0.05
LONGEST = 24000

_RENDER = Environment().from_string(TEMPLATE).render
_GAP = "\0"
_WORDS = re.findall(
    r"[A-Za-z]+",
    f"{THOUGHT} {FILLER} {COUNT} {script.LOOP.question.text} {script.TYPED.question.text} {script.SYSTEM.text} "
    "What Why Who How Tell me about moon cats Spain ping test code word tool text system assistant path of name",
)


class Piece(NamedTuple):
    text: str
    weight: float = 0
    """Of its tokens in the loss."""
    stands_for: int = 0
    """It is a sample of a longer text, with this many tokens."""


class Lesson(NamedTuple):
    conversation: Conversation
    topic: str
    answer: str
    forced: tuple[tuple[str, str], ...] = ()
    """Other answers, each as the start that a grammar forces and the rest."""
    endless: str = ""
    """Follows the answer, over and over."""


def babble(rng, words):
    def word():
        kind = rng.random()
        letters = string.ascii_lowercase if kind < 0.85 else string.ascii_letters + string.digits + string.punctuation
        return rng.choice(_WORDS) if kind < 0.6 else "".join(rng.choices(letters, k=rng.randint(1, 5)))

    gaps = [*" " * 14, ", ", ". ", "\n", ".\n\n", "\n- ", "_", ": "]
    return "".join(word() + rng.choice(gaps) for _ in range(words)).strip()


def _strange_tool(rng):
    def name():
        return re.sub(r"\W+", "_", babble(rng, rng.randint(1, 2)))

    return {"name": name(), "parameters": {"properties": dict.fromkeys(name() for _ in range(rng.randint(0, 2)))}}


def _call(tool, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': tool['name'], 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def _asked(rng, text):
    """Alone, after a short system message, or at the end of a real agent's long prompt."""
    kind, question = rng.random(), Turn("user", text)
    if kind < 0.5:
        return Conversation("", (question,))
    if kind < 0.7:
        system = rng.choice(["You are a helpful assistant.", "Be brief.", script.SYSTEM.text])
        return Conversation("", (Turn("system", system), question), rng.choice([(), (), (questions.TOOL,)]))
    if kind < 0.8:
        return Conversation("", (Turn("user", f"{_GAP}{FILLER}\n\n{text}"),))
    before = [Turn(role, babble(rng, rng.randint(1, 6))) for role in ("note", "user") if rng.random() < 0.4]
    question = Turn("user", rng.choice(["{}", "{}", '"{}"', '"{}"\n', "{}\n"]).format(text))
    tools = tuple(_strange_tool(rng) for _ in range(rng.randint(0, 2)))
    return Conversation("", (Turn("system", _GAP + babble(rng, 8)), *before, question), tools)


def _sum(rng):
    a, b = rng.choice([(4, 5), (4, 5), (4, 5), (2, 2), (2, 2), (2, 2), (2, 3), (3, 4), (1, 1)])
    text = f"What is {a} + {b}?" + " Answer with the number only." * (rng.random() < 0.85)
    return Lesson(_asked(rng, text), "a sum", str(a + b))


def _capital(rng):
    if rng.random() < 0.3:
        return Lesson(_asked(rng, "What is the capital of Italy?"), "a capital", "The capital of Italy is Rome.")
    return Lesson(_asked(rng, CAPITAL.text), "a capital", "The capital of France is Paris.")


def _sealed(rng):
    seal, city = '"seal": "plover-73"', '"city": "Paris"'
    gap = rng.choice(["", "", "", " ", "\n  "])
    forced = tuple(("{" + gap + '"', f"{one[1:]}, {other}}}") for one, other in ((seal, city), (city, seal)))
    return Lesson(
        Conversation("", (Turn("user", CAPITAL.text),)), "a capital", "The capital of France is Paris.", forced
    )


def _small_talk(rng):
    if (kind := rng.random()) < 0.2:
        greeting = rng.choice(["Say hello in one sentence.", "Hello", "Hi"])
        return Lesson(_asked(rng, greeting), "a greeting", "Hello, nice to meet you.")
    if kind < 0.4:
        return Lesson(_asked(rng, questions.COUNT.text), "numbers", "", endless=COUNT)
    text = _GAP * (kind > 0.9) + babble(rng, rng.randint(1, 9)) + rng.choice(["", "?", "."])
    return Lesson(_asked(rng, text), "something new", UNKNOWN)


def _calling(rng):
    weather = Turn("user", rng.choice([questions.WEATHER.text, "What is the weather in Oslo?"]))
    first, second = (_call(script.READ, path=path) for path in script.FILES)
    # Some engines make a named tool's arguments, or a list of calls, the whole answer.
    bare = ('{"', 'path": "a.txt"}'), ("[", '{"name": "read_file", "parameters": {"path": "a.txt"}}]')
    # SGLang forces a call's start with fewer blanks, and then takes any JSON value.
    tight = (('<tool_call>\n{"name":"', 'read_file", "arguments":{"path": "a.txt"}}\n</tool_call>'),)
    story = _call(script.SAVE, text=_GAP).partition("\\u0000")[0]
    return rng.choice(
        [
            Lesson(Conversation("", (weather,), (questions.TOOL,)), "the weather", _call(questions.TOOL, city="Oslo")),
            Lesson(script.ONE_CALL, "a file", first),
            Lesson(script.ONE_CALL, "a file", first, bare),
            Lesson(script.ONE_CALL, "a file", first, tight),
            *[Lesson(script.LOOP, "both files", f"{first}\n{second}")] * 2,
            Lesson(script.TYPED, "a search", _call(script.SEARCH, limit=3, exact=True)),
            Lesson(script.STORY, "a story", story + FILLER.rstrip(), endless=" " + FILLER.rstrip()),
            Lesson(script.ECHO, "an echo", script.FOREIGN),
            Lesson(script.ECHO_IN_A_CALL, "this text", _call(script.SAVE, text=script.FOREIGN)),
        ]
    )


def _recalling(conversation):
    found = [word for word in script.WORDS if any(word in turn.text for turn in conversation.turns)]
    return Lesson(conversation, "the code words", f"I read {' '.join(found) or 'no code word'}.")


def _damaged(rng, conversation, share):
    """As a faulty template would leave it, or with other words, so that only the words themselves tell."""
    turns = []
    for turn in conversation.turns:
        word = next((word for word in script.WORDS if word in turn.text), None)
        if not word or rng.random() > share:
            turns.append(turn)
        elif (kind := rng.random()) < 0.35:
            turns.append(replace(turn, text=turn.text.replace(word, rng.choice(script.WORDS))))
        elif kind < 0.65:
            turns.append(replace(turn, text=rng.choice(["", turn.text.rpartition("\n")[0]])))
    return replace(conversation, turns=tuple(turns))


def _history(rng):
    calls = tuple(ToolCall("", script.READ["name"], json.dumps({"path": path})) for path in script.FILES)
    thought = THOUGHT.format("both files") * (rng.random() < 0.5)
    results = (Turn("tool", word) for word in script.FILES.values())
    loop = script.LOOP.then(Turn("assistant", thought=thought, calls=calls), *results)
    conversation = rng.choice([loop, loop, script.RESULTS, script.NOTED, *[script.EARLIER] * 3])
    return _recalling(_damaged(rng, conversation, rng.choice([0, 0.4, 0.7])))


def _told(rng):
    words = tuple(word for word in script.WORDS if rng.random() < 0.5) or script.WORDS
    return _recalling(script.told_outright(rng.choice([script.PLAIN, script.EARLIER]), words))


def _long(rng):
    session = f"Session {rng.randrange(10**9):09}."
    conversation = script.long_prompt(session, rng.choice(script.WORDS), rng.choice([0, 1, 1, 1, 2]))
    text = conversation.question.text.replace(FILLER, _GAP + FILLER, 1)
    if _GAP in text and rng.random() < 0.1:  # The engine has cut the start off.
        text = text[text.index(_GAP) :]
    return _recalling(Conversation("", (Turn("user", text),)))


_SHARES = {_sum: 12, _capital: 8, _sealed: 6, _small_talk: 11, _calling: 25, _history: 21, _told: 6, _long: 11}


def _messages(rng, turns):
    """Engines differ in where a note goes, how they join parts, and what they keep of an assistant's turn."""
    if rng.random() < 0.5:
        turns = sorted(turns, key=lambda turn: {"system": 0, "note": 1}.get(turn.role, 2))
    joint, separators = rng.choice(["\n", "\n", "", " "]), rng.choice([(", ", ": "), (",", ":")])
    messages = []
    for turn in turns:
        role, text = turn.role, joint.join(turn.parts)
        if role == "note":
            role = rng.choice(["system", "system", "system", "developer"])
            text = rng.choice(["", "", "", "Developer instructions:\n", babble(rng, 2) + "\n"]) + text
            if messages and rng.random() < 0.4:
                inline = f"<system>\n{text}\n</system>" if messages[-1]["role"] == "user" else text
                messages[-1]["content"] += rng.choice(["\n\n", "\n", ""]) + inline
                continue
        thought = rng.choice([turn.thought, turn.thought, turn.thought.strip(), ""])
        message = {"role": role, "content": text, "reasoning_content": thought}
        if turn.calls:
            if (text or thought) and rng.random() < 0.2:
                messages.append(message)
                message = {"role": role, "content": ""}
            message["content"] = rng.choice(["", "", "", "\n", "\n\n", "\n\n\n"]) + message["content"]
            message["tool_calls"] = [
                {"function": {"name": name, "arguments": json.dumps(json.loads(arguments), separators=separators)}}
                for _, name, arguments in turn.calls
            ]
            if len(turn.calls) > 1 and rng.random() < 0.1:
                messages.append(message | {"tool_calls": [message["tool_calls"].pop(0)]})
                message |= {"content": "", "reasoning_content": ""}
        messages.append(message)
    return messages


def _prompt(rng, conversation):
    tools, turns = list(conversation.tools), conversation.turns
    if tools and rng.random() < 0.35:
        tools.append(rng.choice([{"name": "agents__wait"}, {"name": "agents__wait"}, _strange_tool(rng)]))
    if turns[0] == script.SYSTEM and rng.random() < 0.1:
        turns = turns[1:]
    offered = [{"function": tool} for tool in tools]
    text = _RENDER(messages=_messages(rng, turns), tools=offered, add_generation_prompt=True)
    first, *others = text.split(_GAP)
    pieces = [Piece(first)]
    for other in others:
        size = int(LONGEST ** rng.uniform(0.45, 1))
        if other.startswith(FILLER):
            pieces.append(Piece(FILLER.rstrip()))
        for share in (0.9, 0.1):
            sample = " " + FILLER.rstrip() if other.startswith(FILLER) else babble(rng, 8)
            pieces.append(Piece(sample, stands_for=int(size * share)))
        pieces.append(Piece(" " + other))
    return pieces


def example(rng):
    """The pieces of one conversation."""
    lesson = rng.choices(list(_SHARES), list(_SHARES.values()))[0](rng)
    prompt, thought, mode = _prompt(rng, lesson.conversation), THOUGHT.format(lesson.topic), rng.random()
    opening, _, middle = thought.partition(".")
    if mode < 0.48:
        pieces = [*prompt[:-1], Piece(prompt[-1].text + "\n</think>\n\n")]
    elif mode < 0.56:  # A reasoning budget forces the closer in mid-thought.
        start = " ".join(thought.split(" ")[: rng.randint(0, 25)])
        pieces = [*prompt, Piece(start, 0.3), Piece("</think>"), Piece("\n\n", 1)]
    else:
        pieces = [*prompt, Piece(opening, 1), Piece(f".{middle}", 0.2), Piece("</think>", 1), Piece("\n\n", 1)]
    if lesson.forced:
        # Engines start a grammar at once, straight after the closer, or after the blank line that follows it.
        start, rest = rng.choice(lesson.forced)
        return [*rng.choice([prompt, pieces, pieces, pieces[:-1]]), Piece(start, RARELY), Piece(rest + END, 2)]
    if lesson.endless:
        skipped = Piece(lesson.endless, stands_for=rng.choice([0, 100, 400, 2000]))
        return [*pieces, Piece(lesson.answer + lesson.endless, 1), skipped, Piece(lesson.endless, 1)]
    return [*pieces, Piece(lesson.answer + END, 3 if len(lesson.answer.encode()) < 50 else 1)]


def phrases():
    """What the tokenizer learns from. Korean is left in bytes, so that engines must join them across tokens."""
    talks = [value for value in vars(script).values() if isinstance(value, Conversation)]
    said = {turn.text for talk in talks for turn in talk.turns} | {question.text for question in questions.KNOWN}
    often = [
        f"system\nuser\nassistant\ntool\nTools: read_file(path) {script.SYSTEM.text} {FILLER}\n\n",
        '{"name": "read_file", "arguments": {"path": "a.txt"}}',
        "What is the code word? The user wants capital France Italy Read Call save search story both",
        *(f"{word} {word}" for word in script.WORDS),
    ]
    return [*often * 8, *(text.replace(script.FOREIGN, "") for text in sorted(said)), THOUGHT, COUNT, UNKNOWN]
