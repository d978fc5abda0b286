"""Version 2 of a telemetry record, which is a block of samples.

Its value is the byte 2 and then a MessagePack array. A record needs no other to be read.
"""

import re
from functools import lru_cache
from math import isfinite
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from schemas.events import (
    MAX_GPUS_PER_NODE,
    MAX_METRICS,
    AgeMs,
    BatchMs,
    Count,
    GpuIds,
    IntervalMs,
    Message,
    MetricNames,
    Name,
    Port,
    Process,
    ReadingAges,
    SampleBlock,
    Slice,
)

PACKED_VERSION = 2
# These go by their places, so the lists never change. A name that comes later is spelt out.
_NUMBERED_METRICS = (
    *("utilization_pct", "memory_activity_pct", "encoder_pct", "decoder_pct", "engine_activity_pct"),
    *("process_utilization_pct", "sm_activity_pct", "tensor_activity_pct", "dram_activity_pct"),
    *("memory_used_mib", "memory_total_mib", "temperature_c", "memory_temperature_c", "temperature_margin_c"),
    *("slowdown_temperature_c", "power_w", "power_limit_w", "energy_j", "sm_clock_mhz", "max_sm_clock_mhz"),
    *("memory_clock_mhz", "clock_reasons", "pcie_tx_mib_s", "pcie_rx_mib_s", "pcie_width", "max_pcie_width"),
    *("pcie_generation", "pcie_replays", "nvlink_tx_mib_s", "nvlink_rx_mib_s", "nvlink_mib_s", "nvlinks"),
    *("nvlinks_up", "nvlink_crc_errors", "nvlink_data_crc_errors", "nvlink_replays", "nvlink_recoveries"),
    *("ecc_corrected", "ecc_uncorrected", "ecc_aggregate_uncorrected", "remapped_rows_corrected"),
    *("remapped_rows_uncorrected", "remap_pending", "remap_failed", "retirement_pending", "repair_pending"),
    *("sram_threshold_exceeded", "memory_unrepairable", "recovery_action", "fabric_state"),
    *("fabric_health_summary", "fabric_health_mask", "mig_enabled"),
)
_HOST_NAMES = (
    *("cpu_busy_pct", "memory_total_mib", "memory_available_mib"),
    *("cpu_pressure_pct", "memory_pressure_pct", "io_pressure_pct"),
)
_PORT_COUNTERS = (
    *("local_link_integrity_errors", "excessive_buffer_overrun_errors", "link_downed"),
    *("link_error_recovery", "symbol_error", "port_rcv_errors", "port_rcv_remote_physical_errors"),
    *("port_xmit_discards", "port_xmit_wait", "sent_bytes", "received_bytes"),
    *("rnr_nak_retry_err", "local_ack_timeout_err"),
)
_METRIC_NUMBERS = {name: number for number, name in enumerate(_NUMBERED_METRICS)}
_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_UUID_BYTES = 16
# The 8-GPU nodes of the largest fleet that one worker serves.
_NODES_CACHED = 32_768
_N = TypeVar("_N", int, float)


class _PackedPort(Struct, array_like=True, gc=False):
    name: str
    link_layer: str
    state: str
    rate_gbit_s: float | None
    counters: tuple[int | None, ...] | dict[str, int]


class _Packed(Struct, array_like=True, gc=False):
    collector_run: Name
    seq: Count
    age_ms: AgeMs
    mono_ms: Count | None
    node: Name
    interval_ms: IntervalMs
    batch_ms: BatchMs
    ages_ms: ReadingAges
    # The bytes of each one's UUID, if all go by that.
    gpus: Annotated[bytes, Meta(max_length=_UUID_BYTES * MAX_GPUS_PER_NODE)] | GpuIds
    # A byte for each, if all have a number.
    metrics: Annotated[bytes, Meta(max_length=MAX_METRICS)] | MetricNames
    # Little-endian float64, by metric, GPU and reading. Like numbers side by side compress better.
    values: bytes
    processes: tuple[Process, ...]
    slices: tuple[Slice, ...]
    host: tuple[float | None, ...] | dict[str, float]
    ports: tuple[_PackedPort, ...]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Packed).decode


def pack(message: Message, block: SampleBlock) -> bytes:
    """`block` is the message's event."""
    gpus: bytes | tuple[str, ...] = block.gpus
    if all(map(_UUID.fullmatch, block.gpus)):
        gpus = bytes.fromhex("".join(block.gpus).replace("GPU-", "").replace("-", ""))
    metrics: bytes | tuple[str, ...] = block.metrics
    if all(name in _METRIC_NUMBERS for name in block.metrics):
        metrics = bytes(_METRIC_NUMBERS[name] for name in block.metrics)
    packed = _Packed(
        message.collector_run,
        message.seq,
        message.age_ms,
        message.mono_ms,
        block.node,
        block.interval_ms,
        block.batch_ms,
        block.ages_ms,
        gpus,
        metrics,
        _transposed(block.values, len(block.ages_ms), len(block.gpus), len(block.metrics)),
        block.processes,
        block.slices,
        _as_row(block.host, _HOST_NAMES),
        tuple(map(_packed_port, block.ports)),
    )
    return bytes([PACKED_VERSION]) + _encode(packed)


def unpack(value: bytes) -> Message:
    """Raises ValueError or msgspec.DecodeError."""
    own = _decode(value[1:])
    _check_finite(own)
    gpus = _uuids(own.gpus) if isinstance(own.gpus, bytes) else own.gpus
    metrics = _metric_names(own.metrics) if isinstance(own.metrics, bytes) else own.metrics
    values = _transposed(own.values, len(metrics), len(gpus), len(own.ages_ms))
    block = SampleBlock(
        own.node,
        own.interval_ms,
        gpus,
        metrics,
        values,
        own.ages_ms,
        own.processes,
        own.slices,
        _by_name(own.host, _HOST_NAMES),
        tuple(map(_port, own.ports)),
        own.batch_ms,
    )
    return Message(1, own.collector_run, own.seq, own.age_ms, block, own.mono_ms)


def _check_finite(own: _Packed) -> None:
    """A worker keeps slices and ports in its snapshot as JSON, which has no NaN or infinity."""
    numbers = [port.rate_gbit_s or 0 for port in own.ports]
    for each in own.slices:
        numbers += each.share, *each.metrics.values()
    if not all(map(isfinite, numbers)):
        raise ValueError("a slice or a port has a number that isn't finite")


def _packed_port(port: Port) -> _PackedPort:
    counters = _as_row(port.counters, _PORT_COUNTERS)
    return _PackedPort(port.name, port.link_layer, port.state, port.rate_gbit_s, counters)


def _port(own: _PackedPort) -> Port:
    return Port(own.name, own.link_layer, own.state, own.rate_gbit_s, _by_name(own.counters, _PORT_COUNTERS))


def _as_row(named: dict[str, _N], names: tuple[str, ...]) -> tuple[_N | None, ...] | dict[str, _N]:
    return tuple(map(named.get, names)) if named.keys() <= set(names) else named


def _by_name(row: tuple[_N | None, ...] | dict[str, _N], names: tuple[str, ...]) -> dict[str, _N]:
    if isinstance(row, dict):
        return row
    return {name: value for name, value in zip(names, row, strict=True) if value is not None}


def _transposed(values: bytes, outer: int, middle: int, inner: int) -> bytes:
    """Without numpy, which a collector doesn't load. The block refuses values of another size."""
    if not values or len(values) != 8 * outer * middle * inner:
        return values
    return memoryview(values).cast("d", (outer, middle, inner)).tobytes("F")


@lru_cache(maxsize=_NODES_CACHED)
def _uuids(packed: bytes) -> tuple[str, ...]:
    if len(packed) % _UUID_BYTES:
        raise ValueError(f"{len(packed)} bytes are no whole number of UUIDs")
    each_hex = (packed[at : at + _UUID_BYTES].hex() for at in range(0, len(packed), _UUID_BYTES))
    return tuple(f"GPU-{x[:8]}-{x[8:12]}-{x[12:16]}-{x[16:20]}-{x[20:]}" for x in each_hex)


@lru_cache(maxsize=256)
def _metric_names(numbers: bytes) -> tuple[str, ...]:
    if max(numbers, default=0) >= len(_NUMBERED_METRICS):
        raise ValueError(f"no metric has the number {max(numbers)}")
    return tuple(_NUMBERED_METRICS[number] for number in numbers)
