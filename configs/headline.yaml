# The four headline remedies. Detectors that are not named here keep their default policies.

tracker: mlflow # MLflow's local store, ./mlflow.db, unless MLFLOW_TRACKING_URI is set

# For a loop with no clip of its own. autopilot can loosen either kind.
clip_norm: 1.0

policies:
  # A NaN or Inf: go back to the last good snapshot and halve the learning rate for good.
  # This is done for every bad batch. The default policy is milder: it skips such a batch.
  - when: nan
    do: [rollback, scale_lr: 0.5]

  # The loss does not fall: double the clip norm, and again for as long as the stall lasts.
  - when: stall
    do: [scale_clip_norm: 2]

  # Validation loss keeps getting worse: put the best weights back and end the run.
  # Needs pilot.observe(val_loss=...).
  - when: overfitting
    do: [restore_best, stop]

  # Out of memory: run the same batch in parts, or recompute the model, for the same update.
  - when: oom
    do: [halve_batch]
