"""The process of `autopilot run --restarts`, which starts the script until it has ended well."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NoReturn

import psutil

from autopilot.attempts import Job
from autopilot.config.loading import for_restarts
from autopilot.config.model import Config
from autopilot.engine.commands import records_in
from autopilot.engine.engine import Engine
from autopilot.errors import AutopilotError
from autopilot.integrations.restarts.deaths import (
    OPERATORS_SIGNALS,
    Death,
    judge_death,
    record_death,
    record_refusal,
    record_success,
    runs_of,
)
from autopilot.integrations.script.process import adopt_orphans
from autopilot.journal import FILE_NAME
from autopilot.records import Decision, Facts, Observation
from autopilot.redact import redact, remember_secrets
from autopilot.trackers import PRIVATE, publish_late_end, renew_report
from autopilot.views import notify, wording
from autopilot.views.report import RunReport
from autopilot.views.stderr_writer import StderrWriter

# The command line and the environment of an attempt.
Command = Callable[[Job], tuple[list[str], dict[str, str]]]

_FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0  # seconds; it doubles while the job gets no further
_POLL_SECONDS = 0.5
_GRACE_SECONDS = 30.0  # for the processes that a dead attempt leaves, which may be saving
_PASSED_ON = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Supervisor:
    """Runs the attempts one after another, and passes an operator's signals on to them."""

    def __init__(self, command: Command, restarts: int, config: Config) -> None:
        self._command, self._restarts, self._config = command, restarts, config
        self._engine = Engine(for_restarts(config), {})
        self._addresses = [address.get_secret_value() for address in config.notify]
        remember_secrets(self._addresses, os.environ)
        self._script: subprocess.Popen[bytes] | None = None
        self._received: list[int] = []
        self._link = ""
        self._notifier: notify.Notifier | None = None
        # Only the terminal's own process group may read from it, and all of that gets its Ctrl-C.
        self._shares_group = _has_terminal()

    def run(self) -> NoReturn:
        """Ends as the last attempt did."""
        for number in (*OPERATORS_SIGNALS, *_PASSED_ON):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._pass_on)
        adopt_orphans()
        with tempfile.TemporaryDirectory(prefix="autopilot-job-") as folder:
            status = self._run_attempts(Path(folder))
        if self._notifier is not None:
            self._notifier.close(self._config.close_seconds)
        _exit_like(status)

    def _run_attempts(self, folder: Path) -> int:
        job, deaths, wait = Job(folder, 0), list[Death](), _FIRST_WAIT
        while True:
            status, hung = self._run_attempt(job)
            if status == 0:
                record_success(job)
                return 0
            _end_descendants()
            death = judge_death(job, status, hung)
            unreported = record_death(job, death)
            if not death.kind or self._is_told_to_end or -status in self._received:
                return status
            facts = death.facts(job.attempt, deaths)
            if reason := self._reason_to_end(facts, death.step or 0):
                words = f"the job is not started again, since {reason}"
                _say(f"{death.in_words}; {words}")
                record_refusal(death, words)
                if unreported:
                    self._publish(job)
                if unreported or death.run_dir is None:
                    self._notify("crashed", death, f"gave up, since {reason}")
                return status
            got_further = (death.step or 0) > max((one.step or 0 for one in deaths), default=-1)
            wait = _FIRST_WAIT if got_further else min(2 * wait, _LONGEST_WAIT)
            deaths.append(death)
            job = Job(folder, job.attempt + 1)
            count = f"restart {job.attempt} of {self._restarts}"
            _say(f"{death.in_words}; {count} in {wait:.0f} s")
            facts["notified"] = self._notify("restarted", death, count)
            job.add("restart", facts=facts)
            until = time.monotonic() + wait
            while time.monotonic() < until and not self._is_told_to_end:
                time.sleep(_POLL_SECONDS / 10)
            if self._is_told_to_end:
                return -self._received[-1]

    def _publish(self, job: Job) -> None:
        """A killed attempt has written no report, and told no tracker of its end."""
        for folder in runs_of(job):
            renew_report(folder / FILE_NAME)
            try:
                publish_late_end(self._config.tracker, folder, self._config.close_seconds)
            except (OSError, subprocess.SubprocessError, AutopilotError):
                _say(f"`autopilot sync {folder}` uploads what the trackers are missing")

    def _run_attempt(self, job: Job) -> tuple[int, bool]:
        """Returns its status, and whether it had to be killed for hanging."""
        arguments, environment = self._command(job)
        group = None if self._shares_group else 0
        self._script = script = subprocess.Popen(arguments, env=environment, process_group=group)
        if self._is_told_to_end:  # while it was being started
            script.terminate()
        # Polls are counted, and not seconds, since the whole job may have been suspended.
        polls, hung = Counter[tuple[int, float, float]](), False
        while (status := self._wait(script)) is None:
            _reap_orphans(script.pid)
            polls = Counter({beat: polls[beat] + 1 for beat in job.beats()})
            for (pid, seconds, _), count in polls.items():
                if count * _POLL_SECONDS > seconds:
                    hung |= _kill_descendant(pid)
        return status, hung

    def _wait(self, script: subprocess.Popen[bytes]) -> int | None:
        """Waits for one poll. A handler is not told whether a SIGINT came from the terminal."""
        if self._shares_group and sys.platform == "linux":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            if sent := signal.sigtimedwait([signal.SIGINT], _POLL_SECONDS):
                self._received.append(signal.SIGINT)
                if sent.si_pid:
                    script.send_signal(signal.SIGINT)
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            return script.poll()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return script.wait(_POLL_SECONDS)
        return None

    def _reason_to_end(self, facts: Facts, step: int) -> str | None:
        """Asks the policies. The next attempt's engine hears the same, and has it journalled."""
        commands = self._engine.observe(Observation("died", step, time.time(), {}, facts))
        decisions = (one for one in records_in(commands) if isinstance(one, Decision))
        if not any("restart" in decision.actions for decision in decisions):
            twice = "it has ended the same way at the same step twice"
            return twice if facts["repeated"] else "no policy for job_died restarts it"
        if facts["restarts"] == self._restarts:
            return f"it has had its {wording.plural(self._restarts, 'restart')}"
        return None

    @property
    def _is_told_to_end(self) -> bool:
        return any(number in OPERATORS_SIGNALS for number in self._received)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        self._received.append(number)
        has_it = self._shares_group and number == signal.SIGINT
        if self._script is not None and not has_it:
            self._script.send_signal(number)

    def _notify(self, event: notify.EventName, death: Death, action: str) -> bool:
        """Returns whether there is anyone to tell."""
        run_dir = death.run_dir or Path.cwd()
        self._link = str(run_dir)
        if self._notifier is None:  # not before, since its threads could take a SIGINT of `_wait`
            self._notifier = notify.Notifier(
                self._addresses, run_dir, RunReport(), lambda: self._link, _say
            )
        cause = "" if (run_dir / PRIVATE).exists() else death.in_words
        message = notify.Message(event, wording.clean(run_dir.name), death.step or 0, cause)
        message.action = action
        if event == "crashed":
            message.verdict, message.level = "Needs attention", "bad"
        return self._notifier.send(message)


def _say(line: str) -> None:
    StderrWriter().say(redact(line), tone="warn")


def _has_terminal() -> bool:
    """Whether this process is in the foreground of one."""
    if os.name != "posix":
        return True
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _reap_orphans(script: int) -> None:
    if sys.platform != "linux":  # no orphans are adopted elsewhere
        return
    flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid != script:
        os.waitpid(ended.si_pid, 0)


def _kill_descendant(pid: int) -> bool:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.pid == pid and process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                return True
    return False


def _end_descendants() -> None:
    """Ranks and loader workers outlive a killed script, and hold its devices and its folder."""
    for end in (psutil.Process.terminate, psutil.Process.kill):
        left = psutil.Process().children(recursive=True)
        for process in left:
            with contextlib.suppress(psutil.Error):
                end(process)
        psutil.wait_procs(left, _GRACE_SECONDS)


def _exit_like(status: int) -> NoReturn:
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the script's
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)
