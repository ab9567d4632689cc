"""Records a folder of sample runs with the installed release. It never overwrites one.

    python -m tests.compat.record_samples tests/compat/samples/VERSION

Each sample's `expected.json` holds what that release did when it resumed the sample: `soon` after
five more steps, and `later` after a hundred.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import autopilot
from tests.compat import jobs

_NOT_KEPT = shutil.ignore_patterns(".lock", ".*.lock", ".alive", "mlflow.db*", "mlruns", "wandb")


def _relative_paths():
    """Stored states name the run folder, which must not be one of the recording machine's."""
    resolve = Path.resolve
    return mock.patch.object(
        Path,
        "resolve",
        lambda path, *a, **k: path if path == Path("run") else resolve(path, *a, **k),
    )


def _one_rank(*args):
    with _relative_paths():
        jobs._one_rank(*args)


@contextlib.contextmanager
def _in_copy_of(sample):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if sample:
            shutil.copytree(sample, ".", dirs_exist_ok=True)
        yield


def _record(sample, start, resume, checkpoint_step):
    with _in_copy_of(None), _relative_paths():
        start()
        for file in Path().glob("run/trackers.json"):
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
        shutil.copytree(".", sample, ignore=_NOT_KEPT)
    expected = {}
    for name, more in (("soon", 5), ("later", 100)) if resume else ():
        with _in_copy_of(sample):
            expected[name] = resume(checkpoint_step + more)
            if name == "later":
                del expected[name]["last_evidence"]
    if expected:
        (sample / "expected.json").write_text(json.dumps(expected))


def record(folder):
    from tests.compat import trainer_jobs

    folder.mkdir(parents=True)
    autopilot.register(jobs.SampleCounter)
    for name, job in jobs.JOBS.items():
        run = partial(jobs.run_on_two_ranks, name, entry=_one_rank) if job.sharded else job.run
        _record(folder / name, partial(run, job.stored), name != "trackers" and run, job.stored)
    for name, run in trainer_jobs.TRAINERS.items():
        start = partial(run, trainer_jobs.STORED, resume=False)
        _record(folder / name, start, run, trainer_jobs.SAVED_AT)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
