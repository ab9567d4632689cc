"""`autopilot run --restarts`, which starts a job again when it dies.

`supervisor.py` starts each attempt and `deaths.py` judges how it ended; under torchrun, its agent
does both. Inside an attempt, `lightning.py` and `transformers.py` have a trainer go on from its
newest whole checkpoint. The attempts share `autopilot.attempts.Job`.
"""
