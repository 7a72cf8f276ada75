"""Files as people save them."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.config.recipe import Recipe
from orchestrator.errors import Refusal
from tests.config.support import BASE, loaded, recipe, refusal

CLEAN = BASE + "port: 9000\nargs:\n  tensor-parallel-size: 2\n  seed: 7\nready:\n  timeout: 20m\n"
SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "document markers": f"---\n{CLEAN}...\n---\n",
    "quoted numbers": CLEAN.replace("9000", '"9000"').replace(": 2\n", ": '2'\n").replace(": 1\n", ': "1"\n'),
    "underscores": CLEAN.replace("tensor-parallel-size", "tensor_parallel_size"),
    "dashes": CLEAN.replace("tensor-", "--tensor-"),
    "seconds": CLEAN.replace("20m", "1200"),
    "words": CLEAN.replace("20m", "20 min"),
    "empty values": CLEAN + "env:\nmods:\ndescription:\nrevision: null\nray: null\n",
    "merge": "shared: &s {tensor-parallel-size: 2, seed: 1}\n" + CLEAN.replace("tensor-parallel-size: 2", "<<: *s"),
    "scalar anchor": "x-port: &p 9000\n" + CLEAN.replace("\nport: 9000", "\nport: *p"),
    "short container": CLEAN.replace("{image: engine}", "engine"),
    "letter case": CLEAN.replace("vllm", "vLLM"),
    "dashed key": CLEAN + "hang-after: 10m\n",
}


@pytest.mark.parametrize("form", SAME)
def test_another_spelling_gives_the_same_recipe(form):
    assert loaded(SAME[form]).recipe == loaded(CLEAN).recipe


@pytest.mark.parametrize(
    ("extra", "line", "cause"),
    [
        ("args:\n\tseed: 1\n", 6, "tab"),
        ("args:\n  dtype: “auto”\n", 6, "curly"),
        ("args:\n  x: {“a”: 1}\n", 6, "curly"),
        ("args:\n\u00a0\u00a0seed: 1\n", 6, "non-breaking"),
        ("args:\n  \u2013\u2013seed: 1\n", 6, "plain dashes"),
        ("args:\n  x: {a:1}\n", 6, "space after"),
        ("port: 1\nport: 2\n", 6, "duplicate key; it is already set at r.yaml:5"),
        ("args:\n  a_b: 1\n  --a-b: 2\n", 7, "duplicate"),
        ("args:\n  -tp: 1\n  tensor-parallel-size: 1\n", 7, "duplicate"),
        ("\nprot: 1\n", 6, "Did you mean `port`?"),
        ("ready:\n  timout: 1m\n", 6, "Did you mean `timeout`?"),
        ("max-model-len: 1\n", 5, "under `args`"),
        ("ready:\n  timeout: soon\n", 6, "such as 90s"),
        ("hang_after: inf\n", 5, "duration"),
        ("port: 70000\n", 5, "65535"),
        ("args:\n  max-model-len:\n", 6, "empty value"),
        ("args:\n  - --seed 1\n", 5, "a map"),
        ('env:\n  A: "x\\0"\n', 6, "NUL"),
        ("env:\n  A: x\0\n", 6, "NUL"),
        ("env:\n  A: !!python/name:os.system x\n", 6, "tag"),
        ("args: &a {x: *a}\n", 5, "anchor"),
        ("---\nport: 1\n", 6, "second YAML document"),
        ("args: " + "[" * 5000, 5, "32 levels"),
        ("x-0: &a0 [a]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 20)), 10, "limit"),
        ("x-0: &a0 [a]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99)), 35, "32 levels"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_names_the_line_and_the_cause(extra, line, cause):
    said = refusal(loaded, (BASE + extra).encode())
    assert said.startswith(f"r.yaml:{line}: ")
    assert cause in said


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"- a\n", "not a map"),
        (f"```yaml\n{BASE}```\n".encode(), "Markdown"),
        (b"version: 1\nnodes: [{name: a}]\n", "an inventory"),
        (BASE.encode() + "description: café".encode("cp1252"), "r.yaml:5: This is not UTF-8"),
        (b"#" * 2**20 + b"\n", "1 MiB"),
        (b"version: 2\nnew_key: 1\n", "Upgrade"),
        (BASE.removeprefix("version: 1\n").replace("{image: engine}", "x").encode(), "Add `version: 1`"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_is_no_recipe(content, cause):
    assert cause in refusal(loaded, content)


def test_values_keep_their_text_and_maps_get_types():
    result = recipe("""
        args:
          a: off
          b: 26.10
          c: 22:22
          d: true
          e: "true"
          f: false
          enable-g:
          h: [1, 0.50, true]
          i: {j: off, k: 1.50, l: "2", m: null, n: [1e3, true, 010]}
          o: [{p: 1}]
          a_b.c_d: 007
        env: {A: true, B: 1.10, C: , D: null}
        ready: {thinking: on, sampling: {min_p: 0.1}}
    """)
    assert result.args == {
        "a": "off",
        "b": "26.10",
        "c": "22:22",
        "d": True,
        "e": "true",
        "f": False,
        "enable-g": True,
        "h": ["1", "0.50", "true"],
        "i": {"j": "off", "k": 1.5, "l": "2", "m": None, "n": [1000.0, True, 10]},
        "o": [{"p": 1}],
        "a-b.c_d": "007",
    }
    assert result.env == {"A": "true", "B": "1.10", "C": "", "D": "null"}
    assert (result.ready.thinking, result.ready.sampling) == ("on", {"min_p": 0.1})
    assert Recipe.model_validate_json(result.model_dump_json()) == result


def test_an_anchor_shared_by_flags_and_variables_is_spelled_for_each():
    result = recipe("args: &both {a_b: 1}\nenv: *both\n")
    assert (result.args, result.env) == ({"a-b": "1"}, {"a_b": "1"})


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")))
def test_any_quoted_text_is_kept(text):
    quoted = '"' + "".join(f"\\U{ord(character):08x}" for character in text) + '"'
    result = recipe(f"args:\n  a: {quoted}\n  b: {{c: {quoted}}}\nenv:\n  A: {quoted}\n")
    assert (result.args, result.env) == ({"a": text, "b": {"c": text}}, {"A": text})


ANY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.sampled_from(["vllm", "1", "a/b", "/x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["args", "gpus", "image", "a"]), inner),
    max_leaves=5,
)


@given(st.sampled_from(list(Recipe.model_fields)), ANY)
def test_any_value_under_any_key_is_read_or_refused(key, value):
    document = {"version": 1, "engine": "sglang", "model": "a/b", "container": "x", key: value}
    with contextlib.suppress(Refusal):
        result = loaded(json.dumps(document)).recipe
        assert Recipe.model_validate_json(result.model_dump_json()) == result


@given(st.integers(0, len(CLEAN)), st.text("\t\n :-[]{}&*!|>'\"#%@,?<\\\u00a0\u2028a", max_size=6) | st.binary())
def test_damage_anywhere_is_read_or_refused_with_a_place(at, junk):
    try:
        loaded(CLEAN[:at].encode() + (junk if isinstance(junk, bytes) else junk.encode()) + CLEAN[at:].encode())
    except Refusal as error:
        assert error.message.startswith("r.yaml:")
