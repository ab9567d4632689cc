from autopilot.scan.history import Histories


def open_history(source, columns=None):
    """The one run that a source holds."""
    (history,) = Histories(source, columns or {})
    return history
