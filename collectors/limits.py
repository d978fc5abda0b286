"""What a collector goes without by design, as opposed to what it ought to see and can't.

Those who choose the exporter mostly do so to need no privileges. So under it, a log is missed only if the
settings name one, and the exporter's labels stand in for kubelet.
"""

import os

from collectors.settings import CollectSettings
from schemas.cluster import Limit, Problem

DEFAULTS = CollectSettings()


def does_without_kernel_log(settings: CollectSettings) -> bool:
    return bool(settings.dcgm_url) and settings.kernel_log == DEFAULTS.kernel_log


def does_without_kubelet(settings: CollectSettings) -> bool:
    """A socket that is in sight and fails is a fault, since allocations are then unknown."""
    return bool(settings.dcgm_url) and not os.access(settings.kubelet_socket, os.F_OK)


class Limits:
    def __init__(self, settings: CollectSettings) -> None:
        self._settings = settings
        self._has_read_log = False

    def update(self, reads_kernel_log: bool) -> tuple[Limit, ...]:
        self._has_read_log |= reads_kernel_log
        if not self._settings.dcgm_url:
            return ()
        return ("exporter", "no_kernel_log") if self._lacks_kernel_log else ("exporter",)

    @property
    def _lacks_kernel_log(self) -> bool:
        """To lose a log that could be read is a fault."""
        return does_without_kernel_log(self._settings) and not self._has_read_log

    def explain(self, problem: Problem) -> bool:
        settings = self._settings
        match problem.kind:
            case "kernel_log_unreadable":
                return self._lacks_kernel_log
            case "fabric_log_unreadable":
                return self._lacks_kernel_log and settings.fabric_manager_logs == DEFAULTS.fabric_manager_logs
            case "bindings_unreadable":
                return does_without_kubelet(settings)
        return False
