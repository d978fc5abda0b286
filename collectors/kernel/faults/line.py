"""What a line says of a fault that has no Xid."""

from typing import NamedTuple

from schemas.events import LoggedFaultKind


class FaultLine(NamedTuple):
    """Its fields are those of `LoggedFault`."""

    kind: LoggedFaultKind
    pci: tuple[str, ...] = ()
    detail: str = ""
    over: bool = False
    vendor: str = ""
