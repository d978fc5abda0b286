"""The child process that holds NVML. It answers each GPU index on standard input, until that ends."""

import signal
import sys

import msgspec
import pynvml as nvml

from collectors.gpus.nvml_device import NvmlGpu
from collectors.gpus.nvml_protocol import Answer, Failed, Read, Started
from schemas.cluster import ProblemKind

_DRIVER_ERRORS: dict[int, ProblemKind] = {
    nvml.NVML_ERROR_LIBRARY_NOT_FOUND: "library_missing",
    nvml.NVML_ERROR_DRIVER_NOT_LOADED: "driver_missing",
    nvml.NVML_ERROR_UNINITIALIZED: "driver_missing",
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "driver_mismatch",
}
_LOST_ERRORS = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_GPU_NOT_FOUND)


def _send(answer: Answer) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
    sys.stdout.buffer.flush()


def _failure(error: nvml.NVMLError) -> Failed:
    kind = _DRIVER_ERRORS.get(error.value) or (
        "gpu_lost" if error.value in _LOST_ERRORS else "gpu_unreadable"
    )
    return Failed(kind, f"NVML says: {error}", whole_driver=error.value in _DRIVER_ERRORS)


def main() -> None:
    # These are meant for the collector, and may be sent to its whole process group.
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    try:
        nvml.nvmlInit()
        driver = nvml.nvmlSystemGetDriverVersion()
        _send(Started(nvml.nvmlDeviceGetCount()))
    except nvml.NVMLError as error:
        _send(_failure(error))
        return
    gpus: dict[int, NvmlGpu] = {}
    for index in map(int, sys.stdin):
        try:
            if index not in gpus:
                gpus[index] = NvmlGpu(index, driver)
            _send(Read(gpus[index].read(), gpus[index].mig_change_pending))
        except nvml.NVMLError as error:
            _send(_failure(error))


if __name__ == "__main__":
    main()
