"""Reads the recorded metrics of a run, whichever trainer wrote them, and looks for faults.

`history` picks the reader for a source: `csv_files`, `json_files`, `console_logs` or `stores`.
`columns` keeps the rows that it yields and decides which column is the loss, `steps` puts them in
step order, and `findings` runs the detectors over them.
"""
