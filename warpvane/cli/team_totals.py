"""`team-totals`: the Faust job."""

import asyncio
import logging
import os

from schemas.errors import UserError
from warpvane.cli.shared.options import ConfigOption, KafkaOption, ListenOption, settings_from, warn
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.probe import PlainProbe
from warpvane.settings.all import Settings

_INSTALL = "install Warpvane with its `faust` extra, as in pip install '.[faust]'"


def team_totals(kafka: KafkaOption = None, listen: ListenOption = None, config: ConfigOption = None) -> None:
    """Keep each team's open incidents and money lost in a compacted topic. Needs the `faust` extra.

    Example: warpvane team-totals --kafka 127.0.0.1:9092
    """
    asyncio.run(_run(settings_from(config, kafka=kafka, listen=listen)))


async def _run(settings: Settings) -> None:
    stop = stop_on_signal()
    try:
        from stream_jobs.team_totals.job import TeamTotalsJob
    except ImportError as error:
        raise UserError(f"team-totals can't load Faust ({error}); {_INSTALL}") from error
    app = TeamTotalsJob(settings.kafka, settings.worker.session_timeout_s).app
    await app.prepare()
    log_to_stderr(settings.service.log_format)
    try:
        async with monitored(settings.service, PlainProbe(app.problem)):
            await app.run(stop)
        status = 0
    except UserError as error:
        warn(str(error))
        status = 2
    except Exception:
        logging.getLogger(__name__).exception("team-totals has failed")
        status = 1
    # An ordinary exit cancels Faust's tasks, which restart, and waits for its thread.
    os._exit(status)
