"""Reading a trace's file."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Slice:
    name: str
    pid: int
    process: str
    track: str
    start: float
    #: None if it never ended.
    stop: float | None
    args: dict
    arrow: str | None
    ends: tuple[bool, bool]


class Timeline(list):
    """A file's slices, by start. It checks that tracks have names, and that slices nest."""

    def __init__(self, path, is_finished=True):
        text = Path(path).read_text()
        events = json.loads(text if is_finished else text.removesuffix(",") + "]")
        processes, tracks = (
            {key(each): each["args"]["name"] for each in events if each["name"] == name}
            for name, key in (("process_name", lambda e: e["pid"]), ("thread_name", self.place))
        )
        stacks = {place: [] for place in tracks}
        for event in sorted((e for e in events if e["ph"] != "M"), key=lambda e: e["ts"]):
            place, name, start = self.place(event), event["name"], event["ts"]
            if event["ph"] == "E":
                ended = stacks[place].pop()
                assert ended.name == name
                ended.stop, ended.args = start, ended.args | event["args"]
                continue
            stop = start + event["dur"] if event["ph"] == "X" else None
            arrow = event.get("bind_id"), ("flow_in" in event, "flow_out" in event)
            where = place[0], processes[place[0]], tracks[place]
            self.append(Slice(name, *where, start, stop, event["args"], *arrow))
            if stop is None:
                stacks[place].append(self[-1])

    @staticmethod
    def place(event):
        return event["pid"], event["tid"]

    def named(self, name, pid=None):
        return [each for each in self if each.name == name and pid in (None, each.pid)]

    def on(self, track):
        return [each.name for each in self if each.track == track]
