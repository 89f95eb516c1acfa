"""The user's settings, from environment variables."""

import os
import re

DEFAULT_TIMEOUT = 1800.0
DEFAULT_GRACE = 3.0
_DEFAULT_WARN_AFTER = 30.0
_DEFAULT_SPIN = 0.01
_DEFAULT_HOST_TIMEOUT = 15.0
_LEAST_HOST_TIMEOUT = 2.0  # The kernel sends keepalives once a second at most.
_MOST_HOST_TIMEOUT = 1e8


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{variable} must be a number of seconds, or inf; not {text!r}")


def grace() -> float:
    """How long a failed rank lets the others run before it ends the job."""
    return _seconds("AIOCOLL_GRACE", DEFAULT_GRACE)


def spin() -> float:
    """How long a wait may keep its core, while recent waits have been as short."""
    return _seconds("AIOCOLL_SPIN", _DEFAULT_SPIN)


def warn_after() -> float:
    """How long a wait lasts before a warning says for whom."""
    return _seconds("AIOCOLL_WARN_AFTER", _DEFAULT_WARN_AFTER)


def host_timeout() -> float:
    """How long a host may be silent before its ranks count as dead."""
    seconds = _seconds("AIOCOLL_HOST_TIMEOUT", _DEFAULT_HOST_TIMEOUT)
    return min(max(seconds, _LEAST_HOST_TIMEOUT), _MOST_HOST_TIMEOUT)


def interfaces() -> list[str]:
    """Names or addresses, of which a rank advertises the first that its host has."""
    return os.environ.get("AIOCOLL_INTERFACE", "").replace(",", " ").split()


def ports() -> range:
    """Those at which a rank may listen for its peers. 0 lets the system choose."""
    if not (text := os.environ.get("AIOCOLL_PORTS", "").strip()):
        return range(1)
    match = re.fullmatch(r"([0-9]{1,5})(?:\s*[-:]\s*([0-9]{1,5}))?", text)
    if match and 0 < int(match[1]) <= int(match[2] or match[1]) < 1 << 16:
        return range(int(match[1]), int(match[2] or match[1]) + 1)
    raise ValueError(f"AIOCOLL_PORTS must be a range of ports, such as 30000-30099; not {text!r}")


def look_interval(warn_after: float) -> float:
    """How often the service thread looks for long waits."""
    return min(1.0, max(warn_after / 4, 0.05))
