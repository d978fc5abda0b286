"""The floor: consumes and decodes what the worker does, with its fetch settings, and nothing more."""

import asyncio
import sys
from pathlib import Path

from aiokafka import AIOKafkaConsumer

from schemas.wire import decode_record
from stream_jobs.worker import FETCH_OPTIONS


async def _consume(address: str, progress: Path, topics: list[str]) -> None:
    count = 0
    async with AIOKafkaConsumer(
        *topics, bootstrap_servers=address, auto_offset_reset="earliest", **FETCH_OPTIONS
    ) as consumer:
        while True:
            batches = await consumer.getmany(timeout_ms=1000)
            for records in batches.values():
                for record in records:
                    decode_record(record.timestamp, record.value)
                count += len(records)
            if not batches:
                progress.write_text(str(count))


if __name__ == "__main__":
    asyncio.run(_consume(sys.argv[1], Path(sys.argv[2]), sys.argv[3:]))
