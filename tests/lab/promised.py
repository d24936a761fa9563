"""The fields of each command's JSON, as docs/json.md promises them."""

import functools
import json
import re

from tests.lab.tools import CHECKOUT


@functools.cache
def promises():
    """By command: the way to some objects, the fields that they must have, and those that they may."""
    fields_by_command = {}
    for first, gives, fields in re.findall(r"(?m)^\|(.*)\| (.*) \| (`.*) \|$", (CHECKOUT / "docs/json.md").read_text()):
        if first.strip():
            fields_by_command |= dict.fromkeys(re.findall("`(.*?)`", first), rows := [])
        way = [] if first.strip() else gives.split("`")[1].split(".")
        rows.append((way, *(set(re.findall("`(.*?)`", part)) for part in (fields.partition("[")[0], fields))))
    return fields_by_command


def require_promised(arguments, printed):
    first, second, *_ = [*(word for word in map(str, arguments) if not word.startswith("-")), ""]
    for way, always, at_times in promises().get(f"{first} {second}") or promises()[first]:
        objects = _listed(json.loads(printed))
        for key in way:
            objects = [inner for item in objects for inner in _listed(item.get(key) or [])]
        for item in objects:
            assert always <= set(item) <= at_times, f"docs/json.md promises other fields for {first}: {list(item)}"


def _listed(value):
    return value if isinstance(value, list) else [value]
