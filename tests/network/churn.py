"""Kills, stops, partitions, restarts and rejoins among hosts that are namespaces. Needs root.

    python tests/network/churn.py --faults 1000 [--seed 1]
    python tests/network/churn.py --faults 500 --rejoins

After each fault all hosts must be one group again in time. No sum may be wrong, and no group may
finish a step that it began after a later group had finished one. With --rejoins the faults are only
kills and departures, and spare host 0, whose descriptors, threads and memory are then shown.
"""

import argparse
import collections
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent))
from support.hosts import Hosts

HOSTS, HOST_TIMEOUT, DEADLINE = 6, 2, 90
FAULTS = {"kill": 8, "leave": 3, "two_kills": 3, "kill_in_rejoin": 3, "stop": 3, "partition": 4}


class Churn:
    def __init__(self, hosts, seed):
        self.hosts, self.rng = hosts, random.Random(seed)
        self.changed = threading.Condition()
        self.processes, self.latest, self.is_outside = {}, {}, {}
        self.spans = {}  # By group: when its first step ended, and when its last began.
        self.wrong, self.log = [], collections.deque(maxlen=200)
        self.pauses, self.recoveries, self.uses = [], [], []
        self.counts = collections.Counter()
        self.killed = None

    def start(self, host, role="newcomer"):
        command = sys.executable, Path(__file__).with_name("churn_rank.py"), HOSTS, role
        settings = {"AIOCOLL_SECRET": "s", "AIOCOLL_HOST_TIMEOUT": HOST_TIMEOUT}
        process = self.processes[host] = self.hosts.spawn(host, *command, **settings)
        self.hosts.processes.remove(process)  # Its threads here read its output.
        for stream, hear in ((process.stdout, self.hear), (process.stderr, self.note)):
            threading.Thread(target=self.follow, args=(host, stream, hear), daemon=True).start()

    def follow(self, host, stream, hear):
        with stream:
            for line in stream:
                with self.changed:
                    hear(host, line)
                    self.changed.notify_all()

    def note(self, host, line):
        self.log.append(f"{time.monotonic():.3f} host {host}: {line.rstrip()}")
        if line.startswith("Traceback"):
            self.wrong.append(f"host {host} has a traceback")

    def hear(self, host, line):
        told = json.loads(line)
        if "pause" in told:
            self.pauses.append(told["pause"])
        elif "is_outside" in told:
            self.is_outside[host] = told["is_outside"]
        else:
            self.latest[host] = told
            done, began = self.spans.get(told["group"], (told["done"], told["began"]))
            self.spans[told["group"]] = min(done, told["done"]), max(began, told["began"])
            if not told["is_right"] or len(told["hosts"]) <= HOSTS // 2:
                self.wrong.append(f"host {host} reports {told}")
            if self.killed and self.killed[0] not in told["hosts"]:
                self.recoveries.append(told["first_done"] - self.killed[1])
                self.killed = None

    def end(self, host):
        process = self.processes.pop(host)
        self.hosts.kill(process)
        process.wait()
        with self.changed:
            self.is_outside.pop(host, None)

    def wait(self, condition, what):
        with self.changed:
            has_come = self.changed.wait_for(lambda: condition() or self.wrong, DEADLINE)
            if self.wrong or not has_come:
                state = f"outside: {self.is_outside}\nlatest: {self.latest}"
                sys.exit("\n".join([*self.log, state, *(self.wrong or [f"HANG: {what}"])]))

    def is_dissolved(self):
        return all(self.is_outside.get(host) for host in self.processes)

    def wait_for_group(self, members):
        since = time.monotonic()

        def is_there():
            steps = [self.latest.get(host) for host in members]
            return all(s and s["began"] > since and {*s["hosts"]} == {*members} for s in steps)

        self.wait(lambda: is_there() or self.is_dissolved(), f"no group of {members}")

    def found(self):
        for host in list(self.processes):
            self.end(host)
        since = time.monotonic()
        for host in self.rng.sample(range(HOSTS), HOSTS):
            self.start(host, "founder")
        steps = self.latest.values()
        self.wait(lambda: sum(s["began"] > since for s in steps) == HOSTS, "no first group")

    def without(self, *victims):
        self.wait_for_group([host for host in range(HOSTS) if host not in victims])

    def kill(self, victim, _):
        self.killed = victim, time.monotonic()
        self.end(victim)
        self.without(victim)
        self.killed = None
        self.start(victim)

    def leave(self, victim, _):
        group = self.latest[victim]["group"]
        os.kill(self.processes[victim].pid, signal.SIGUSR1)
        self.wait(lambda: self.latest[victim]["group"] != group or self.is_dissolved(), "no rejoin")

    def two_kills(self, *victims):
        for victim in victims:
            self.end(victim)
            time.sleep(self.rng.uniform(0, 0.02))
        for victim in victims:
            self.start(victim)

    def kill_in_rejoin(self, victim, other):
        os.kill(self.processes[victim].pid, signal.SIGUSR1)
        time.sleep(self.rng.uniform(0, 0.12))
        self.end(victim := self.rng.choice([victim, other]))
        self.start(victim)

    def stop(self, victim, other):
        if self.rng.random() < 0.3:  # It may be stopped on its way back in, or beside that.
            os.kill(self.processes[self.rng.choice([victim, other])].pid, signal.SIGUSR1)
            time.sleep(self.rng.uniform(0, 0.12))
        os.kill(self.processes[victim].pid, signal.SIGSTOP)
        self.without(victim) if self.rng.random() < 0.4 else time.sleep(self.rng.uniform(0, 2.5))
        os.kill(self.processes[victim].pid, signal.SIGCONT)

    def partition(self, *victims):
        """Of 3 and 3 hosts, neither side may go on."""
        apart = self.rng.choice([victims[:1], victims] * 4 + [self.rng.sample(range(HOSTS), 3)])
        self.hosts.partition(apart)
        if len(apart) == 3:
            self.counts["even split"] += 1
            self.wait(self.is_dissolved, "a side of 3 goes on")
        elif self.rng.random() < 0.5:
            self.without(*apart)
        else:
            time.sleep(self.rng.uniform(0, 2.5))
        self.hosts.partition([])

    def strike(self, fault, spared):
        self.counts[fault] += 1
        victims = self.rng.sample(range(spared, HOSTS), 2)
        self.log.append(f"{time.monotonic():.3f} {fault} {victims}")
        time.sleep(self.rng.uniform(0, 0.01))
        getattr(self, fault)(*victims)
        self.without()
        if self.is_dissolved():
            self.counts["new start"] += 1
            if self.counts["new start"] > self.counts["even split"] and os.environ.get("VERBOSE"):
                print(*list(self.log)[-40:], sep="\n")
            self.found()
        self.uses.append(self.latest[0]["uses"])

    def check_one_group_at_a_time(self):
        spans = sorted(self.spans.values())
        for (_, last_began), (next_done, _) in itertools.pairwise(spans):
            if last_began > next_done:
                sys.exit(f"TWO GROUPS from {next_done:.3f} to {last_began:.3f}")

    def summarize(self, has_spared):
        print(", ".join(f"{name}: {count}" for name, count in self.counts.items()))
        print(f"{len(self.spans)} groups, one at a time; no hang, and no wrong sum")
        for name, times in (("SIGKILL to a collective", self.recoveries), ("accept", self.pauses)):
            if times:
                median, high, most = 1000 * np.percentile(times, [50, 95, 100])
                print(f"{name}: median {median:.0f} ms, 95% {high:.0f} ms, most {most:.0f} ms")
        for part in np.array_split(self.uses, 5) if has_spared else ():
            descriptors, threads, memory = np.median(part, axis=0)
            print(f"host 0: {descriptors:g} files, {threads:g} threads, {memory / 2**20:.1f} MiB")


def main(faults, seed, rejoins):
    weights = {"kill": 1, "leave": 3} if rejoins else FAULTS
    with Hosts(HOSTS) as hosts:
        churn = Churn(hosts, seed)
        try:
            churn.found()
            for fault in churn.rng.choices(list(weights), list(weights.values()), k=faults):
                churn.strike(fault, spared=int(rejoins))
        finally:
            for host in list(churn.processes):
                churn.end(host)
    churn.check_one_group_at_a_time()
    churn.summarize(rejoins)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rejoins", action="store_true")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    main(**vars(parser.parse_args()))
