"""Asks the controller for its jobs and nodes, with Slurm's own commands and so with their login."""

import asyncio
import os

import msgspec

from collectors.slurm.notation import gpus_by_type, hosts
from collectors.slurm.records import Answer, Job, Node
from schemas.errors import UserError
from schemas.text import printable

# A controller that is away takes ten seconds to say so, but a long queue takes far longer to print.
_TIMEOUT_S = 120
_MAX_CAUSE_CHARS = 400
# A user's defaults for these commands would filter what they list.
_FILTERS = ("SQUEUE_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS")
_SQUEUE = "squeue", "--json", "--all", "--local", "--states=all"
_decode = msgspec.json.Decoder(Answer).decode


class SlurmError(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(printable(" ".join(message.split())[:_MAX_CAUSE_CHARS]))


async def read_controller() -> tuple[list[Job], list[Node]]:
    queue = await _ask(*_SQUEUE)
    # Since 23.02 sinfo lists groups of nodes, and before it scontrol had no JSON.
    command = ("sinfo", "--json") if queue.is_before_23 else ("scontrol", "--json", "--all", "show", "nodes")
    nodes = (await _ask(*command)).nodes
    if queue.jobs is None:
        raise SlurmError("squeue's answer has no list of jobs")
    if not nodes:
        raise SlurmError(f"{command[0]} lists no nodes; PrivateData may hide them from this user")
    if not _has_hidden_jobs(queue.jobs, nodes):
        return queue.jobs, nodes
    # A job may have started between the two questions.
    jobs = (await _ask(*_SQUEUE)).jobs or []
    if not _has_hidden_jobs([*queue.jobs, *jobs], nodes):
        return jobs, nodes
    raise SlurmError(
        "GPUs are in use by jobs that squeue doesn't list; PrivateData may hide them from this user"
    )


def _has_hidden_jobs(jobs: list[Job], nodes: list[Node]) -> bool:
    """PrivateData shows a user only that user's jobs, but hides nothing from root."""
    user_id = os.getuid()
    if jobs and (user_id == 0 or any(job.user_id != user_id for job in jobs)):
        return False
    in_use = {node.name for node in nodes if any(count for _, count in gpus_by_type(node.gres_used))}
    return bool(in_use.difference(*(hosts(job.nodes) for job in jobs)))


async def _ask(program: str, *arguments: str) -> Answer:
    output = await run_command(program, *arguments)
    try:
        # Slurm passes on any bytes that someone puts in a job's name.
        answer = _decode(output if output.isascii() else output.decode(errors="replace"))
    except msgspec.DecodeError as error:
        raise SlurmError(f"{program} printed JSON of no shape that is known: {error}") from None
    # 22.05 exits with 0 and an empty list when the controller doesn't answer.
    if answer.errors:
        first = answer.errors[0]
        raise SlurmError(f"{program} says: {first.description or first.error}; try `scontrol ping`")
    return answer


async def run_command(program: str, *arguments: str) -> bytes:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    # Otherwise a long list of an array's tasks is cut short.
    environment["SLURM_BITSTR_LEN"] = "0"
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            program, *arguments, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment
        )
    except FileNotFoundError:
        raise UserError(f"{program} is not on the PATH; run this where Slurm's commands work") from None
    except OSError as error:
        raise SlurmError(f"{program} can't be run: {error.strerror}") from None
    try:
        output, complaint = await asyncio.wait_for(process.communicate(), _TIMEOUT_S)
    except TimeoutError:
        raise SlurmError(f"{program} gave no answer in {_TIMEOUT_S} s") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        said = complaint.decode(errors="replace")[-_MAX_CAUSE_CHARS // 2 :]
        raise SlurmError(f"{program} exited with {process.returncode}: {said}")
    return output
