"""`aiocoll doctor --address` and `--listen`: whether one host reaches a port of another."""

import asyncio
import threading
import time

from aiocoll._cli.doctor.report import Report
from aiocoll._errors import CommandError
from aiocoll._os import addresses, tcp_sockets
from aiocoll._os.addresses import Address
from aiocoll._rendezvous.authentication import (
    WHAT_IS_THERE,
    Purpose,
    RefusedError,
    StrangerError,
    find_secret,
)
from aiocoll._rendezvous.connections import Connection, Entrance, dial, why_failed

ADVICE = "test the way with aiocoll doctor --listen on one and --address on another"


def _parse(text: str) -> Address:
    try:
        return addresses.parse(text)
    except ValueError as error:
        raise CommandError(str(error)) from None


def list_interfaces(report: Report) -> None:
    own = [f"{name} {ip}" for name, ip in addresses.interfaces() if not addresses.is_loopback(ip)]
    report.fact("interfaces", ", ".join(own) or "only loopback")


async def _call(address: Address, timeout: float) -> tuple[Purpose, str | None]:
    """What is there, and this host's address on the way. It takes no rank's place."""
    async with asyncio.timeout(timeout):
        purpose = Purpose.DOCTOR
        try:
            connection = await dial(address, find_secret(None), purpose, timeout)
        except StrangerError as error:
            if error.purpose is None or error.purpose == Purpose.LINK:
                raise
            connection = await dial(address, find_secret(None), purpose := error.purpose, timeout)
    with connection.socket:
        return purpose, addresses.own_end(connection.socket)


def _fix(error: Exception, address: Address) -> str:
    if isinstance(error, RefusedError):
        return "set the same AIOCOLL_SECRET here, and use the same aiocoll"
    if isinstance(error, StrangerError):
        return "check the port, or give the job one that is free"
    if isinstance(error, ConnectionRefusedError):
        return f"start the job first, or run aiocoll doctor --listen {address} on that host"
    return (
        "check the address, and open the port in that host's firewall, with a range for "
        "AIOCOLL_PORTS"
    )


def examine(report: Report, text: str, timeout: float) -> None:
    address, began = _parse(text), time.monotonic()
    list_interfaces(report)
    try:
        candidates = addresses.resolve(address)
    except OSError as error:
        report.problem(f"{address}: {why_failed(error)}", "use the host's IP address")
        return
    failures: list[Exception] = []
    for candidate in candidates:
        try:
            purpose, own = asyncio.run(_call(candidate, timeout / len(candidates)))
        except (OSError, RefusedError) as error:
            failures.append(error)
            continue
        took = f"{1000 * (time.monotonic() - began):.0f} ms"
        report.fact("address", f"ok: {candidate} is {WHAT_IS_THERE[purpose]}, reached in {took}")
        report.fact("secret", "the same" if find_secret(None) else "none, at either end")
        report.fact("advertises", own or "what its route to the other hosts gives")
        return
    worst = next((each for each in failures if isinstance(each, RefusedError)), failures[0])
    reason = why_failed(worst) if isinstance(worst, OSError) else str(worst)
    report.fact("address", f"FAILED: {', '.join(map(str, candidates))}")
    report.problem(f"at {address} {reason}", _fix(worst, address))


def answer(report: Report, text: str, timeout: float) -> None:
    address, has_come = _parse(text), threading.Event()
    callers: list[str] = []

    async def note(connection: Connection) -> None:
        callers.append(connection.socket.getpeername()[0].removeprefix("::ffff:"))
        has_come.set()

    list_interfaces(report)
    try:
        entrance = Entrance(tcp_sockets.listen(address), find_secret(None), Purpose.DOCTOR, note)
    except OSError as error:
        report.problem(str(error.strerror), "choose another address")
        return
    report.fact("listening", f"for {timeout:g} s: run aiocoll doctor --address {address} elsewhere")
    has_come.wait(timeout)
    entrance.close()
    if callers:
        report.fact("address", f"ok: reached from {callers[0]}")
    else:
        report.problem(f"nobody with this secret reached {address}", "see what --address says")
