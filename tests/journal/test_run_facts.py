import pytest

from autopilot.journal import Writer
from autopilot.journal.codec import decode
from autopilot.journal.io import skim
from autopilot.journal.run_facts import RunFacts
from autopilot.records import End, Observation, Outcome
from tests.views.records import decision, evaluation, start, steps

TRAINED = [start(), *steps(1, 40), evaluation(40, 0.5), *steps(41, 80)]


def facts_of(records):
    facts = RunFacts()
    for record in records:
        facts.add(record)
    return facts


def restore(at, to, number=1, **rest):
    return decision(number, at, actions=["rollback"], restored_step=to, **rest)


# As an earlier release wrote it, with the restore named only in words.
FAILED = decode(
    b'{"type":"observation","kind":"failed","step":80,"time":0,"metrics":{},'
    b'"facts":{"decision":1,"error":"rollback failed (OSError)"}}'
)
LOST = Observation("failed", 81, 0, {}, {"decision": 1, "error": "gone", "lost_snapshots": [60]})
OTHER = Observation("failed", 81, 0, {}, {"decision": 1, "error": "scale_lr failed (KeyError)"})
UNDONE = Outcome(1, 90, "worse", "", restored_step=80)


def test_an_earlier_releases_note_still_names_the_weights_file():
    note = decode(
        b'{"type":"note","topic":"info","step":3,"time":0,'
        b'"message":"the weights that the run ended with are in run/last.pt"}'
    )
    assert facts_of([note]).weights_file == "run/last.pt"


@pytest.mark.parametrize(
    ("later", "weights", "own", "validated"),
    [
        ([], 80, None, 40),
        ([evaluation(80, 0.8)], 80, 0.8, 80),
        ([evaluation(80, 0.8), restore(80, 40)], 40, 0.5, 40),
        ([evaluation(80, 0.8), restore(80, 40), evaluation(80, 0.8)], 40, 0.5, 40),
        ([evaluation(80, 0.8), restore(80, 40, dry_run=True)], 80, 0.8, 80),
        ([evaluation(80, 0.8), restore(80, 40), FAILED], 80, 0.8, 80),
        ([evaluation(80, 0.8), *steps(81, 90), restore(90, 50)], 50, None, 40),
        ([evaluation(80, 0.8), *steps(81, 90), restore(90, 50), *steps(91, 92)], 92, None, 40),
        ([restore(80, 50), evaluation(80, 0.6)], 50, 0.6, 50),
        ([restore(80, 60), LOST], 80, None, 40),
        ([restore(80, 60), LOST, restore(81, 40, number=2)], 40, 0.5, 40),
        ([restore(80, 40), OTHER], 40, 0.5, 40),
        ([restore(80, 0)], 0, None, None),
        ([evaluation(80, 0.8), *steps(81, 82), decision(1, 81), decision(2, 82)], 80, 0.8, 80),
        ([evaluation(80, 0.8), decision(1, 80)], 80, 0.8, 80),
        ([restore(80, 40), *steps(81, 81), decision(2, 81)], 40, 0.5, 40),
        ([evaluation(80, 0.8), *steps(81, 90), restore(81, 40), UNDONE], 80, 0.8, 80),
        ([evaluation(80, 0.8), start(60), *steps(61, 80)], 80, None, 40),
    ],
)
def test_the_final_weights_and_their_own_validation(later, weights, own, validated, tmp_path):
    records = [*TRAINED, *later]
    final = facts_of(records).final_weights()
    assert (final.step, final.metrics.get("val_loss")) == (weights, own)
    assert (final.validation and final.validation.step) == validated

    writer = Writer(tmp_path / "journal", pytest.fail)
    for record in records:
        writer.write(record)
    writer.close()
    assert facts_of(skim(tmp_path / "journal")).final_weights() == final


def test_skimming_names_a_damaged_line_and_leaves_an_unfinished_one(tmp_path):
    writer = Writer(path := tmp_path / "journal", pytest.fail)
    for record in (start(), *steps(1, 3), End(3, 0, "finished")):
        writer.write(record)
    writer.close()
    path.write_bytes(path.read_bytes() + b'damaged\n{"type":"note"')
    damage = []
    assert [record.step for record in skim(path, on_damage=damage.append)] == [0, 3, 3]
    assert len(damage) == 1 and damage[0].startswith("line 6")
