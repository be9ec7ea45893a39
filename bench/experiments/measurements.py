"""From a worker's answer to a boot's figures."""

import re
from collections import Counter
from dataclasses import replace

from .records import Boot
from .worker import Json

INIT_STARTS = 0x12
BRACKETS = {
    "loader": (0x01, 0x02),
    "choose address": (0x04, 0x05),
    "decompress": (0x06, 0x07),
    "load ELF": (0x08, 0x09),
    "relocate": (0x0C, 0x0D),
    "kernel": (0x11, INIT_STARTS),
}
AVERAGE_ROW = re.compile(r"^\s*(\S[^,\n]*?)\s+average:\s*,\s*(\d+\.\d+)", re.MULTILINE)


def read(boot: Boot, answer: Json) -> Boot:
    if "error" in answer:
        return replace(boot, error=answer["error"])
    if boot.scope == "operations":
        csv = answer["console"].partition("\x01")[2].rstrip("\x04")
        values = operations(csv)
        return replace(boot, values=values, csv=csv, error=None if values else f"no results: {csv[-300:]}")

    origin, events = answer["origin_ns"], answer["trace"]
    markers = [(it["marker"], (it["at_ns"] - origin) / 1e6) for it in events if "marker" in it]
    busy: Counter[str] = Counter()
    for event in events:
        if "phase" in event:
            busy[f"monitor: {event['phase']}"] += event["end_ns"] - event["start_ns"]
    values = {"total": answer["took_ns"] / 1e6, "cpu": answer["cpu_ns"] / 1e6}
    values |= {name: nanoseconds / 1e6 for name, nanoseconds in busy.items()}
    if boot.scope == "boot" and not boot.variant.is_peer:
        at = dict(markers)
        values |= {name: at[b] - at[a] for name, (a, b) in BRACKETS.items() if a in at and b in at}
        if "kernel" not in values:
            return replace(boot, markers=markers, error="the kernel's markers are missing")
        values |= {"monitor": markers[0][1], "guest": at[INIT_STARTS] - markers[0][1]}
    return replace(boot, values=values, markers=markers)


def operations(csv: str) -> dict[str, float]:
    """The averages in LEBench's CSV, whose unit is the second."""
    rows = AVERAGE_ROW.findall(csv)
    return {" ".join(name.split()): float(seconds) * 1e3 for name, seconds in rows if float(seconds) > 0}
