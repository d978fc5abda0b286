"""Asks NVML for values that a GPU or its driver may not have. Runs only in the sampler process."""

from collections.abc import Callable
from typing import Any

import pynvml as nvml

# How a getter says "no value" while it reports success.
NO_VALUE = (2**32 - 1, 2**64 - 1)
# After these errors the handle is useless. Any other error only means that one value is missing.
_FATAL_ERRORS = {
    nvml.NVML_ERROR_GPU_IS_LOST,
    nvml.NVML_ERROR_RESET_REQUIRED,
    nvml.NVML_ERROR_GPU_NOT_FOUND,
    nvml.NVML_ERROR_UNINITIALIZED,
    nvml.NVML_ERROR_DRIVER_NOT_LOADED,
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
}
# A field's value is a union, and its type says which member to read.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


def ask(*getters: Callable[..., Any], on: Any, args: tuple[Any, ...] = ()) -> Any:
    """The first answer of these getters, newest first, or None where the GPU or its driver has none."""
    for getter in getters:
        try:
            answer = getter(on, *args)
            return None if answer in NO_VALUE else answer
        except nvml.NVMLError as error:
            if error.value in _FATAL_ERRORS:
                raise
        except nvml.NVMLLibraryMismatchError:
            # What some calls raise in place of "function not found", on a driver older than the bindings.
            pass
        except UnicodeDecodeError:
            # Some drivers fill a name with rubbish.
            pass
    return None


def field_values(handle: Any, wanted: list[Any]) -> list[float | None]:
    """The call succeeds even where every field has failed."""
    values = ask(nvml.nvmlDeviceGetFieldValues, on=handle, args=(wanted,)) if wanted else None
    numbers = (
        getattr(field.value, _VALUE_MEMBERS[field.valueType])
        if field and field.nvmlReturn == nvml.NVML_SUCCESS and field.valueType < len(_VALUE_MEMBERS)
        else None
        for field in values or [None] * len(wanted)
    )
    return [None if number in NO_VALUE else number for number in numbers]
