"""The run folder of a script that trained wholly unprotected, so that it too has a verdict."""

import time
import uuid

import autopilot
from autopilot import journal
from autopilot.config.loading import load_config
from autopilot.engine.state import RULES_REVISION
from autopilot.loop import exit_status
from autopilot.records import End, Note, Start, Status
from autopilot.state import run_folder


def record_unprotected_run(run_dir: str | None, notices: dict[str, float]) -> None:
    """Writes a journal with no steps. `notices` has each line that was said, with its time."""
    folder = run_folder.claim(run_dir, resume=False)
    config, began = load_config(None).dump(), min(notices.values())
    error = exit_status.process_error()
    status: Status = "failed" if isinstance(error, Exception) else "finished"
    version, run_id = autopilot.__version__, uuid.uuid4().hex
    writer = journal.Writer(folder / journal.FILE_NAME, on_error=lambda _: None)
    writer.write(Start(journal.FORMAT, version, run_id, 0, began, config, {}, None, RULES_REVISION))
    for line, said_at in notices.items():
        writer.write(Note("warning", 0, said_at, line, unprotected="optimizer"))
    writer.write(End(0, time.time(), status))
    writer.close()
    run_folder.release(folder)
