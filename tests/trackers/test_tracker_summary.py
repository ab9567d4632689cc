from markdown_it import MarkdownIt

from autopilot.records import End, Outcome
from autopilot.trackers.mlflow import merge_description
from autopilot.trackers.summary import TrackerSummary, escape_markdown
from tests.views.records import (
    decision,
    evaluation,
    hostile_run,
    rescued_run,
    start,
    streak,
    summary_of,
)


def summarised(records):
    summary = TrackerSummary()
    for record in records:
        summary.add(record)
    return summary


def test_trackers_give_the_terminals_verdict_and_advice():
    summary = summarised(rescued_run())
    assert summary.verdict() == summary_of(rescued_run()).verdict()
    assert summary.markdown({"Report": "#r"}, 3500).splitlines() == [
        "Recovered. The model holds the weights of step 200, with val_loss 0.3. Finished after 200 "
        "steps, with 1 intervention. Autopilot repaired what it found (nan). [Report](#r)",
        "",
        "**What happened**",
        "",
        "- Step 80, nan: loss is NaN. fc1.weight holds NaN. Autopilot rolled back to step 50 and "
        "rate x0.5. The run recovered.",
        "",
        "**Next time**",
        "",
        "- check the init",
        "- lower the rate",
    ]


def test_the_table_drops_guesses_that_the_diagnosis_has_settled():
    found = {"summary": "The input held NaN.", "advice": ["Mend the data."], "source": "input"}
    one = decision(1, 5, evidence={"diagnosis": found}, advice=["Lower the rate."])
    assert summarised([one]).table()[0][-1] == "Mend the data."


def test_a_flood_of_decisions_is_counted_but_not_held():
    summary = summarised(
        decision(n, n, f"d{n % 9}", message="Long 0.125 " * 99) for n in range(2000)
    )
    text = summary.markdown({}, 3500)
    assert len(text) <= 3500 and "2,000 interventions" in text
    assert text.endswith("more, in the report") and len(summary.table()) == 500
    assert text.count("Long 0") == text.count("Long 0.125")  # no cut falls inside a number


def test_an_episode_keeps_a_row_for_each_decision():
    stop = [decision(4, 200, actions=["stop"]), Outcome(4, 200, "no_effect", "stopped the run")]
    summary = summarised([*streak(1, 10, 2), *stop, End(200, 0, "stopped")])
    assert [row[3] for row in summary.table()] == ["persisted", "persisted", "recovered", ""]


def test_a_resume_takes_back_what_followed_its_checkpoint():
    before = [decision(1, 5), decision(2, 40), Outcome(1, 55, "worse", ""), decision(3, 70)]
    after = [start(40, decisions=1), decision(2, 40), Outcome(2, 90, "recovered", "")]
    summary = summarised([*before, *after])
    assert (summary.verdict().interventions, summary.counts["interventions"]) == (2, 3)
    assert [row[3] for row in summary.table()] == ["", "superseded by a resume", "recovered"]


def test_the_users_words_stay_text_in_markdown():
    text = "<b>x</b> ![a](http://127.0.0.1/a) **b** _c_ `d` ~~e~~ &lt; --> val_loss"
    tokens = MarkdownIt().parse(escape_markdown(f"{text}\n\n# f"))
    (inline,) = [token for token in tokens if token.type == "inline"]
    assert [(part.type, part.content) for part in inline.children] == [("text", f"{text} # f")]
    assert "val_loss" in escape_markdown(text)


def test_control_characters_stay_text_in_markdown_and_the_table():
    assert escape_markdown("a\x1b[2J\x00\u202eb").isprintable()
    summary = summarised(hostile_run())
    assert summary.markdown({}, 3500).replace("\n", "").isprintable()
    assert all(str(cell).isprintable() for cell in summary.table()[0])


def test_the_description_keeps_the_users_text_and_replaces_the_first_releases():
    old = "Mine.\n\n<!-- autopilot.begin -->\n\n**autopilot: old**\n\n<!-- autopilot.end --> More."
    once = merge_description(old, 1, lambda limit: "First.")
    twice = merge_description(once, 1, lambda limit: "Second.")
    assert twice == "Mine.\n\nautopilot: Second.\n\n<!-- autopilot.end --> More."


def test_after_a_restore_the_description_says_which_metrics_count():
    records = [start(), evaluation(4, 0.5), evaluation(8, 0.9)]
    assert "final/" not in summarised(records).markdown({}, 3500, "autopilot/")
    records.append(decision(1, 8, "overfitting", ["restore_best", "stop"], restored_step=4))
    assert "autopilot/final/" in summarised(records).markdown({}, 3500, "autopilot/")
