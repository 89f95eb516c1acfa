"""The benchmark's results as a table and as JSON. Measures nothing."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from aiocoll._cli.bench_measure import Measurement, Timing

FORMAT_VERSION = 1

_COLUMNS = ("size", "time us", "algbw GB/s", "busbw GB/s")
_MPI_COLUMNS = ("MPI time us", "MPI busbw", "speedup")
_COLUMN_WIDTH = 11


@dataclass(frozen=True)
class Setup:
    op: str
    dtype: str
    ranks: int
    transport: str
    mpi_library: str | None  # None unless MPI is measured too.


def table_header(setup: Setup) -> str:
    ranks = "1 rank" if setup.ranks == 1 else f"{setup.ranks} ranks"
    lines = [f"awaited {setup.op}, {setup.dtype}, {ranks}, transport {setup.transport}"]
    if setup.mpi_library is None:
        lines.append(_aligned([*_COLUMNS, "check"]))
    else:
        lines.append(f"against blocking mpi4py on {setup.mpi_library}")
        lines.append(_aligned([*_COLUMNS, *_MPI_COLUMNS, "check"]))
    return "\n".join(lines)


def table_row(measurement: Measurement) -> str:
    ours, mpi = measurement.aiocoll, measurement.mpi
    cells = [
        format_size(measurement.nbytes),
        f"{ours.seconds * 1e6:.2f}",
        f"{ours.algorithm_bandwidth / 1e9:.3f}",
        f"{ours.bus_bandwidth / 1e9:.3f}",
    ]
    if mpi is not None:
        cells += [
            f"{mpi.seconds * 1e6:.2f}",
            f"{mpi.bus_bandwidth / 1e9:.3f}",
            f"{measurement.speedup:.2f}x",
        ]
    verdict = "ok" if measurement.correct else "MPI WRONG" if ours.correct else "WRONG"
    return _aligned([*cells, verdict])


def table_footer(measurements: Sequence[Measurement]) -> str | None:
    mean = _mean_speedup(measurements)
    return None if mean is None else f"geometric mean speedup: {mean:.2f}x"


def json_document(setup: Setup, measurements: Sequence[Measurement]) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        **asdict(setup),
        "correct": all(measurement.correct for measurement in measurements),
        "geometric_mean_speedup": _mean_speedup(measurements),
        "results": [
            {
                "bytes": measurement.nbytes,
                "aiocoll": _timing_fields(measurement.aiocoll),
                "mpi": None if measurement.mpi is None else _timing_fields(measurement.mpi),
                "speedup": measurement.speedup,
            }
            for measurement in measurements
        ],
    }
    return json.dumps(document, indent=2)


def format_size(nbytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes % (1 << shift) == 0:
            return f"{nbytes >> shift} {unit}"
    return f"{nbytes} B"


def _timing_fields(timing: Timing) -> dict[str, object]:
    return {
        "time_us": timing.seconds * 1e6,
        "algbw_gb_per_s": timing.algorithm_bandwidth / 1e9,
        "busbw_gb_per_s": timing.bus_bandwidth / 1e9,
        "batches": timing.batches,
        "calls_per_batch": timing.calls_per_batch,
        "correct": timing.correct,
    }


def _mean_speedup(measurements: Sequence[Measurement]) -> float | None:
    speedups = [m.speedup for m in measurements if m.speedup is not None]
    return statistics.geometric_mean(speedups) if speedups else None


def _aligned(cells: Sequence[str]) -> str:
    return " ".join(cell.rjust(_COLUMN_WIDTH) for cell in cells)
