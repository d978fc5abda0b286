"""The Faust job, which is also the example of a consumer in docs/topic.md."""

import logging

import msgspec

from schemas.incidents import encode_json
from schemas.kafka import KafkaSettings, retention
from stream_jobs.team_totals.faust_app import FaustJob, Record
from stream_jobs.team_totals.shares import Share, TotalsByTeam, share_of

_log = logging.getLogger(__name__)
_decode_share = msgspec.json.Decoder(Share).decode
_COMPACTED = {"cleanup.policy": "compact"}


class TeamTotalsJob:
    def __init__(self, kafka: KafkaSettings, session_timeout_s: int) -> None:
        self._totals_topic = kafka.team_totals_topic
        self._shares_topic = kafka.team_shares_topic
        self._changelog_topic = f"{self._totals_topic}.changelog"
        topics = {
            kafka.anomaly_topic: retention(kafka.anomaly_retention_days),
            self._shares_topic: retention(kafka.anomaly_retention_days),
            self._changelog_topic: _COMPACTED,
            self._totals_topic: _COMPACTED,
        }
        self.app = FaustJob(self._totals_topic, kafka, topics, session_timeout_s)
        # A row for each incident rather than for each team, so that no value grows.
        self._latest = self.app.bytes_table(self._changelog_topic, on_recover=self._add_up)
        self._totals = TotalsByTeam()
        self.app.consume(kafka.anomaly_topic, self._gather)
        self.app.consume(self._shares_topic, self._count)

    async def _gather(self, record: Record) -> None:
        """A team's incidents are spread over the source's partitions, so they are brought into one."""
        try:
            share = share_of(record.value or b"")
        except ValueError as error:
            _log.warning(
                "skipped offset %d of %s[%d]: %s", record.offset, record.topic, record.partition, error
            )
            return
        await self.app.write(self._shares_topic, share.incident_id.encode(), encode_json(share))

    async def _count(self, record: Record) -> None:
        new = _decode_share(record.value or b"")
        row = self._latest.get(record.key)
        old = _decode_share(row) if row else None
        if old and old.revision >= new.revision:
            return
        changed = self._totals.after(old, new)
        # The row is written last: after a crash before that, the same totals are published again.
        for team, totals in changed.items():
            await self.app.write(self._totals_topic, (team or "").encode(), encode_json(totals))
        await self.app.write_row(self._latest, record.key, record.value)
        self._totals.teams |= changed

    def _add_up(self) -> None:
        self._totals = TotalsByTeam(map(_decode_share, self._latest.values()))
        _log.info("ready; incidents in the table: %d", len(self._latest))
