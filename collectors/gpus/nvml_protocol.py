"""The messages between the collector and its sampler process: a line of JSON each way."""

from msgspec import Struct

from collectors.gpus.reading import Device
from schemas.cluster import ProblemKind


class Started(Struct, tag=True):
    gpus: int


class Read(Struct, tag=True):
    device: Device
    mig_change_pending: bool


class Failed(Struct, tag=True):
    """`whole_driver` means that no other GPU will answer this process either."""

    kind: ProblemKind
    detail: str
    whole_driver: bool


Answer = Started | Read | Failed
