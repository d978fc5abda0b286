"""The node around the GPUs: its CPUs, its memory and its InfiniBand ports."""

import re
from pathlib import Path

from schemas.events import Port
from schemas.text import clean_name

# These counters stop at their ceiling instead of wrapping, and then say nothing of the rate.
_COUNTER_BITS = {
    "local_link_integrity_errors": 4,
    "excessive_buffer_overrun_errors": 4,
    "link_downed": 8,
    "link_error_recovery": 8,
    "symbol_error": 16,
    "port_rcv_errors": 16,
    "port_rcv_remote_physical_errors": 16,
    "port_xmit_discards": 16,
    "port_xmit_wait": 32,
}
# These count 4-byte words.
_DATA_COUNTERS = {"port_xmit_data": "sent_bytes", "port_rcv_data": "received_bytes"}
# With SR-IOV a node can have hundreds.
_MAX_PORTS = 128
_HARDWARE_COUNTERS = ("rnr_nak_retry_err", "local_ack_timeout_err")


def read_text(path: Path, *below: str) -> str:
    """Empty if the file can't be read. The kernel uses many different errors to say that it has no value."""
    try:
        # A `Path` interns each of its parts. Made anew at every poll, they wear out the interpreter's table
        # of such strings, which is then built again beside the old one, in a megabyte or two.
        with open("/".join((str(path), *below)), errors="replace") as file:  # noqa: PTH123
            return file.read().strip()
    except OSError:
        return ""


class HostLoad:
    def __init__(self, proc_dir: Path) -> None:
        self._proc_dir = proc_dir
        self._jiffies = 0, 0

    def read(self) -> dict[str, float]:
        load = {}
        if times := [int(word) for word in read_text(self._proc_dir, "stat").partition("\n")[0].split()[1:9]]:
            earlier, self._jiffies = self._jiffies, (sum(times), sum(times[3:5]))
            if earlier[0] and (total := self._jiffies[0] - earlier[0]) > 0:
                load["cpu_busy_pct"] = round(100 * (1 - (self._jiffies[1] - earlier[1]) / total), 1)
        for name, kib in re.findall(
            r"(?m)^Mem(Total|Available): *(\d+)", read_text(self._proc_dir, "meminfo")
        ):
            load[f"memory_{name.lower()}_mib"] = int(kib) // 1024
        for resource in ("cpu", "memory", "io"):
            if stalled := re.match(r"some avg10=(\d+\.\d+)", read_text(self._proc_dir, "pressure", resource)):
                load[f"{resource}_pressure_pct"] = float(stalled[1])
        return load


def read_ports(sys_dir: Path) -> tuple[Port, ...]:
    return tuple(map(_read_port, sorted(sys_dir.glob("class/infiniband/*/ports/*"))[:_MAX_PORTS]))


def _read_port(port: Path) -> Port:
    counters = {}
    for name, bits in _COUNTER_BITS.items():
        if (count := _count(port, "counters", name)) is not None and count != 2**bits - 1:
            counters[name] = count
    for name, ours in _DATA_COUNTERS.items():
        if (words := _count(port, "counters", name)) is not None and words != 2**32 - 1:
            counters[ours] = 4 * words
    for name in _HARDWARE_COUNTERS:
        if (count := _count(port, "hw_counters", name)) is not None:
            counters[name] = count
    rate = re.match(r"(\d+(?:\.\d+)?) Gb/sec", read_text(port, "rate"))
    return Port(
        clean_name(f"{port.parents[1].name}/{port.name}"),
        read_text(port, "link_layer"),
        read_text(port, "state").rpartition(" ")[2].lower(),
        float(rate[1]) if rate else None,
        counters,
    )


def _count(port: Path, *below: str) -> int | None:
    text = read_text(port, *below)
    return int(text) if text.isdecimal() and int(text) < 2**61 else None
