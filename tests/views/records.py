"""Builders for the records that the views are tested on."""

from autopilot.records import Decision, End, Note, Observation, Outcome, Start
from autopilot.views.report import RunReport
from tests.journal.editing import engine_state

EPOCH = 1_700_000_000.0
HOSTILE = "[bold red]x[/nope] \x1b[2J</script><img src=x onerror=alert(1)>"


def start(step=0, decisions=0, **setup):
    engine = engine_state(decisions) if step else None
    return Start(1, "0.1.0", "run", step, EPOCH + step, {"clip_norm": 1.0}, setup, engine)


def step(number, **metrics):
    return Observation("step", number, EPOCH + number, metrics)


def steps(first, last):
    return [step(n, loss=10 / n, lr=0.01, step_time=0.5) for n in range(first, last + 1)]


def evaluation(number, value, **metrics):
    return Observation("eval", number, EPOCH + number, {"val_loss": value, **metrics})


def decision(number, at, detector="nan", actions=("skip_step",), message="loss is NaN", **rest):
    return Decision(number, at, detector, list(actions), message, **rest)


def summary_of(records):
    run = RunReport()
    for record in records:
        run.add(record)
    return run


def rescued_run():
    """200 steps with a NaN at step 80, rolled back to step 50."""
    diagnosis = {"summary": "fc1.weight holds NaN", "advice": ["check the init"], "module": "fc1"}
    return [
        start(model="MLP", parameters=2410, optimizer="AdamW"),
        *steps(1, 79),
        evaluation(79, 0.5),
        step(80, loss=float("nan"), grad_norm=float("inf")),
        decision(
            1,
            80,
            actions=["rollback", "scale_lr"],
            evidence={"streak": 3, "diagnosis": diagnosis},
            advice=["lower the rate"],
            changes=["rolled back to step 50", "rate x0.5"],
            restored_step=50,
        ),
        *steps(81, 150),
        Outcome(1, 150, "recovered", "the loss is back"),
        Note("warning", 150, EPOCH + 150, "the disk is nearly full"),
        evaluation(150, 0.25, accuracy=0.875),
        *steps(151, 200),
        evaluation(200, 0.3),
        End(200, EPOCH + 200, "finished"),
    ]


def streak(first_id, first_step, skips, rollback=True):
    """A fault on step after step, which is skipped and in the end rolled back or over."""
    records = []
    for n in range(skips + rollback):
        number, at = first_id + n, first_step + n
        if n:
            records.append(Outcome(number - 1, at, "recurred", "loss is NaN"))
        back = {"actions": ["rollback"], "restored_step": first_step - 5} if n == skips else {}
        records.append(decision(number, at, message=f"NaN number {number}", **back))
    return [*records, Outcome(number, at + 50, "recovered", "fine")]


def hostile_run():
    return [
        start(model=HOSTILE),
        step(1, **{"loss": 1.0, HOSTILE: 2.0}),
        Observation("eval", 1, EPOCH, {HOSTILE: 3.0}),
        decision(
            1,
            1,
            detector=HOSTILE,
            actions=[HOSTILE],
            message=HOSTILE + " \udc80",
            evidence={HOSTILE: HOSTILE, "diagnosis": {"summary": HOSTILE, "advice": [HOSTILE]}},
        ),
        Outcome(1, 1, "worse", HOSTILE),
        Note("warning", 1, EPOCH, "cannot reach https://me:hunter2@example.invalid/"),
        End(1, EPOCH + 1, "failed", HOSTILE),
    ]
