# For a long job under `torchrun --max-restarts` or Slurm. Pass a fixed run_dir and resume=True.
clip_norm: auto                       # follows the run's own gradient norms
progress: plain
checkpoint: {every_steps: 1000, every_minutes: 20, keep: 3}

detectors:
  hang: {seconds: 900}

policies:
  - when: hang                        # exit, to be started again from the last checkpoint
    do: restart
  - when: memory_growth               # get ahead of a leak
    if: {seconds_left: {below: 1800}}
    do: [checkpoint, restart]
  - when: memory_growth
    do: alert
