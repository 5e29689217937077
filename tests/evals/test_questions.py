import hashlib
import json
import pickle
from codecs import BOM_UTF8

import pytest

from sweep.analysis.verdicts import place_of
from sweep.core.errors import UsageError
from sweep.evals import gsm8k
from sweep.plan.plan import make_plan
from tests.release.cases import planned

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
    for path, content in files.items():
        monkeypatch.setitem(gsm8k.PUBLISHED, path[1:], hashlib.sha256(content).hexdigest())
    return files


def test_sglang_shows_the_first_five_test_rows_and_scores_them_too(folder):
    shots = "".join(f"Question: Test é{n}?\nAnswer: So.\n#### -{n},000\n\n" for n in range(1, 6))
    first, second = questions("sglang", folder, questions=2)
    assert (first.text, first.expected) == (shots + "Question: Test é1?\nAnswer:", "1000")
    assert second.text == shots + "Question: Test é2?\nAnswer:"


@pytest.mark.parametrize(
    ("number", "drawn"), [(1, [6375, 3611, 958, 62, 743]), (2, [7463, 6611, 4770, 287, 5502])]
)
def test_inferencex_sends_the_training_rows_that_lm_eval_draws_as_turns(folder, number, drawn):
    """Real lm-eval drew these rows, counted from 1, from a training split of GSM8K's length."""
    (folder / "train.jsonl").write_bytes(b"".join(lines("Train", 7473)))
    eval = gsm8k.Gsm8k(name="math", protocol="inferencex", data=str(folder), questions=number)
    question, messages = eval.prepare()[-1], []
    for n in drawn:
        messages.append({"role": "user", "content": f"Question: Train é{n}?\n{INSTRUCTION}\nAnswer:"})
        messages.append({"role": "assistant", "content": f"So.\n#### -{n},000"})
    messages.append({"role": "user", "content": f"Question: Test é{number}?\n{INSTRUCTION}\nAnswer:"})
    sampling = {"temperature": 0, "top_p": 1, "seed": 1234, "max_tokens": 5376}
    assert eval.request(question, 9472) == {"messages": messages, "stop": ["</s>", "<|im_end|>"], **sampling}
    assert question.expected == f"-{number}000"
    assert all(message["content"] in question.text for message in messages)


def test_scores_from_one_message_are_neither_resumed_nor_compared():
    """Version 0.1 stored these for the same eval."""
    [eval] = [row for row in planned("evals")["eval"] if row["eval"] == "gsm8k_inferencex"]
    old = eval | {"check_id": "43710b7b3fbbd662", "cell_id": "28b664cce7f8df00", "protocol": "inferencex"}
    assert eval["cell_id"] == old["cell_id"]
    assert eval["check_id"] != old["check_id"] and place_of(eval) != place_of(old)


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


def test_a_cache_of_only_five_training_rows_is_completed(published, tmp_path):
    (cache := tmp_path / "cache/inference-sweep/gsm8k").mkdir(parents=True)
    (cache / "train.jsonl").write_bytes(b"".join(TRAIN[:5]))
    questions("inferencex")
    assert (cache / "train.jsonl").read_bytes() == b"".join(TRAIN)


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


@pytest.mark.parametrize(("protocol", "name"), [("sglang", "test.jsonl"), ("inferencex", "train.jsonl")])
def test_the_pinned_hashes_are_those_of_the_published_files(source, reference, protocol, name):
    if not (reference / name).exists():
        pytest.skip(f"needs the whole of GSM8K's {name}")
    source.respond = lambda path: (200, (reference / path[1:]).read_bytes())
    assert len(questions(protocol)) == 1319


def test_a_simulated_eval_needs_no_data_and_can_travel(source):
    rehearsed = gsm8k.Gsm8k(name="math", protocol="inferencex").rehearsed()
    prepared = rehearsed, rehearsed.prepare()
    assert len(prepared[1]) == 8
    assert source.requests == []
    assert pickle.loads(pickle.dumps(prepared)) == prepared
