"""Scans a folder of recorded public runs with the default policies, and prints a table.

    python -m benchmarks.curves FOLDER

FOLDER holds index.csv (name, label, onset_step) and normalized/NAME.csv.
"""

import csv
import sys
from pathlib import Path

from autopilot.config.loading import load_config
from autopilot.scan.findings import scan
from autopilot.scan.history import Histories

RIGHT_DETECTOR = {
    "nonfinite": "nan",
    "spike": "loss_spike",
    "diverged": "divergence",
    "overfit": "overfitting",
    "stall": "stall",
}


def main(folder: Path) -> None:
    print("| Run | Label | Fault begins | Interventions | Alerts | First findings | Result |")
    print("|---|---|--:|--:|--:|---|---|")
    with (folder / "index.csv").open() as file:
        runs = list(csv.DictReader(file))
    for run in runs:
        (history,) = Histories(str(folder / "normalized" / f"{run['name']}.csv"))
        result = scan(history.rows(), load_config(None))
        interventions = sum(decision.intervention for decision in result.decisions)
        alerts = len(result.decisions) - interventions
        first: dict[str, int] = {}
        for finding in result.findings:
            if finding.step >= int(run["onset_step"] or 0):
                first.setdefault(finding.detector, finding.step)
        if run["label"] == "healthy":
            verdict = "left alone" if not interventions and alerts <= 1 else "**false alarm**"
        elif run["label"] in RIGHT_DETECTOR:
            verdict = "found" if RIGHT_DETECTOR[run["label"]] in first else "**missed**"
        else:
            verdict = "not scored"
        found = ", ".join(f"{name} at {step}" for name, step in first.items())
        cells = (
            run["name"],
            run["label"],
            run["onset_step"],
            interventions,
            alerts,
            found,
            verdict,
        )
        print("| " + " | ".join(map(str, cells)) + " |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
