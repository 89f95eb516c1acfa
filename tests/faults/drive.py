"""Brings faults on real ranks, at random points in random programs. `strikes.py` has the kinds.

    python tests/faults/drive.py --faults 1000 [--seed 0] [--mpi | --device]

The seed fixes the programs and where the faults are aimed; the timing is the machine's.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from faults.strikes import ENDINGS, FAILURES, FREEZE_SECONDS, LAST_WORDS, TIMEOUT, TOGETHER
from support import IS_OPEN_MPI, MPI_ENVIRONMENT, MPIRUN, TINY

RANK = Path(__file__).with_name("rank.py")
SIMULATOR = Path(__file__).parent.parent / "simulator"
DEADLINE = 90
STEPS = 60
JOBS_AT_ONCE = 4
SIGNALS = ["kill", "terminate"]
KINDS = [*SIGNALS, "stop", "freeze", "delay", "cancel", "ctrl_c", *ENDINGS, *TOGETHER]


def plan_job(seed, over_mpi, on_device):
    """Jobs take turns: ranks die or lag; ranks end or freeze; nothing happens that may fail."""
    rng = random.Random(seed)
    size, style = rng.randint(3, 4 if on_device else 6), 0 if on_device else seed % 3
    witness, *others = rng.sample(range(size), size)
    can_kill = IS_OPEN_MPI or not over_mpi
    plan = {"seed": seed, "size": size, "timeout": TIMEOUT, "closes": style == 1}
    plan |= {"witness": None, "options": None, "start_method": None, "is_harmless": style == 2}

    def anywhere(kinds):
        return [(rng.randrange(size), rng.randrange(STEPS), kind) for kind in kinds]

    if style == 0:
        first = rng.randrange(STEPS)  # The second may die while the others recover from the first.
        steps = first, first if rng.random() < 0.3 else rng.randrange(STEPS)
        faults = list(zip(others, steps, ["kill", rng.choice(SIGNALS)], strict=False)) * can_kill
        faults += anywhere(["stop", "delay", "cancel", "cancel"] * 2)
    elif style == 1:
        endings = [kind for kind in ENDINGS if can_kill or kind not in ("os._exit", "exec")]
        kinds = [*rng.sample(endings, 3), "freeze"][rng.random() < 0.5 :]
        faults = [(rank, rng.randrange(STEPS), kinds.pop()) for rank in others[: len(kinds)]]
        faults += anywhere(["cancel", "ctrl_c"])
        methods = [None] if over_mpi else [None, None, "fork", "forkserver", "spawn"]
        plan |= {"witness": witness, "start_method": rng.choice(methods)}
    else:
        kinds = [*TOGETHER, "withdraw"]
        faults = [(None, *each) for each in zip(rng.sample(range(STEPS), 4), kinds, strict=True)]
        faults += anywhere(["ctrl_c"] * 8 + ["cancel"] * 2)
        plan["timeout"] = DEADLINE / 3  # Which a busy machine must not reach.
    if on_device:
        plan["options"] = rng.choice([{}, {}, {"check": False}, {"transport": "shm"}])
    return plan | {"faults": faults}


def launch(plan, over_mpi):
    rng = random.Random(f"launch {plan['seed']}")
    tuning = rng.choice(["", TINY if plan["witness"] is None else ""])  # Last words need credit.
    if over_mpi:
        tuning += f",ranks_per_host={rng.choice([1, 2])}"
        launcher = [
            MPIRUN,
            *["--with-ft", "ulfm"] * IS_OPEN_MPI,
            "-n",
            plan["size"],
            sys.executable,
        ]
    elif plan["start_method"] is not None:
        launcher = [sys.executable]
    else:
        launcher = [sys.executable, "-m", "aiocoll", "run", "--keep-going", "-n", plan["size"]]
    # Under MPI, a rank that has failed then lets the others finish.
    environment = {"_AIOCOLL_TUNING": tuning, "AIOCOLL_GRACE": "inf"}
    paths = [RANK.parent, os.environ.get("PYTHONPATH")]  # PYTHONSAFEPATH may leave the first out.
    if plan["options"] is not None:
        paths.insert(0, SIMULATOR)
        environment["SIMULATOR_SEED"] = str(plan["seed"])
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    return subprocess.run(
        map(str, ["timeout", "-k", 10, DEADLINE, *launcher, RANK, json.dumps(plan)]),
        env=os.environ | MPI_ENVIRONMENT | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )


def judge_endings(plan, events, finished, over_mpi):
    endings = {event["ended"]: event["fault"] for event in events if "ended" in event}
    codes = {FAILURES[kind] for kind in endings.values() if kind in FAILURES}
    if over_mpi:  # mpirun counts a death as a failure, and has its own way to merge codes.
        assert finished.returncode or not codes, "a failure went unreported"
    else:
        codes = codes if codes and plan["start_method"] is None else {0}
        assert finished.returncode in codes, "its exit code is wrong"
    heard = {event["source"]: event["last_words"] for event in events if "source" in event}
    for rank, kind in endings.items():
        # MPI drops what is under way from a rank that it finds dead.
        assert heard.get(rank) == LAST_WORDS or (over_mpi and kind == "os._exit"), "sends were lost"
    closings = [event["closed_in"] for event in events if "closed_in" in event]
    assert max(closings, default=0) < FREEZE_SECONDS / 2, "closing waited for a frozen rank"


def judge(plan, finished, over_mpi):
    events = [json.loads(line) for line in finished.stdout.splitlines() if line.startswith("{")]
    assert finished.returncode != 124, "it hung"
    # multiprocessing prints a child's exception, whatever the hook is.
    planned = len(
        re.findall("^(strikes.PlannedError|KeyboardInterrupt: planned)", finished.stderr, re.M)
    )
    assert len(re.findall(r"(?<!\| )Traceback", finished.stderr)) == planned, "a rank raised"
    assert "simulator: " not in finished.stderr, "it broke a rule of CUDA or NCCL"
    judge_endings(plan, events, finished, over_mpi)
    counts = Counter(event.get("fault") or event.get("error") for event in events)
    ended = sum(bool({"finished", "left_out", "ended"} & event.keys()) for event in events)
    assert ended >= plan["size"] - sum(counts[kind] for kind in SIGNALS), "a rank vanished"
    assert not (plan["is_harmless"] and any("error" in event for event in events)), "it failed"

    # Whoever a rank counts in, and who got that far, has the same group.
    groups = {(e["generation"], e["rank"]): e["members"] for e in events if "members" in e}
    survivors = {event.get("finished") for event in events}
    for (generation, rank), members in groups.items():
        for member in survivors.intersection(members) if rank in survivors else ():
            assert groups.get((generation, member), members) == members, "shrink disagreed"
    del counts[None]
    return counts


def run_job(seed, over_mpi, on_device):
    plan = plan_job(seed, over_mpi, on_device)
    finished = launch(plan, over_mpi)
    try:
        return judge(plan, finished, over_mpi)
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {error}\n{finished.stdout}{finished.stderr}") from None


def count_faults(counts):
    return sum(counts[kind] for kind in KINDS)


def drive(faults, seed=0, over_mpi=False, on_device=False):
    """Runs jobs until that many faults have struck. Counts them, and the errors they caused."""
    counts = Counter()
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        while (wanted := faults - count_faults(counts)) > 0:
            seeds = range(seed, seed := seed + min(wanted // 8 + 1, 24))
            for each in pool.map(lambda job_seed: run_job(job_seed, over_mpi, on_device), seeds):
                counts += each
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mpi", action="store_true", help="under mpirun, on pretended hosts")
    parser.add_argument("--device", action="store_true", help="device arrays, on the simulator")
    arguments = parser.parse_args()
    totals = drive(arguments.faults, arguments.seed, arguments.mpi, arguments.device)
    print(f"{count_faults(totals)} faults, no hang and no wrong answer: {dict(totals)}")
