import hashlib
import json
import pickle
from codecs import BOM_UTF8

import pytest

from sweep.core.errors import UsageError
from sweep.evals import gsm8k
from sweep.plan.plan import make_plan

INSTRUCTION = "End your response with the answer on the last line, formatted as: #### [number]"


def lines(word, count):
    rows = [{"question": f"{word} é{n}?", "answer": f"So.\n#### -{n},000"} for n in range(1, count + 1)]
    return [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows]


TEST, TRAIN = lines("Test", 7), lines("Train", 6)


def questions(protocol="sglang", data=None, **settings):
    return gsm8k.Gsm8k(name="math", protocol=protocol, data=data and str(data), **settings).prepare()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "test.jsonl").write_bytes(b"".join(TEST))
    return tmp_path


@pytest.fixture
def published(source, monkeypatch):
    """The files at the source, which a test may change after their hashes are taken."""
    files = {"/test.jsonl": b"".join(TEST), "/train.jsonl": b"".join(TRAIN)}
    source.respond = lambda path: (200, files[path])
    for name, rows, used in (("test.jsonl", TEST, None), ("train.jsonl", TRAIN, 5)):
        monkeypatch.setitem(gsm8k.PUBLISHED, name, (used, hashlib.sha256(b"".join(rows[:used])).hexdigest()))
    return files


def test_sglang_shows_the_first_five_test_rows_and_scores_them_too(folder):
    shots = "".join(f"Question: Test é{n}?\nAnswer: So.\n#### -{n},000\n\n" for n in range(1, 6))
    first, second = questions("sglang", folder, questions=2)
    assert (first.text, first.expected) == (shots + "Question: Test é1?\nAnswer:", "1000")
    assert second.text == shots + "Question: Test é2?\nAnswer:"


def test_inferencex_shows_training_rows_and_its_instruction(folder):
    (folder / "train.jsonl").write_bytes(b"".join(TRAIN))
    shots = [f"Question: Train é{n}?\n{INSTRUCTION}\nAnswer: So.\n#### -{n},000\n\n" for n in range(1, 6)]
    last = questions("inferencex", folder)[-1]
    assert last.text == "".join(shots) + f"Question: Test é7?\n{INSTRUCTION}\nAnswer:"
    assert last.expected == "-7000"


def test_a_bom_crlf_and_blank_lines_read_as_clean(folder):
    clean = questions(data=folder)
    (folder / "test.jsonl").write_bytes(BOM_UTF8 + b" \n".join(TEST).replace(b"\n", b"\r\n"))
    assert questions(data=folder) == clean


@pytest.mark.parametrize(
    "bad",
    [b"{", b"[]", b'{"question": "?"}', b'{"question": "?", "answer": "4"}', b'{"question": "\xff"}'],
)
def test_a_bad_line_is_named(folder, bad):
    (folder / "test.jsonl").write_bytes(TEST[0] + b"\n" + bad)
    with pytest.raises(UsageError, match=r"test\.jsonl, line 3: .*eval\.math\.data"):
        questions(data=folder)


def test_a_missing_file_is_named(folder):
    with pytest.raises(UsageError, match=r"train\.jsonl.*No such file.*eval\.math\.data"):
        questions("inferencex", folder)


def test_five_shots_need_five_problems(folder):
    (folder / "test.jsonl").write_bytes(b"".join(TEST[:3]))
    with pytest.raises(UsageError, match="has 3 problems, and needs at least 5"):
        questions(data=folder)


def test_gsm8k_needs_a_protocol(conf):
    with pytest.raises(UsageError, match=r"eval\.math\.protocol"):
        make_plan(["+exp=quickstart", "eval=math"], conf(eval__math="kind: gsm8k"))


def test_each_file_is_downloaded_once_and_only_if_needed(source, published):
    assert len(questions("sglang")) == 7
    assert source.requests == ["/test.jsonl"]
    assert questions("inferencex") == questions("inferencex")
    assert source.requests == ["/test.jsonl", "/train.jsonl"]


def test_a_damaged_cache_is_downloaded_again(published, tmp_path):
    whole = questions()
    (tmp_path / "cache/inference-sweep/gsm8k/test.jsonl").write_bytes(b"".join(TEST[:6]))
    assert questions() == whole


@pytest.mark.parametrize("name", ["test.jsonl", "train.jsonl"])
def test_an_altered_download_is_refused_and_not_cached(published, tmp_path, name):
    published[f"/{name}"] = published[f"/{name}"].replace(b"5,000", b"5,001")
    with pytest.raises(UsageError, match=rf"{name} .*SHA-256.*eval\.math\.data"):
        questions("inferencex")
    assert not list(tmp_path.rglob(name))


@pytest.mark.parametrize(("response", "cause"), [((503, b""), "HTTP 503"), (None, "disconnected")])
def test_a_failed_download_says_why_and_what_to_do(source, response, cause):
    source.respond = lambda path: response
    with pytest.raises(UsageError, match=rf"{cause}.*eval\.math\.data"):
        questions()


def test_the_pinned_hashes_are_those_of_the_published_files(source, reference):
    files = {"/test.jsonl": "test.jsonl", "/train.jsonl": "train_first_100.jsonl"}
    source.respond = lambda path: (200, (reference / files[path]).read_bytes())
    assert len(questions("inferencex")) == 1319


def test_a_simulated_eval_needs_no_data_and_can_travel(source):
    rehearsed = gsm8k.Gsm8k(name="math", protocol="inferencex").rehearsed()
    prepared = rehearsed, rehearsed.prepare()
    assert len(prepared[1]) == 8
    assert source.requests == []
    assert pickle.loads(pickle.dumps(prepared)) == prepared
