"""Kills, pauses and partitions etcd, servers and clients under load: `python -m tests.chaos.run FAULTS [SEED]`.

It needs root. One process of each kind may be at fault at the same time.
"""

import contextlib
import itertools
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.load import Load, ask
from tests.chaos.world import world
from tests.support.cluster import until
from tests.volumes import rig

FAULT_S = (1.0, 5.0)  # On both sides of a lease.


@contextlib.contextmanager
def kill(_world, victim, _rng):
    victim.kill()
    yield
    victim.start()


@contextlib.contextmanager
def pause(_world, victim, _rng):
    victim.process.send_signal(signal.SIGSTOP)
    yield
    victim.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def partition(world, victim, rng):
    """From all the others, from etcd, or from the servers. Users still reach it."""
    groups = [world.processes, world.servers, world.processes if victim in world.clients else world.etcd]
    machine = world.machines[victim.name]
    machine.cut_off_from(world.machines[other.name] for other in rng.choice(groups) if other is not victim)
    yield
    machine.cut_off_from(())


def _choose(world, group, rng):
    if group is world.servers and rng.random() < 0.75:
        named = ask(rng.choice(group), "GET", "status/leader")[1]
        return next((server for server in group if server.rpc_address == named), group[0])
    return rng.choice(group)


def _torment(world, load, group, count, rng, numbers):
    faults = [kill, pause, partition]
    rng.shuffle(faults)
    for fault in itertools.islice(itertools.cycle(faults), count):
        victim, seconds = _choose(world, group, rng), rng.uniform(*FAULT_S)
        print(f"{time.strftime('%X')} {next(numbers):3} {fault.__name__} {victim.name} for {seconds:.1f} s", flush=True)
        with fault(world, victim, rng):
            time.sleep(seconds)
        healed_s = time.monotonic()
        until(f"{victim.name} to recover", lambda victim=victim: victim.process.poll() is not None or victim.healthy())
        assert victim.process.poll() is None, f"{victim.name} exited:\n{(victim.home / 'log').read_text()[-2000:]}"
        until("writes to resume", lambda healed_s=healed_s: load.last_write_began_s > healed_s)


def run(faults, seed):
    """Raises AssertionError if a promise was broken."""
    rig.need_loop_devices()
    with world() as made:
        load, groups, numbers = Load(made), (made.servers, made.etcd, made.clients), itertools.count(1)
        load.deploy()
        with load.running(), ThreadPoolExecutor() as pool:
            counts = [len(range(lane, faults, len(groups))) for lane in range(len(groups))]
            lanes = [
                pool.submit(_torment, made, load, group, counts[lane], random.Random(f"{seed}/{lane}"), numbers)
                for lane, group in enumerate(groups)
            ]
        for lane in lanes:
            lane.result()
        load.settle()
        found = list(load.violations())
        found += [f"{a.name} logged a fault" for a in (*made.servers, *made.clients) if "Traceback (most" in a.log]
        print(load.summary())
        assert not found, f"seed {seed}:\n" + "\n".join(found[:20])
        return f"After {faults} faults, nothing was lost or doubled"


if __name__ == "__main__":
    chosen = int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(1_000_000)
    print(f"seed {chosen}")
    print(run(int(sys.argv[1]), chosen))
