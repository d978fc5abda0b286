"""Each fault does its harm, and undoes what a supervisor can't. None waits for the services to recover."""

import signal
from contextlib import contextmanager

import psycopg

from tests.chaos.rig import SESSION_S, SIMULATED
from tests.support.alerting import DOWN


def _busy_worker(rig):
    def find():
        return [each for each in rig.those("worker") if set(each.clusters()) & set(SIMULATED)]

    return rig.chance.choice(rig.wait(find, "a worker that has a cluster"))


@contextmanager
def _frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def _log_an_xid(rig):
    rig.xids_logged += 1
    line = f"NVRM: Xid (PCI:0000:1a:00): 48, pid={rig.xids_logged}, an uncorrectable double bit error"
    rig.chance.choice(rig.nodes).log(line)


def kill_a_worker(rig):
    _busy_worker(rig).kill()


def kill_a_worker_in_mid_commit(rig):
    """It has stored its offset and its incidents, and waits for our lock to write its ledger."""
    waiting = (
        "SELECT application_name FROM pg_stat_activity "
        "WHERE wait_event = 'relation' AND query LIKE '%UPDATE ledger %'"
    )

    def caught():
        rig.feeder.keep_going()
        return rig.sql("chaos", waiting)

    with psycopg.connect(rig.url("chaos")) as connection:
        connection.execute("LOCK TABLE ledger IN EXCLUSIVE MODE")
        (name,), *_ = rig.wait(caught, "a worker to reach the ledger", 400)
        for each in rig.running:
            if each.name == name:
                each.kill()


def freeze_a_worker_past_its_session(rig):
    """With PgBouncer held for a moment first, it is caught on its way to a commit."""
    worker = _busy_worker(rig)
    owned = worker.clusters()
    with _frozen(rig.bouncer):
        rig.pause(1.5)
        worker.process.send_signal(signal.SIGSTOP)
    try:
        rig.pause(SESSION_S + 1)
        others = [each for each in rig.those("worker") if each is not worker]
        rig.wait(lambda: set(owned) <= {name for each in others for name in each.clusters()}, "a takeover")
        rig.pause(2)
    finally:
        worker.process.send_signal(signal.SIGCONT)


def add_a_worker(rig):
    rig.add_worker()


def remove_a_worker(rig):
    if len(rig.those("worker")) < 3:
        rig.add_worker()
    rig.stop(_busy_worker(rig))


def restart_postgres(rig):
    rig.postgres.stop(rig.chance.choice([signal.SIGINT, signal.SIGQUIT]))
    _log_an_xid(rig)
    rig.pause(rig.chance.uniform(0, 3))
    rig.postgres.start()


def kill_the_broker(rig, seconds=None):
    rig.broker.stop()
    _log_an_xid(rig)
    rig.pause(seconds or rig.chance.uniform(0, 3))
    rig.broker.start()


def freeze_the_broker(rig):
    with _frozen(rig.broker):
        _log_an_xid(rig)
        rig.pause(rig.chance.uniform(6, 8))


def kill_notify(rig):
    rig.webhook.outage = DOWN
    rig.pause(1)
    rig.those("notify")[0].kill()
    rig.webhook.outage = None


def kill_a_collector(rig):
    _log_an_xid(rig)
    rig.pause(rig.chance.uniform(0, 1))
    rig.chance.choice(rig.those("collector")).kill()


FAULTS = (
    kill_a_worker,
    kill_a_worker_in_mid_commit,
    freeze_a_worker_past_its_session,
    add_a_worker,
    remove_a_worker,
    restart_postgres,
    kill_the_broker,
    freeze_the_broker,
    kill_notify,
    kill_a_collector,
)
