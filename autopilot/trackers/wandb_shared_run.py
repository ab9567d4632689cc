"""Logs into the user's W&B run without moving its step.

A run has a single step, and W&B drops whatever is logged behind it, so a row of autopilot's own
would cost the user their `log(step=...)` calls. Values join the user's open row instead, where
newer ones replace older. Peaks, and whole curves at the end, keep what that would lose.
"""

import math
from typing import Any

from autopilot.trackers.downsampling import Point

PEAKS = ("loss", "grad_norm")
_CURVES = ("loss", "val_loss", "grad_norm", "lr", "interventions")
_CURVE_POINTS = 2000


class SharedRunLogger:
    """Adds autopilot's values to the user's current row, and collects curves for the end."""

    def __init__(self, run: Any, prefix: str) -> None:
        self._run = run
        self._prefix = prefix
        self._row_number: int | None = None
        self._peaks: dict[str, float] = {}
        self._curves: dict[str, list[tuple[int, float]]] = {name: [] for name in _CURVES}

    def log(self, points: list[Point]) -> None:
        if not points:
            return
        number = None if self._run.settings.mode == "shared" else self._run.step
        if number is None or number != self._row_number:
            self._row_number, self._peaks = number, {}
        row: dict[str, float] = {"step": max(point.step for point in points)}
        for name, step, value, _ in points:
            row[name] = value if math.isfinite(value) else math.nan
            if name in PEAKS and math.isfinite(value):
                self._peaks[name] = max(value, self._peaks.get(name, value))
            if name in _CURVES and math.isfinite(value):
                self._remember(self._curves[name], (step, value))
        row |= {f"peak/{name}": value for name, value in self._peaks.items()}
        self._run.log({self._prefix + name: value for name, value in row.items()}, commit=False)

    @staticmethod
    def _remember(curve: list[tuple[int, float]], point: tuple[int, float]) -> None:
        curve.append(point)
        if len(curve) > _CURVE_POINTS:
            width = (curve[-1][0] - curve[0][0]) * 4 // _CURVE_POINTS + 1
            groups: dict[int, list[tuple[int, float]]] = {}
            for step, value in curve:
                groups.setdefault(step // width, []).append((step, value))
            curve[:] = sorted(
                {
                    pick(group, key=lambda p: p[1])
                    for group in groups.values()
                    for pick in (min, max)
                }
            )

    def draw_curves(self) -> None:
        import wandb

        charts = {}
        for name, curve in self._curves.items():
            if curve:
                table = wandb.Table(columns=["step", name], data=[list(point) for point in curve])
                charts[f"{self._prefix}curve/{name}"] = wandb.plot.line(
                    table, "step", name, title=self._prefix + name
                )
        self._run.log(charts, commit=False)
