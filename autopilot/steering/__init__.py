"""Changes a live run from another shell, through files in its run folder.

`parsing` makes a command from what was typed, `mailbox` carries it to the run and the answer back,
and `mlflow_tag` takes commands from a tag on the MLflow run.
"""
