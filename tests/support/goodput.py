"""Jobs whose troubles come at random, and overlap."""

from tests.support.scenarios import IDLE, WAITING, Scenario


def random_jobs(rng, minutes=70):
    jobs = []
    for node in "abc":
        job = Scenario(minutes, node=node, every_s=rng.choice((10, 30)), seed=rng.randrange(1000))
        job.held_by(f"{node}-0").checkpoints(rng.uniform(12, 30), rng.uniform(0.3, 3))
        for number in range(1, 7):
            start = rng.uniform(3, minutes - 5)
            stop, gpu = start + rng.uniform(1, 25), rng.randrange(4)
            match rng.randrange(7):
                case 0 | 1:
                    job.set(start, stop, **WAITING)
                case 2:
                    job.set(start, stop, [gpu], sm_clock_mhz=1200, power_w=450)
                case 3:
                    job.set(start, stop, **IDLE)
                case 4:
                    job.held_by(f"{node}-{number}", start).set(start, start + rng.uniform(1, 6), **IDLE)
                case 5:
                    job.xid(start, 79, gpu).set(start, stop, **WAITING).set(start, stop, [gpu], **IDLE)
                case 6:
                    job.silent(start, start + rng.uniform(1, 6))
        jobs.append(job)
    return jobs
