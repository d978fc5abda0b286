"""The fields that we read of Slurm's JSON, in each shape that they have had since 22.05.

Whatever isn't named here, such as a job's command, comment and folders, is never decoded.
"""

from msgspec import Struct


class _Boxed(Struct):
    """Since 23.02, more and more numbers come like this."""

    set: bool = False
    infinite: bool = False
    number: int | float = 0


Number = int | float | _Boxed | None


def number(value: Number) -> int | None:
    if isinstance(value, _Boxed):
        value = value.number if value.set and not value.infinite else None
    return None if value is None else int(value)


def words(value: str | list[str]) -> list[str]:
    """Some lists were once one string, with commas between."""
    return list(filter(None, value.split(",") if isinstance(value, str) else value))


class _Signal(Struct):
    id: Number = None


class _Exit(_Boxed):
    """In 23.02 it is a boxed wait status, and later it has these fields."""

    return_code: Number = None
    signal: _Signal | None = None


class _StepId(Struct):
    sluid: str | None = None


class Job(Struct, gc=False):
    job_id: int
    job_state: str | list[str]
    step_id: _StepId | None = None
    array_job_id: Number = None
    array_task_id: Number = None
    array_task_string: str = ""
    het_job_id: Number = None
    het_job_offset: Number = None
    name: str = ""
    account: str = ""
    user_id: int = 0
    user_name: str | None = None
    partition: str = ""
    qos: str = ""
    priority: Number = None
    batch_flag: bool = True
    state_reason: str = ""
    state_description: str = ""
    exit_code: int | _Exit | None = None
    restart_cnt: Number = None
    submit_time: Number = None
    eligible_time: Number = None
    start_time: Number = None
    end_time: Number = None
    nodes: str = ""
    failed_node: str = ""
    preempt_time: Number = None
    node_count: Number = None
    max_nodes: Number = None
    tasks: Number = None
    sockets_per_node: Number = None
    features: str = ""
    required_nodes: str = ""
    excluded_nodes: str = ""
    resv_name: str = ""
    # For each of `nodes`, as in gpu:h100:2(IDX:1-2).
    gres_detail: list[str] = []
    tres_per_job: str = ""
    tres_per_node: str = ""
    tres_per_socket: str = ""
    tres_per_task: str = ""
    tres_req_str: str = ""
    tres_alloc_str: str = ""

    @property
    def shell_exit_code(self) -> int:
        """As a shell gives it, where a signal is 128 and its number."""
        found = self.exit_code
        if isinstance(found, _Exit) and not found.set:
            code, signal = number(found.return_code) or 0, number(found.signal.id) if found.signal else 0
        else:
            status = number(found) or 0
            code, signal = status >> 8 & 0xFF, status & 0x7F
        return 128 + signal if signal else code


class Node(Struct):
    name: str
    state: str | list[str]
    # Only in 22.05. Later they are part of `state`.
    state_flags: list[str] = []
    reason: str = ""
    reason_set_by_user: str | None = None
    reason_changed_at: Number = None
    gres: str = ""
    gres_used: str = ""
    partitions: list[str] = []
    features: str | list[str] = ""
    cpus: Number = None
    real_memory: Number = None


class _Error(Struct):
    description: str = ""
    error: str = ""


class _Version(Struct):
    release: str = ""


class _Meta(Struct):
    # It has been in lower case since 23.11.
    Slurm: _Version | None = None


class Answer(Struct):
    """A list that is missing is not an empty one."""

    meta: _Meta | None = None
    errors: list[_Error] = []
    jobs: list[Job] | None = None
    nodes: list[Node] | None = None

    @property
    def is_before_23(self) -> bool:
        return bool(self.meta and self.meta.Slurm and self.meta.Slurm.release < "23")
