"""The real SDKs, never retrying, on all three routes, streamed and whole.

`python -m tests.gateway.clients URL MODEL` keeps all six busy until its input ends, and prints each result.
"""

import json
import os
import sys
import threading
from contextlib import contextmanager

import anthropic
import openai

QUESTION = "What is the capital of France?"


def ways_to_ask(url, model, key="none", timeout=600, **extra):
    options = {"api_key": key, "max_retries": 0, "timeout": timeout}
    theirs, others = openai.OpenAI(base_url=f"{url}/v1", **options), anthropic.Anthropic(base_url=url, **options)
    chat = {"model": model, "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 300, "extra_body": extra}
    response = {"model": model, "input": QUESTION, "max_output_tokens": 300, "extra_body": extra}

    def text_of(message):
        return "".join(block.text for block in message.content if block.type == "text")

    def chat_stream():
        with theirs.chat.completions.stream(**chat) as stream:
            return stream.get_final_completion().choices[0].message.content

    def messages_stream():
        with others.messages.stream(**chat) as stream:
            return text_of(stream.get_final_message())

    def responses_stream():
        events = list(theirs.responses.create(**response, stream=True))
        assert events[-1].type == "response.completed"
        return "".join(event.delta for event in events if event.type == "response.output_text.delta")

    return {
        "chat": lambda: theirs.chat.completions.create(**chat).choices[0].message.content,
        "chat stream": chat_stream,
        "messages": lambda: text_of(others.messages.create(**chat)),
        "messages stream": messages_stream,
        "responses": lambda: theirs.responses.create(**response).output_text,
        "responses stream": responses_stream,
    }


def outcome(ask):
    try:
        return ask()
    except Exception as error:  # noqa: BLE001 - whatever a client's program would die of.
        return f"FAILED {type(error).__name__}: {error}"


@contextmanager
def asking(ways, heard, pause):
    """Calls `heard(way, result)` for each request, until the block ends and the last ones are answered."""
    over = threading.Event()

    def keep_asking(way):
        while not over.is_set():
            heard(way, outcome(ways[way]))
            over.wait(pause)

    threads = [threading.Thread(target=keep_asking, args=(way,), daemon=True) for way in ways]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
    for thread in threads:
        thread.join()


def _print(*result):
    os.write(1, json.dumps(result).encode() + b"\n")


if __name__ == "__main__":
    with asking(ways_to_ask(*sys.argv[1:3], os.environ["KEY"]), _print, pause=1):
        sys.stdin.read()
