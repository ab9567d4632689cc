"""Sets up the work that a session does off the training thread."""

from autopilot.config.model import Config
from autopilot.loop.assembly import Components
from autopilot.loop.liveness import LivenessChecks
from autopilot.loop.monitor import Monitored, MonitorThread
from autopilot.loop.shutdown import Resources
from autopilot.loop.watchdog import Watchdog

_POLL_SECONDS = 1.0


class Background:
    """The watchdog, the polling for steering commands, and the thread that runs both."""

    def __init__(self, parts: Components, config: Config) -> None:
        watchdog, ranks, recorder = None, parts.ranks, parts.recorder
        if config.guards("hang"):
            settings = config.settings_for("hang")
            watchdog = Watchdog(settings, parts.heartbeat, recorder.run_dir, ranks.rank, ranks.size)
        self._period = watchdog.period if watchdog else _POLL_SECONDS
        self._liveness, self._steering = LivenessChecks(parts, watchdog), parts.steering
        self.resources = Resources(
            recorder,
            parts.live.store,
            parts.sigterm,
            parts.command_sources,
            watchdog,
            config.close_seconds,
        )

    def start(self, session: Monitored) -> None:
        """Starts the thread, which calls `session.poll`."""
        resources = self.resources
        self._thread = MonitorThread(
            session, resources.recorder, self._period, resources.release_dropped
        )

    def poll(self) -> None:
        self._steering.poll()
        self._liveness.poll()

    def stop(self) -> None:
        self._liveness.stop()
        self._thread.stop()
        self._steering.close()
