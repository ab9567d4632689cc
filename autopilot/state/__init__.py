"""The state that training changes: its snapshots, its checkpoints and the files of weights."""
