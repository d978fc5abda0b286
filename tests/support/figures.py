"""Works out the figures in an incident's sentence again, from the raw samples.

To add a phrase, write a function under `@phrase`. Each `#` in its pattern is a number, and each `@` a time in
minutes. The function returns what each of those should be: one value, or several that give its range.
"""

import re
from collections import defaultdict

import numpy as np

from detectors.registry import KINDS
from schemas.clock import to_datetime
from tests.support.scenarios import minute_of

_NUMBER = r"(\d[\d,]*(?:\.\d+)?)"
_DURATION = r"(\d+ (?:days|h(?: \d+ min)?|min|s))\b"
_UNIT_MINUTES = {"days": 1440, "h": 60, "min": 1, "s": 1 / 60}
_GPUS = re.compile(r"GPUs? (\d+(?:(?:, | and )\d+)*) on ([\w-]+)")
_OTHER_NAMES = re.compile(r"S?Xid \d+|replica \S+")
# A period is given to the minute, and a sample falls at either end of the time that it stands for.
_SLACK_MIN = 1.5
_UNJUDGED_MIN = -1, 0, 0.01
# Everything in the fleet is still healthy by then.
_HEALTHY_UNTIL_MIN = 60
_GIB = 1024

_PHRASES = defaultdict(list)


def phrase(pattern, *kinds):
    compiled = re.compile(pattern.replace("#", _NUMBER).replace("@", _DURATION))

    def register(function):
        for kind in kinds:
            _PHRASES[kind].append((compiled, function))
        return function

    return register


def _read(text):
    """A figure, and how far rounding may have moved it."""
    if parts := re.findall(r"(\d+) (days|h|min|s)", text):
        minutes = sum(int(count) * _UNIT_MINUTES[unit] for count, unit in parts)
        return minutes, max(_SLACK_MIN, 720 * ("days" in text))
    return float(text.replace(",", "")), 0.51 * 10 ** -len(text.partition(".")[2])


def about(value, share):
    return np.min(value) * (1 - share), np.max(value) * (1 + share)


class Sentence:
    """One sentence, with the samples of the GPUs that it names since their trouble began."""

    def __init__(self, incident, fleet):
        self.incident, self.fleet = incident, fleet
        self.text = (incident.own or incident).summary
        named = _GPUS.search(self.text)
        self.node = fleet.get(named[2] if named else next(iter(incident.nodes), None))
        self.all_gpus = list(range(self.node.shape[1])) if self.node else []
        blamed = [gpu.index for gpu in incident.gpus] or self.all_gpus
        self.gpus = [int(each) for each in re.findall(r"\d+", named[1])] if named else blamed
        self.peers = [each for each in self.all_gpus if each not in self.gpus]
        own = [
            each for each in incident.faults if not each.link and {g.index for g in each.gpus} & {*self.gpus}
        ]
        self.start = minute_of(min((each.started_at for each in own), default=incident.began_at))
        self.end = minute_of(incident.last_seen_at)

    def samples(self, metric, start, stop, gpus=None):
        minute = self.node.minute
        return self.node.values[metric][(minute >= start) & (minute < stop)][:, gpus or self.gpus]

    def over_period(self, function):
        """The range of `function(start, stop)`, with and without the sample at either end."""
        values = [
            function(start, self.end + shift)
            for start in (self.start, self.start + 1)
            for shift in _UNJUDGED_MIN
        ]
        return min(values), max(values)

    def mean(self, metric, gpus=None):
        return self.over_period(lambda *period: self.samples(metric, *period, gpus).mean())

    def median_of(self, metric, gpus):
        return self.over_period(lambda *period: np.median(self.samples(metric, *period, gpus), axis=1).mean())

    def last(self, metric):
        """By sample and GPU, those that may have been the latest."""
        return self.samples(metric, self.end + min(_UNJUDGED_MIN) - 1, self.end + max(_UNJUDGED_MIN))

    def healthy(self, metric):
        return self.samples(metric, 0, _HEALTHY_UNTIL_MIN).mean()

    def runs(self):
        """The start and end, in minutes, of each run that has held its first GPU."""
        seen = self.node.minute < self.end + _SLACK_MIN
        minutes, runs = self.node.minute[seen], self.node.run_ids[seen, self.gpus[0]]
        step = self.node.every_s / 60
        return [
            (minutes[runs == run][0], minutes[runs == run][-1] + step) for run in dict.fromkeys(runs) if run
        ]

    def mistakes(self):
        unexplained = _OTHER_NAMES.sub("", _GPUS.sub("", self.text))
        for pattern, function in _PHRASES[self.incident.kind]:
            if found := pattern.search(unexplained):
                unexplained = unexplained.replace(found[0], " ", 1)
                for text, truth in zip(found.groups(), function(self), strict=True):
                    value, rounding = _read(text)
                    if not np.min(truth) - rounding <= value <= np.max(truth) + rounding:
                        yield f"{text} in {found[0]!r} should be {np.round(truth, 1)}: {self.text}"
        for figure in re.findall(_NUMBER, unexplained):
            yield f"no phrase in tests/support/figures.py checks {figure}: {self.text}"


@phrase("at # MHz on average", "throttling")
def _clock(said):
    return [said.mean("sm_clock_mhz")]


@phrase("#% below (?:its|their) peers' # MHz", "throttling")
def _below_peers(said):
    own, peers = said.mean("sm_clock_mhz"), about(said.median_of("sm_clock_mhz", said.peers), 0.005)
    return 100 * (1 - np.divide.outer(own, peers)), peers


@phrase("#% below the usual # MHz", "throttling")
def _below_usual(said):
    usual = about(said.healthy("sm_clock_mhz"), 0.01)
    return 100 * (1 - np.divide.outer(said.mean("sm_clock_mhz"), usual)), usual


@phrase("#% below (?:its|their) top # MHz", "throttling")
def _below_top(said):
    top = said.last("max_sm_clock_mhz")
    return 100 * (1 - np.divide.outer(said.mean("sm_clock_mhz"), top)), top


@phrase("last read # W against a limit of # W", "throttling")
def _false_power(said):
    return said.last("power_w"), said.last("power_limit_w")


@phrase("power (?:limit|cap) of # W", "throttling")
def _power_limit(said):
    return [said.mean("power_limit_w")]


@phrase("drawing # W on average", "throttling")
def _power(said):
    return [said.mean("power_w")]


@phrase("(?:last at|last read only|steady load, to) # °C", "throttling", "overheating")
def _last_temperature(said):
    return [said.last("temperature_c")]


@phrase("(?:too hot, at|averaged) # °C", "overheating", "hotspot")
def _temperature(said):
    return [said.mean("temperature_c")]


@phrase("a limit of # °C", "overheating")
def _h100_limit(_):
    return [87]


@phrase("all # GPUs", "throttling", "imbalance")
@phrase("^# GPUs? of", "hang")
@phrase("its # GPUs", "node_silent")
@phrase("# working GPUs", "gpus_unadvertised")
def _node_size(said):
    return [len(said.all_gpus)]


@phrase("offered only #", "gpus_unadvertised")
def _offered(said):
    return [said.node.extra[-1].event.objects[0].advertised["nvidia.com/gpu"]]


@phrase("reading #%", "hang")
def _spinning(said):
    return [said.mean("utilization_pct", said.peers)]


@phrase("at # W against # W at work", "hang")
def _waiting_power(said):
    return said.mean("power_w", said.peers), about(said.healthy("power_w"), 0.01)


@phrase("at #% utilisation against #%", "imbalance")
def _straggler(said):
    return said.mean("utilization_pct"), said.median_of("utilization_pct", said.peers)


@phrase("averaged #% SM activity", "underutilized")
def _sm_activity(said):
    return [said.mean("sm_activity_pct")]


@phrase("averaged #%", "underutilized", "baseline_shift", "hotspot")
def _utilization(said):
    return [said.mean("utilization_pct")]


@phrase("its usual #%", "baseline_shift")
def _usual_utilization(said):
    return [about(said.healthy("utilization_pct"), 0.02)]


@phrase("under # workloads", "hotspot")
def _sharers(_):
    return [2]


@phrase("about # like GPUs?", "hotspot")
def _spare_gpus(said):
    def spare(start, stop):
        counts = sum(
            ((each.values["utilization_pct"] == 0) & ~each.run_ids.astype(bool)).sum(axis=1)
            for each in said.fleet.values()
        )
        return counts[(said.node.minute >= start) & (said.node.minute < stop)].mean()

    return [said.over_period(spare)]


@phrase("# GiB (?:is |was )?in use", "idle_holding", "underutilized")
def _memory_in_use(said):
    return [said.last("memory_used_mib").sum(axis=1) / _GIB]


@phrase("had # GiB in use", "memory_left_behind")
def _memory_left(said):
    return [said.node.left_mib[said.gpus].sum() / _GIB]


@phrase("risen by # GiB in @", "memory_leak")
def _leaked(said):
    """Any recent part of the leak will do, so the period is the sentence's own."""
    minutes, _ = _read(re.search(f"GiB in {_DURATION}", said.text)[1])
    starts = said.end - minutes + np.array([-_SLACK_MIN, _SLACK_MIN])
    risen = [np.ptp(said.samples("memory_used_mib", start, said.end)) / _GIB for start in starts]
    return risen, (0, said.end - _HEALTHY_UNTIL_MIN)


@phrase("at # of # GiB, and runs out in about @", "memory_leak")
def _outlook(said):
    used, total = said.last("memory_used_mib"), said.last("memory_total_mib").max()
    per_minute = np.diff(said.samples("memory_used_mib", said.start, said.end), axis=0)
    return used / _GIB, total / _GIB, about((total - used.max()) / per_minute, 0.05)


@phrase("jumped to # of # GiB", "memory_spike")
def _spike(said):
    highest = said.samples("memory_used_mib", said.start, said.end).max()
    return highest / _GIB, said.last("memory_total_mib") / _GIB


@phrase("usual peak is # GiB", "memory_spike")
def _usual_peak(said):
    return [said.samples("memory_used_mib", 0, _HEALTHY_UNTIL_MIN).max() / _GIB]


@phrase("lasted @, against @ in its last # runs", "outlier_run")
def _long_run(said):
    *earlier, (started, _) = said.runs()
    return said.end - started, np.median(np.diff(earlier)), len(earlier)


@phrase("stopped # times in @, last(?: on )? after @", "crash_loop")
def _short_runs(said):
    ended = [(start, stop) for start, stop in said.runs() if stop <= said.end]
    since = [stop for _, stop in ended if stop >= minute_of(said.incident.began_at)]
    return len(since), since[-1] - since[0], ended[-1][1] - ended[-1][0]


@phrase("failed # times in @ under # workloads", "repeat_offender")
def _offences(said):
    minutes = [
        each
        for each in (minute_of(to_datetime(line.time_ms)) for line in said.node.extra)
        if each <= said.end
    ]
    ticks = np.searchsorted(said.node.minute, minutes)
    return len(minutes), minutes[-1] - minutes[0], len(set(said.node.run_ids[ticks, said.gpus[0]]))


@phrase("# new uncorrectable", "memory_errors")
def _uncorrected(said):
    return [np.ptp(said.samples("ecc_uncorrected", 0, said.end))]


@phrase("# (?:corrected )?(?:memory )?errors a minute", "memory_errors")
def _corrected_rate(said):
    return [_rate(said, "ecc_corrected")]


@phrase("# PCIe replays a minute", "link_errors")
def _replay_rate(said):
    return [_rate(said, "pcie_replays")]


def _rate(said, counter):
    return said.over_period(
        lambda start, stop: np.diff(said.samples(counter, start - 1, stop), axis=0).mean()
    )


@phrase("only # of # NVLinks", "link_errors")
def _nvlinks(said):
    return said.mean("nvlinks_up"), said.healthy("nvlinks_up")


@phrase("waited @ for # nvidia.com/gpu", "queue_stalled")
def _waited(said):
    _, pod = said.fleet["unlisted"].extra[-1].event.objects
    return said.end - minute_of(to_datetime(pod.created_ms)), pod.requests["nvidia.com/gpu"]


def _served(said, level, node=None):
    (served,) = (node or said.node).served
    levels = served.levels[level][(served.minute >= said.start) & (served.minute <= said.end)]
    return levels.min(), levels.max()


@phrase("holds # requests", "hang")
def _held_requests(said):
    return [np.add(_served(said, "running"), _served(said, "waiting"))]


@phrase("put out # tokens a second for @ with # requests running, against its peers' # with #", "imbalance")
def _slow_replica(said):
    own, peer = (
        [_served(said, level, node) for level in ("output", "running")]
        for node in (None, said.fleet["lagging-1"])
    )
    return own[0], *_since_it_began(said), own[1], *peer


@phrase("been #% full for @, with # preemptions a minute", "kv_cache_full")
def _full_cache(said):
    return (
        np.multiply(_served(said, "cache"), 100),
        *_since_it_began(said),
        np.multiply(_served(said, "preemptions"), 60),
    )


def _since_it_began(said):
    return [said.end - said.start]


# Last, so that a phrase with a period of its own comes first. This ties the others to the period named.
phrase("(?:for|in) @", *KINDS)(_since_it_began)
