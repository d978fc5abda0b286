"""What each view in `views.py` and each of its columns means. `make reference` writes docs/sql-views.md."""

from typing import NamedTuple

from schemas.goodput import CAUSES, PARTS


class Description(NamedTuple):
    about: str
    # A key names the columns that share a description. Those in `_USUAL` may be left out.
    columns: dict[str, str]

    def of(self, column: str) -> str:
        for names, text in (*self.columns.items(), *_USUAL.items()):
            if column in names.split():
                return text
        raise LookupError(f"the column {column} needs a description in {__name__}, for the manual")


_USUAL = {
    "id": "The row's id",
    "cluster": "The cluster",
    "node": "The node",
    "incident_id": "The `id` in `report_incidents`",
    "currency": "The currency of the row's amounts, including those whose names say `usd`",
    "priced": "False if the fallback price was used",
}
_CARD = {
    "gpu_index": "The GPU's index, as its node last listed it",
    "pci": "The PCI address, as in `0000:3b:00`",
}
_ATTEMPT = {
    "run": "The run's name, which is unique in its cluster",
    "namespace workload team user_name": "Whose run it is",
    "pool": "The pool of its first node",
    "source": "`kubernetes`, `slurm`, or `bindings` where only a collector or Prometheus saw the run",
    "nodes pods": "Where it ran",
    "gpus": "How many GPUs it held. A part of a GPU counts as that part",
    "gpu_uuids": "The GPUs that a collector saw it hold",
    "queued_at": "When it began to wait. Null where no scheduler says",
    "started_at": "When it got its GPUs",
    "ended_at": "When it ended. Null while it runs",
    "restarts": "How many attempts came before",
    "outcome": "`running`, `succeeded`, `failed`, `stopped` or `unknown`. A run that was deleted or"
    " cancelled is `stopped`. A run that was preempted or ran out of time has `failed`",
    "exit_reason": "The scheduler's own word for the outcome",
    "exit_code": "The exit code as a shell gives it, where a signal is 128 plus its number",
    "cause": "The [cause of its failure](goodput.md#why-a-job-died). Null where nothing shows that it failed",
    "is_settled": "False where the cause is only the likeliest, or unknown",
    "hardware": "`fine`, `faulty` or `unknown`. Null while it runs, and if it succeeded",
    "blamed_nodes": "The nodes at fault, where the cause is `hardware` or `driver`",
}
_BOOKED = {
    "hour": "The start of the hour",
    "day": "The day, in UTC",
    "model": "The GPU model",
    "namespace workload team user_name cost_centre": "The [owner](cost.md#who-pays) at the time of booking."
    " Empty, not null, where it is unknown or the time is the pool's",
    "pool project capacity": "The pool, its project and the capacity type at the time of booking."
    " Empty where unknown",
    "usd_per_hour": "The price of one GPU at the time of booking",
}
_LEDGER = _BOOKED | {
    "state": "`busy`, `idle`, `unmeasured`, `unallocated` or `unavailable`",
    "gpu_hours cost_usd": "The time and its cost. They are not rounded, so round after summing",
    "energy_kwh": "The energy that the GPUs drew. Null where no power was read",
    "used_gpu_hours": "`gpu_hours` times utilisation. Null unless `busy` or `idle` was measured",
    "for_month": "The closed month that the row belongs to, if it had to be posted here. Otherwise null",
}
_GOODPUT = _BOOKED | {
    "run": "The `run` in `report_runs`",
    "held_gpu_hours": "All the time for which the GPUs were held",
    "lost_gpu_hours": "The sum of the six causes of loss",
    " ".join(f"{part}_gpu_hours" for part in PARTS): "The parts of the held time, which add up to it."
    " Redone work is an estimate",
    "lost_usd": "What the lost time cost",
    " ".join(f"{cause}_usd" for cause in CAUSES): "The cost of each cause. They add up to `lost_usd`",
}

DESCRIPTIONS = {
    "report_incidents": Description(
        "One row is an [incident](incidents.md) as it stands now. `wasted_usd`, `wasted_gpu_hours` and"
        " `usd_per_hour` can be summed over any rows. They are 0 for a false positive, and for an incident"
        " with `caused_by`, whose cause already counts its loss.",
        {
            "kind": "The [kind](detectors.md) of trouble",
            "severity": "The highest that it has reached: `info`, `warning` or `critical`",
            "blame": "`application`, `driver`, `hardware` or `unknown`",
            "cause": "The cause in a word or two, or null",
            "namespace workload team user_name": "Whose work it is about. Null where there is none",
            "nodes": "The nodes that it blames",
            "started_at": "When the trouble began",
            "opened_at": "When Warpvane found the trouble",
            "alerted_at": "When it became an alert, or null",
            "resolved_at": "When it ended. Null while it is open",
            "resolution": "How it ended. `manual` and `false_positive` mean that a person ended it",
            "caused_by": "The `id` of the alert that inhibits it, or null",
            "summary action": "What happened, and what to do. The wording may change",
            "handled": "What a person last did: `acknowledged`, `resolved` or `false_positive`."
            " Null again if the incident then gets more severe or reopens",
            "handled_by": "Who did that",
            "handled_at": "When they did it",
            "blocked_gpus": "How many GPUs it stops or slows",
            "adds_up": "True unless it is a symptom or a false positive."
            " Filter on it to count each trouble once",
            "wasted_usd wasted_gpu_hours": "The [estimated loss](cost.md#the-loss-on-an-incident) so far."
            " It is a part of the ledger's cost, and no extra charge",
            "usd_per_hour": "How fast the loss grows. 0 once the incident has ended",
            "estimate_usd": "The loss as `warpvane incidents` shows it, whether or not it adds up."
            " Don't sum this column",
            "revision": "Its latest revision",
            "occurrences": "How often the trouble has come."
            " An incident that reopens keeps its row, and its `resolved_at` is null again",
            "cleared_at": "Set while trouble that keeps coming back is away and its incident stays open",
            "pods": "Up to 16 of its run's pods, with those on the blamed GPUs first",
            "pod_count": "How many pods the run has",
            "slurm_job pool": "Its Slurm job and its pool. Null where there is none",
            "affected": "The work that a hardware, driver or node fault hit, as a list of objects",
            "quieted_by": "The `id` of the lesson that keeps it quiet, or that did until it ended",
        },
    ),
    "report_timeline": Description(
        "One row is a revision of an incident. People's actions make revisions, and a loss that merely grows"
        " makes none. Filter on `incident_id`, `changed_at` or `handled`. The other columns are read out of"
        " each row's event, which is slow over many rows.",
        {
            "revision": "Counts from 1, in order",
            "changed_at": "When the revision happened",
            "change": "`opened`, `changed` or `resolved`",
            "severity summary caused_by resolution": "As in `report_incidents`, at that revision",
            "handled handled_by note": "What a person did, who, and why. `handled` may also be"
            " `false_positive_undone`. Null unless that action made this revision",
            "event": "The whole [CloudEvent](topic.md#events)",
        },
    ),
    "report_gpu_placements": Description(
        "One row is one card's unbroken stay in one slot. It begins when a node's inventory first lists the"
        " card there. It ends when the inventory stops listing the card, when its UUID turns up elsewhere, or"
        " at the last sample of a node that has left the fleet. A card with neither serial nor UUID is known"
        " only by its slot and model, so a swap for the same model goes unseen. A node gets at most 256 new"
        " rows a day.",
        _CARD
        | {
            "serial": "Null where the driver or exporter gives none, as for GeForce cards and recordings."
            " The GPUs of one board may share a serial",
            "uuid model": "The card's UUID and model. Null where unknown",
            "seen_from seen_until": "The stay. `seen_until` is null while the card is there",
        },
    ),
    "report_gpu_incidents": Description(
        "One row is a GPU that an incident blames. An Xid that names only a PCI address is put down to the"
        " card that sat there at the time, or that its node listed there within ten minutes. Where there was"
        " none, the row has the address and no card. An alert has rows for its own GPUs, and the incidents"
        " that it inhibits have rows under their own ids. All `own_` columns are null where the incident has"
        " no entry for this GPU alone.",
        _CARD
        | {
            "serial uuid model": "The card, as far as it is known",
            "kind severity opened_at resolved_at resolution caused_by summary adds_up": "The incident's, as"
            " in `report_incidents`",
            "blame": "What is to blame for this GPU's fault",
            "xid_codes": "The codes that this GPU logged during the incident, ascending",
            "own_severity own_cause own_summary own_action": "This GPU's own fault. Use these to assess a"
            " card, since an incident's fields are those of its worst GPU",
            "own_started_at": "When this GPU's fault began",
            "own_resolved_at": "When this GPU recovered by itself. Where it is null, see `resolved_at`",
            "own_facts": "The figures that were measured on this GPU",
            "own_namespace own_workload own_team own_user": "The work that this GPU's fault last hit",
        },
    ),
    "report_nodes": Description(
        "One row is a node as it stands now.",
        {
            "pool": "Its pool. Empty where there is none",
            "state": "One of the six [states](nodes.md)",
            "since": "When that state began",
            "out_since": "When the node stopped taking work. Null while it takes work",
            "scheduler": "`kubernetes` or `slurm`. Null for a bare host",
            "source changed_by reason": "Those of its last entry in `report_node_history`",
            "repair_step": "Null unless automation holds the node. Then it is `draining`, `in_repair`,"
            " `checking`, `kept_out` or `returning`",
        },
    ),
    "report_node_history": Description(
        "One row is an entry in a node's history, with the period for which it held. A node's periods neither"
        " overlap nor leave gaps, so those that are `out_of_service` add up to its time out of service.",
        {
            "id": "Orders a node's entries, even those of one moment",
            "pool": "The node's pool at the time",
            "previous_state state": "The states before and after, which may be equal. The first is null when"
            " the node was first seen, and the second when it left",
            "started_at ended_at": "The period. `ended_at` is null for the node's last entry",
            "out_of_service": "Whether the node took no work."
            " A `failed` node that nobody has cordoned still takes work",
            "source changed_by reason": "What or who changed the state, and why",
            "incident_ids": "The node's faults, or those that it was taken out for",
            "repair_step": "Set where the entry is a step of automation",
        },
    ),
    "report_runs": Description(
        "One row is a run. It has the columns of the run's last attempt, but `queued_at` and `started_at` are"
        " those of its first.",
        _ATTEMPT | {"failed_attempts": "How many of its attempts have a cause of failure"},
    ),
    "report_run_attempts": Description(
        "One row is one attempt at a run. Each restart or requeue begins another.", _ATTEMPT
    ),
    "report_ledger": Description(
        "One row is an hour of one owner's GPU time, in one [state](cost.md#the-ledger) and at one price.",
        _LEDGER
        | {
            "minute minutes": "The start and length of the part of the hour that it covers; mostly 0 and 60",
            "adjustment": "The `id` in `report_adjustments`, or null. An adjustment's row may be negative",
        },
    ),
    "report_ledger_days": Description(
        "The same sums as `report_ledger`, by day and from far fewer rows. For days in another time zone than"
        " UTC, sum the hours.",
        _LEDGER,
    ),
    "report_ledger_months": Description(
        "The same sums as `report_ledger`, by month and without the workload.",
        _LEDGER | {"month": "The month's first day, in UTC"},
    ),
    "report_settled": Description(
        "The same sums as `report_ledger`, over a [closed month](cost.md#closing-a-month) in the billing time"
        " zone. Its rows never change.",
        _LEDGER | {"month": "The month, as in `2026-04`"},
    ),
    "report_goodput": Description(
        "One row is an hour of one run's held GPU time, by what became of it. A run may have several rows for"
        " an hour. [Goodput](goodput.md) is"
        " `SUM(useful_gpu_hours) / NULLIF(SUM(useful_gpu_hours + lost_gpu_hours), 0)`.",
        _GOODPUT,
    ),
    "report_goodput_days": Description(
        "The same sums as `report_goodput`, by day, without the run and from far fewer rows.", _GOODPUT
    ),
    "report_closed_months": Description(
        "One row is a [closed month](cost.md#closing-a-month).",
        {
            "month timezone": "The month, as in `2026-04`, and the time zone that it was closed in",
            "starts_at ends_at": "The month's bounds",
            "total": "What was booked in `currency`, rounded to cents",
            "unallocated": "The policy for unallocated cost that it was closed under: `apart` or `shared`",
            "closed_at": "When it was closed",
            "closed_by note": "Who closed it, and their note",
            "other_currencies": "The total in each other currency that the month was booked in, as in"
            ' `{"EUR": 26.25}`. Usually `{}`',
        },
    ),
    "report_adjustments": Description(
        "One row is what a repricing or late data did to one month.",
        {
            "id": "Names one repricing, or all late data of one cluster",
            "kind": "`reprice` or `late_data`",
            "for_month": "The month whose time it corrects",
            "posted_month": "The month whose total it moves",
            "gpu_hours amount": "By how much it moves the time and the money",
            "made_at": "When it was last added to",
            "made_by reason": "Who made it, and why",
        },
    ),
    "report_silences": Description(
        "One row is a silence.",
        {
            "matcher": "What it matches",
            "starts_at ends_at": "The period for which it holds",
            "created_at": "When it was made",
            "reason created_by": "Why it was made, and by whom",
            "ended_by": "Who ended it early, or null",
        },
    ),
    "report_lessons": Description(
        'One row is what was [learned](tuning.md) from one "not a problem".',
        {
            "kind namespace workload team user_name": "The trouble that it keeps quiet",
            "pool": "The only pool in which it holds, or null",
            "incident_id": "The incident that was marked",
            "extent": "How bad that incident was: its severity, causes, symptoms, GPUs and sizes",
            "created_at ends_at": "The period for which it is in force",
            "created_by note": "Who marked the incident, and their note",
            "ended_by": "Who undid the lesson, or null",
        },
    ),
    "report_deliveries": Description(
        "One row is a message to one channel.",
        {
            "channel": "The channel's name",
            "subject_id": "The id of an incident, or of a summary of several",
            "revision": "The incident's revision. Null for a summary",
            "reason": "Why it was to be sent, such as `alert`, `update` or `resolved`."
            " It is `event` for the anomaly topic",
            "severity": "The severity that the message tells of",
            "state": "`pending`, `sent`, `refused`, `folded` into another message, or `dropped`",
            "attempts": "How often sending was tried",
            "created_at": "When it was queued",
            "last_error": "Why the last try failed, or null",
        },
    ),
}
