import json
import math
import zlib
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autopilot import journal
from autopilot.journal.codec import decode
from autopilot.records import Decision, End, Note, Observation, Start, to_plain
from autopilot.redact import redact

START = Start(journal.FORMAT, "0", "id", 0, 0.0, {}, {})
START_LINE = {"type": "start", **asdict(START)}
OBSERVATION = {"type": "observation", "kind": "oom", "step": 1, "time": 0, "metrics": {}}
PATH = Path(journal.FILE_NAME)

words = st.text(st.characters(codec="utf-8", exclude_characters="@="), max_size=12)
numbers = st.dictionaries(words, st.floats(), max_size=4)
steps = st.integers(0, 2**40)
records = st.lists(
    st.builds(Observation, st.sampled_from(["step", "eval"]), steps, st.just(1.5), numbers, numbers)
    | st.builds(Decision, steps, steps, words, st.lists(words, max_size=2), words, numbers)
    | st.builds(Note, st.just("info"), steps, st.just(0.0), words),
    max_size=8,
)


def write(written):
    writer = journal.Writer(PATH, pytest.fail)
    for record in written:
        writer.write(record)
    writer.close()


def plain(records):
    return [to_plain(asdict(record)) for record in records]


@given(written=records)
def test_records_come_back_as_written_from_strictly_valid_json(written):
    PATH.unlink(missing_ok=True)
    write([START, *written])
    for line in PATH.read_bytes().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert plain(journal.read(".")) == plain([START, *written])


@given(written=records.filter(len), torn=st.integers(1, 30))
def test_a_torn_last_line_costs_only_itself(written, torn):
    PATH.unlink(missing_ok=True)
    write([START, *written])
    PATH.write_bytes(PATH.read_bytes()[:-torn])
    assert plain(journal.read(".")) == plain([START, *written[:-1]])
    write([End(1, 0.0, "finished")])
    reader = journal.read(".")
    assert plain(reader) == plain([START, *written[:-1], End(1, 0.0, "finished")])
    assert reader.checksums.last_good_line == len(written) + 1 and not reader.checksums.problem


def test_a_decision_is_in_the_file_at_once_with_the_steps_before_it():
    writer = journal.Writer(PATH, pytest.fail)
    writer.write(START)
    writer.write(Observation("step", 1, 0.0, {"loss": math.nan}))
    writer.write(Decision(1, 1, "nan", ["skip_step"], ""))
    assert len(list(journal.read("."))) == 3


@pytest.mark.parametrize(
    "line",
    [
        "garbage",
        "[]",
        '{"type": "what"}',
        '{"type": "observation", "metrics": {"a": "b"}}',
        '{"type": "observation", "kind": [], "step": 1, "time": 0, "metrics": {}}',
        '{"type": "end", "step": "1", "time": 0, "status": "finished"}',
        '{"type": "decision", "id": 1, "step": 1, "detector": "", "actions": null, "message": ""}',
        '{"type": "decision", "id": 1, "step": 1, "detector": "", "actions": [1], "message": ""}',
        '{"type": "end", "step": 1, "time": 1e300, "status": "finished"}',
        '{"type": "end", "step": 1, "time": 0, "status": "over"}',
        json.dumps(OBSERVATION | {"facts": {"rows": "many"}}),
        json.dumps(OBSERVATION | {"step": -1}),
        json.dumps(START_LINE | {"setup": {"trainable": "x"}}),
        json.dumps(START_LINE | {"config": {"policies": [{"when": ["nan"], "do": [5]}]}}),
        json.dumps(START_LINE | {"engine": {"standing": "x"}}),
    ],
)
def test_damage_is_named_by_its_line(line):
    write([START, Note("info", 0, 0.0, "")])
    PATH.write_text(PATH.read_text() + line + "\n")
    with pytest.raises(journal.JournalError, match="line 3"):
        list(journal.read("."))


def test_a_checksum_is_the_crc_of_all_the_bytes_before_it():
    write([START, *(Observation("step", step, 0.0, {"loss": 1.0}) for step in range(1, 600))])
    before, _, last = PATH.read_bytes().rpartition(b',"crc32":"')
    assert last == b'%08x"}\n' % zlib.crc32(before)


def test_a_changed_step_is_placed_between_two_checksums():
    write([START, *(Observation("step", step, 0.0, {"loss": step}) for step in range(1, 600))])
    PATH.write_bytes(PATH.read_bytes().replace(b'"loss":300}', b'"loss":301}'))
    reader = journal.read(".")
    assert len(list(reader)) == 600 and "lines 258 to 513" in reader.checksums.problem


def test_what_a_users_detector_gave_as_words_is_read_as_text():
    write([START, Decision(1, 1, "mine", ["alert"], 5, advice=[["a"]], changes=[None])])
    _, decision = journal.read(".")
    assert (decision.message, decision.advice, decision.changes) == ("5", ["['a']"], ["None"])


def test_values_that_json_writers_refuse_do_not_raise():
    start = Start(journal.FORMAT, "0", "id", 0, 0.0, {}, {"total_steps": 10**30})
    write([start, Observation("step", 1, 0.0, {"caf\udce9": 1.0})])
    start, step = journal.read(".")
    assert (start.setup, step.metrics) == ({"total_steps": 1e30}, {"caf?": 1.0})


def test_words_that_spell_a_number_stay_words():
    facts = {"reason": "NaN", "distance": math.inf}
    write([START, Observation("change", 1, 0.0, {}, facts)])
    _, change = journal.read(".")
    assert change.facts == facts


def test_a_newer_format_asks_for_an_upgrade():
    write([Start(journal.FORMAT + 1, "9", "id", 0, 0.0, {}, {})])
    with pytest.raises(journal.JournalError, match="upgrade"):
        list(journal.read("."))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_reported_once_and_raises_nothing():
    warnings = []
    writer = journal.Writer(Path("/dev/full"), warnings.append)
    for _ in range(3):
        writer.write(START)
    writer.close()
    assert len(warnings) == 1 and "No space left" in warnings[0]


@pytest.mark.parametrize(
    "uri",
    [
        "https://user:hunter2@host/path",
        "postgresql+psycopg://user:hunter2/x@host:5432/db",
        "https://user:a@hunter2@host",
        "https://hunter2@host",
        "https://host/?a=1&access_token=hunter2",
    ],
)
def test_credentials_do_not_reach_the_file(uri):
    write([Start(1, "0", "id", 0, 0.0, {"uri": uri}, {}), End(0, 0.0, "failed", f"at {uri} now")])
    assert "hunter2" not in PATH.read_text() and "host" in redact(uri)


def test_a_fact_that_format_3_renamed_is_read_under_its_new_name():
    line = b'{"type":"observation","kind":"step","step":1,"time":0,"metrics":{},"facts":%s}'
    assert decode(line % b'{"parted":true}').facts == {"replicas_differ": True}
