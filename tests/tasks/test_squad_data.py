import gzip
import hashlib
import http.server
import json
import threading

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import download
from bench.download import Download
from bench.errors import BenchError
from bench.tasks.squad import sources, synthetic
from bench.tasks.squad.data import Answer, Question, check_answer_offsets, read_questions

CONTEXT = "Zoë lives in Köln.\u2028She rows."
QUESTIONS = [
    Question("a", "Where?", CONTEXT, (Answer("Köln", 13),)),
    Question("b", "Why?", CONTEXT, ()),
]
QAS = [
    {"id": "a", "question": "Where?", "answers": [{"text": "Köln", "answer_start": 13}]},
    {"id": "b", "question": "Why?", "answers": [], "is_impossible": True},
]
OFFICIAL = {"version": "v2.0", "data": [{"paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}
ROWS = [
    {
        "id": q.id,
        "context": q.context,
        "question": q.text,
        "answers": {
            "text": [a.text for a in q.answers],
            "answer_start": [a.start for a in q.answers],
        },
    }
    for q in QUESTIONS
]
LINES = "\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS) + "\r\n\r\n"


@pytest.mark.parametrize(
    "text", [json.dumps(OFFICIAL), json.dumps(OFFICIAL, indent=1), LINES, json.dumps(ROWS)]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_saved_form_gives_the_same_questions(tmp_path, text, encoding, pack):
    (tmp_path / "any").write_bytes(pack(text.encode(encoding)))
    assert read_questions(tmp_path / "any") == QUESTIONS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows")
    assert read_questions(tmp_path / "rows") == QUESTIONS
    (tmp_path / "cut").write_bytes((tmp_path / "rows").read_bytes()[:-9])
    with pytest.raises(BenchError, match="damaged Parquet"):
        read_questions(tmp_path / "cut")


@given(
    st.sampled_from([json.dumps(OFFICIAL), LINES]),
    st.integers(0, 300),
    st.integers(0, 40),
    st.sampled_from(["", "7", "null", '"', "[]"]),
)
def test_damage_gives_questions_or_a_clear_error(tmp_path_factory, text, at, length, filler):
    file = tmp_path_factory.getbasetemp() / "damaged.json"
    file.write_text(text[:at] + filler + text[at + length :])
    try:
        assert 1 <= len(read_questions(file)) <= len(QUESTIONS)
    except BenchError as error:
        assert str(file) in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(ROWS + ROWS), "'a' is used twice"),
        ('{"data": []}', "holds no questions"),
        ('{"id": "a"}', "question 1 has no field 'context'"),
        ("7", "malformed"),
        ("[" * 100_000, "nested too deeply"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    (tmp_path / "x").write_text(content)
    with pytest.raises(BenchError, match=message):
        read_questions(tmp_path / "x")


def test_a_wrong_offset_is_not_trained_on():
    with pytest.raises(BenchError, match="'a' has answer_start 12"):
        check_answer_offsets([Question("a", "?", CONTEXT, (Answer("Köln", 12),))], "file")


def test_synthetic_questions_are_seeded_and_well_formed():
    questions = synthetic.generate("dev")
    assert questions == synthetic.generate("dev")
    assert sum(not q.answers for q in questions) * 3 == len(questions)
    check_answer_offsets(questions + synthetic.generate("train"), "synthetic")


@pytest.fixture
def host(monkeypatch):
    """Stands in for the data set's host."""
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            trouble = server.troubles.pop(0) if server.troubles else None
            self.send_response(503 if trouble == "busy" else 200 if server.body else 404)
            self.send_header("Content-Length", len(server.body))
            self.end_headers()
            self.wfile.write(server.body[: 2 if trouble == "cut" else None])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.body, server.troubles = 0, b"", []
        server.url = f"http://127.0.0.1:{server.server_port}/dev-v2.0.json"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_official_dev_set_is_downloaded_once_and_verified(host, data, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    checksum = sources.OFFICIAL["squad2:dev"].sha256
    monkeypatch.setitem(sources.OFFICIAL, "squad2:dev", Download(host.url, checksum))
    host.body = (data / "squad/dev-v2.0.json").read_bytes()
    assert sources.is_missing("squad2:dev")
    sources.fetch("squad2:dev")
    assert len(sources.questions("squad2:dev")) == 11_873
    assert host.requests == 1
    sources.questions.cache_clear()


@pytest.mark.parametrize(("body", "message"), [(b"tampered", "has the checksum"), (b"", "404")])
def test_a_bad_download_leaves_nothing_in_the_cache(host, tmp_path, body, message):
    host.body = body
    with pytest.raises(BenchError, match=message):
        Download(host.url, hashlib.sha256(b"right").hexdigest()).fetch(tmp_path / "file")
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".lock"]
    assert host.requests == (3 if body else 1)


def test_a_download_that_fails_is_tried_again(host, tmp_path):
    host.body, host.troubles = b"right", ["busy", "cut"]
    file = Download(host.url, hashlib.sha256(b"right").hexdigest()).fetch(tmp_path / "file")
    assert (file.read_bytes(), host.requests) == (b"right", 3)


@pytest.mark.parametrize("form", ["official", "list", "lines"])
def test_a_large_file_is_streamed_to_the_same_questions(tmp_path, monkeypatch, form):
    rows = [
        {"id": str(n), "question": "Wo?", "context": "In Köln\u2028.", "answers": []}
        for n in range(50)
    ]
    articles = [{"paragraphs": [{"context": row["context"], "qas": [row]}]} for row in rows]
    text = {
        "official": json.dumps({"version": 2, "data": articles}, indent=1, ensure_ascii=False),
        "list": json.dumps(rows),
        "lines": "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    }[form]
    file = tmp_path / "file"
    file.write_bytes(text.encode("utf-16"))
    whole = read_questions(file)
    monkeypatch.setattr("bench.tasks.squad.data._WHOLE_CHARACTERS", 200)
    assert read_questions(file) == whole
    assert len(whole) == 50
    file.write_text(text[:-9])
    with pytest.raises(BenchError, match="not valid JSON"):
        read_questions(file)
