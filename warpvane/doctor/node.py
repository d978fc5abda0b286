"""Checks a node collector's sources: driver or exporter, kernel log, kubelet and the node's labels."""

import asyncio
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from collectors.agent import boot_id, gpu_source, node_name
from collectors.bindings.binder import Binder
from collectors.gpus.host_driver import HostDriver
from collectors.gpus.reading import NodeReading
from collectors.kernel.xids import KernelXids
from collectors.limits import does_without_kernel_log, does_without_kubelet
from collectors.publishing.spool import Spool
from schemas.cluster import Problem
from schemas.text import counted, listed
from schemas.vendors import AMD, vendor_of
from warpvane.doctor.fields import check_fields
from warpvane.doctor.findings import Finding, failed, ok, skipped, warning
from warpvane.doctor.scope import Part, Scope
from warpvane.doctor.threads import run_async
from warpvane.reports.exported_fields import exported

_SPOOL_BYTES = 1 << 20
# A log that has been read for this long is readable, however much more it holds.
_READ_LOG_S = 1
_END_SAMPLER_S = 5
_RESET = "look for its Xid in `dmesg`; then drain the node, and reset the GPU or reboot"
_AMD_RESET = f"read `{AMD.commands.read_driver_log}`; then drain the node, and reset the GPU or reboot"
_AMD_EXPORTER = f"see that AMD's {AMD.exporter} runs on this node, at the address in collect.dcgm_url"
_NO_DRIVER = ("driver_missing", "driver_starting", "driver_not_loaded", "library_missing", "no_gpus")
_FIXES = {
    "driver_starting": "wait for the driver's installer; under the GPU Operator, read its driver pod's log",
    "driver_not_loaded": "install and load NVIDIA's driver, so that `nvidia-smi` works; "
    "`dmesg | grep NVRM`, or the log of the GPU Operator's driver pod, says why it failed",
    "library_missing": "a container needs NVIDIA's runtime and NVIDIA_VISIBLE_DEVICES=all, and must start "
    "after the driver. Under the GPU Operator set the chart's collector.runtimeClassName=nvidia, or in its "
    "NRI mode add this namespace to NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES. "
    "Elsewhere put libnvidia-ml.so.1 on LD_LIBRARY_PATH, or pass --dcgm-url",
    "driver_missing": "install and load NVIDIA's driver, so that `nvidia-smi` works, or pass --dcgm-url. "
    "A container needs NVIDIA's runtime and NVIDIA_VISIBLE_DEVICES=all, or the driver on LD_LIBRARY_PATH",
    "driver_mismatch": "if the driver was upgraded after this container started, restart the container. "
    "Otherwise the kernel module is the old one; reboot, or reload the module",
    "driver_hung": "see whether `nvidia-smi` returns; if it doesn't, reboot the node",
    "no_gpus": "see what `nvidia-smi -L` lists. A container needs NVIDIA_VISIBLE_DEVICES=all",
    "exporter_unreachable": "see that dcgm-exporter runs on this node, at the address in collect.dcgm_url",
    "gpu_unreadable": "see what `nvidia-smi` says of it. If it may not be read, run as root; else " + _RESET,
}
_LOG_FIX = (
    "for /dev/kmsg, run with CAP_SYSLOG, and in a container also with that device; "
    "or pass --kernel-log with a file that may be read, such as /var/log/kern.log"
)
_KUBELET_FIX = (
    "run as root with the socket's folder mounted, and set collect.kubelet_socket if kubelet has it elsewhere"
)
_NO_GPU = "this is no GPU node"


class Node:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._settings = scope, scope.settings.collect
        self._driver = HostDriver(self._settings)
        self._lock = threading.Lock()
        self._polled: NodeReading | None = None

    def _reading(self) -> NodeReading:
        """One reading of the GPUs serves all checks."""
        with self._lock:
            self._polled = self._polled or run_async(self._poll())
            return self._polled

    def let_go(self) -> None:
        """Waits for a poll that is being given up, or its sampler process would outlive us."""
        if self._lock.acquire(timeout=_END_SAMPLER_S):
            self._lock.release()

    async def _poll(self) -> NodeReading:
        # The poll ends before the deadline, so that the checks that wait for it still get their turn.
        source, wait_s = gpu_source(self._settings), 0.8 * self._scope.deadline_s
        try:
            async with asyncio.timeout(wait_s):
                return await source.poll()
        except TimeoutError:
            late = f"no answer within {wait_s:g} s"
            return NodeReading(
                [], [Problem("exporter_unreachable" if self._settings.dcgm_url else "driver_hung", late)]
            )
        finally:
            await source.close()

    def _is_meant_to_collect(self) -> bool:
        if self._scope.is_for_a_node or self._settings.dcgm_url or self._settings.node:
            return True
        reading = self._reading()
        if reading.devices or any(each.kind not in _NO_DRIVER for each in reading.problems):
            return True
        # Every container on a GPU node sees the bus, though few are given the driver.
        return not self._scope.in_container and self._driver.gpus_on_bus() > 0

    def _has_amd_gpus(self) -> bool:
        models = [device.info.model for device in self._reading().devices]
        return vendor_of(models[0]) is AMD if models else self._driver.has_only_amd_gpus()

    def _applies(self, part: Part) -> bool:
        return self._scope.needs(part) or self._is_meant_to_collect()

    def check_driver(self) -> Iterator[Finding]:
        reading, source = self._reading(), "dcgm-exporter" if self._settings.dcgm_url else "NVML"
        on_bus = self._driver.gpus_on_bus()
        if is_amds := self._has_amd_gpus():
            source = AMD.exporter
        if not self._applies(Part.DRIVER):
            where = "this container is given no GPU" if on_bus else "this machine has no NVIDIA GPU"
            yield skipped(source, f"{where} ({reading.problems[0].detail})")
            return
        if reading.devices:
            models = Counter(device.info.model or "unnamed" for device in reading.devices)
            driver = reading.devices[0].info.driver
            which = listed([f"{count} {model}" for model, count in models.items()])
            yield ok(source, f"{source} reads {which}" + f", on driver {driver}" * bool(driver))
        if reading.devices and self._settings.dcgm_url:
            gpus = [exported(each.info.model, each.metrics, each.slices) for each in reading.devices]
            yield from check_fields(self._scope, self._settings.cluster, gpus)
        for problem in reading.problems:
            fix = _FIXES.get(problem.kind, _RESET)
            if problem.kind == "no_gpus" and self._settings.dcgm_url:
                fix = _FIXES["exporter_unreachable"]
            if is_amds:
                fix = _AMD_RESET if problem.gpu else _AMD_EXPORTER
            yield failed(problem.kind, problem.detail, fix)
        if not reading.problems and on_bus > len(reading.devices):
            detail = (
                f"the PCI bus has {counted(on_bus, 'NVIDIA GPU')}, and {source} lists {len(reading.devices)}"
            )
            fix = "unless the rest belong to virtual machines or other containers, " + _FIXES["no_gpus"]
            yield warning("PCI bus", detail, fix)

    def check_kernel_log(self) -> Iterator[Finding]:
        path = Path(self._settings.kernel_log)
        if not self._applies(Part.KERNEL_LOG):
            yield skipped(str(path), _NO_GPU)
        elif os.access(path, os.R_OK) and path.is_fifo():
            yield ok(
                str(path), f"{path} is a pipe; it was not read, as that would take the collector's lines"
            )
        elif not (problem := run_async(self._read_log())):
            yield ok(str(path), f"{path} can be read, so {self._driver.logged_errors()} will be seen")
        elif does_without_kernel_log(self._settings) and not self._scope.needs(Part.KERNEL_LOG):
            if self._driver.has_only_amd_gpus():
                lack = "resets and page faults won't be seen"
            else:
                lack = "the exporter's Xid gauge stands in, which misses repeats"
            yield skipped(str(path), f"{path} can't be read, so {lack}", _LOG_FIX)
        else:
            yield failed(str(path), problem.detail, _LOG_FIX)

    async def _read_log(self) -> Problem | None:
        with (
            closing(Spool(None, _SPOOL_BYTES, "")) as spool,
            closing(KernelXids("", self._settings, boot_id(self._settings), spool, lambda _: None)) as log,
            suppress(TimeoutError),
        ):
            async with asyncio.timeout(_READ_LOG_S):
                await log.poll()
        return log.problem if log.problem and log.problem.kind == "kernel_log_unreadable" else None

    def check_kubelet(self) -> Iterator[Finding]:
        socket = Path(self._settings.kubelet_socket)
        if not self._applies(Part.KUBELET):
            yield skipped(str(socket), _NO_GPU)
            return
        devices = self._reading().devices
        with closing(Binder("", Path(self._settings.proc_dir), socket)) as binder:
            bindings = binder.bind(devices) or ()
        detail = binder.problem.detail if binder.problem else ""
        # With no GPU to match them to, kubelet's devices are not to blame.
        if "match no GPU" in detail and not devices:
            detail = ""
        if os.access(socket, os.F_OK) and not detail:
            pods = sum(each.pod is not None for each in bindings)
            yield ok(
                str(socket), "kubelet answers" + f", with {counted(pods, 'pod')} on GPUs" * bool(devices)
            )
        elif "match no GPU" in detail:
            fix = "give the collector every GPU of the node, as with NVIDIA_VISIBLE_DEVICES=all"
            yield failed(str(socket), detail, fix)
        elif not (detail or self._scope.in_pod):
            yield skipped(str(socket), f"{socket} is not there, so this is no Kubernetes node", _KUBELET_FIX)
        elif does_without_kubelet(self._settings) and not self._scope.needs(Part.KUBELET):
            yield skipped(str(socket), "with no socket, the exporter's labels say which pod holds each GPU")
        else:
            yield failed(str(socket), detail or f"{socket} is not there", _KUBELET_FIX)

    def check_operator(self) -> Iterator[Finding]:
        """Says nothing in a pod that is no collector's."""
        if not self._is_meant_to_collect():
            return
        account_dir, name = Path(self._settings.service_account_dir), node_name(self._settings)
        if self._settings.dcgm_url or not self._scope.in_pod:
            yield skipped("collect", "a collector needs Kubernetes only in a pod that holds the driver")
        elif not os.access(account_dir, os.R_OK):
            detail = "this pod has no service account's token, so it may block the GPU Operator's upgrades"
            yield warning("collect", detail, "run it as warpvane-collect, from deploy/rbac.yaml")
        elif problem := run_async(_watch_node(name, account_dir)):
            fix = (
                "run it as warpvane-collect, from deploy/rbac.yaml, with collect.node as Kubernetes names it"
            )
            yield failed("collect", problem.detail, fix)
        else:
            yield ok("collect", f"node {name} can be watched for driver upgrades")


async def _watch_node(name: str, account_dir: Path) -> Problem | None:
    from collectors.gpus.operator import OperatorWatch

    watch = OperatorWatch(name, account_dir, lambda: None)
    watching = asyncio.create_task(watch.run())
    await watch.answered.wait()
    watching.cancel()
    return watch.problem
