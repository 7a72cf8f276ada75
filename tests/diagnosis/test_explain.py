import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from orchestrator.cli.app import app
from orchestrator.diagnosis.reader import CHUNK, read_lines
from orchestrator.errors import Refusal
from tests.diagnosis.logs import CORE, LOADING, NO_KERNEL, PEER_GONE, SERVING, crash, findings, prefixed, traceback


def explain(*words, stdin=None):
    return CliRunner().invoke(app, ["explain", *map(str, words)], input=stdin)


def test_a_cause_in_a_gzipped_file_beats_its_echo_on_stdin(tmp_path):
    worker = tmp_path / "worker.log.gz"
    worker.write_bytes(gzip.compress(crash(NO_KERNEL).encode()))
    result = explain("-", worker, "--json", stdin=crash(PEER_GONE))
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["format"], printed["verdict"]) == (1, 1, "failed")
    assert [(one["code"], one["node"], one["evidence"]) for one in printed["findings"]] == [
        ("kernel_unsupported", str(worker), CORE + NO_KERNEL)
    ]


@pytest.mark.parametrize(
    ("log", "said"), [(SERVING, "No failure shows"), (LOADING, "loading weights 2/2 shards"), ("", "nothing to read")]
)
def test_no_failure_exits_0(log, said):
    result = explain("-", stdin=log)
    assert result.exit_code == 0 and said in result.stdout


def test_a_log_cannot_drive_the_terminal():
    result = explain("-", stdin=crash("ValueError: \x1b]0;title\x07 [bold]odd"))
    assert result.exit_code == 1 and "\x1b" not in result.stdout and "[bold]odd" in result.stdout


@pytest.mark.parametrize(
    "content", [None, "folder", gzip.compress(SERVING.encode())[:-30], b"\x1f\x8bjunk" * 9, b"PK\x03\x04"]
)
def test_an_unreadable_log_exits_2_and_is_named(tmp_path, content):
    path = tmp_path / "bad.log"
    if content:
        path.mkdir() if content == "folder" else path.write_bytes(content)
    result = explain(path, "--json")
    assert result.exit_code == 2 and "bad.log" in result.stderr
    assert json.loads(result.stdout)["findings"][0]["code"] == "unreadable_log"


def test_evidence_is_whole_even_across_a_chunk():
    line = "ValueError: Following weights were not initialized from checkpoint: " + "'é.weight', " * 50_000
    assert findings("." * (CHUNK - 99) + f"\n{line}\nthe end\n")[0].evidence == line


@pytest.mark.parametrize(
    "filler",
    [
        lambda: b"x" * 24 * CHUNK + b" ",
        lambda: b"\0" * 24 * CHUNK,
        lambda: "".join(prefixed(f"(pid={n}) ", f"Odd{n}Error: " + "x" * 9000) for n in range(2500)).encode(),
    ],
    ids=["one line", "nul bytes", "many errors"],
)
def test_memory_does_not_grow_with_the_log(filler):
    log = gzip.compress(filler() + NO_KERNEL.encode(), 1)
    tracemalloc.start()
    try:
        assert findings(log)[0].code == "kernel_unsupported"
        assert tracemalloc.get_traced_memory()[1] < 16 * CHUNK
    finally:
        tracemalloc.stop()


def test_a_flood_of_later_errors_does_not_displace_the_first():
    flood = "".join(prefixed(f"(pid={n}) ", traceback(f"Odd{n}Error: later")) for n in range(200))
    assert findings(crash("KeyError: 'first'") + flood)[0].evidence.endswith("'first'")


@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b'{"log": ', b"{" + b'"a":[' * 2000]), st.binary(max_size=300))
def test_any_bytes_are_read_or_refused(start, rest):
    try:
        lines = list(read_lines(io.BytesIO(start + rest), "log"))
    except Refusal as refusal:
        assert refusal.code == "unreadable_log"
    else:
        assert not any(set(line) & set("\r\n\0") for line in lines)
