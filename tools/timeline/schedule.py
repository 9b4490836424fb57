"""Lays a step's kernels and collectives out in time, and finds when and why the device idles."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

DEVICE = "device"
LAUNCHES = "the host's launches"


@dataclass
class Work:
    """A kernel, a collective, or a point on the host that waits for them."""

    name: str
    stream: str
    resource: str
    """The device or a link. All that is running on one shares it equally."""
    seconds: float
    """Its time with the resource to itself."""
    after: Sequence[int] = ()
    """The earlier work that it waits for."""
    launch: tuple[int | None, float] = (None, 0.0)
    """The host's latest wait, and the seconds from the end of that until it has launched this."""
    cause: str = ""
    """What a device that waits for this is said to wait for."""
    repeats: float = 1
    """How often a whole step has it."""


class Span(NamedTuple):
    start: float
    end: float
    held_up_by: int | None
    """The work that ended last before it could start, or None if it was waiting for its launch."""


class Summary(NamedTuple):
    step_s: float
    idle_s: dict[str, float]
    """By cause, the largest first."""

    @property
    def idle_share(self) -> float:
        return sum(self.idle_s.values()) / self.step_s


def lay_out(works: Sequence[Work]) -> list[Span]:
    """Each starts as early as it may."""
    followers: dict[int | None, list[tuple[int, float | None]]] = defaultdict(list)
    for index, work in enumerate(works):
        followers[work.launch[0]].append((index, work.launch[1]))
        for earlier in work.after:
            followers[earlier].append((index, None))
    missing = [len(work.after) + 1 for work in works]
    spans, now = [Span(0, 0, None)] * len(works), 0.0
    ready, left = list[tuple[float, int]](), dict[int, float]()

    def release(done: int | None) -> None:
        for index, lag in followers.pop(done, ()):
            if now + (lag or 0) >= spans[index].start:
                spans[index] = Span(now + (lag or 0), 0, done if lag is None else None)
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, (spans[index].start, index))

    release(None)
    while ready or left:
        sharers = Counter(works[index].resource for index in left)
        ends = {index: now + seconds * sharers[works[index].resource] for index, seconds in left.items()}
        now = min([*ends.values(), *(start for start, _ in ready[:1])])
        left = {index: (end - now) / sharers[works[index].resource] for index, end in ends.items()}
        for index in [index for index, seconds in left.items() if seconds <= 0]:
            del left[index]
            spans[index] = spans[index]._replace(end=now)
            release(index)
        while ready and ready[0][0] <= now:
            index = heapq.heappop(ready)[1]
            left[index] = works[index].seconds
    return spans


def summarize(works: Sequence[Work], spans: Sequence[Span]) -> Summary:
    idle, step_s, busy_until = defaultdict[str, float](float), 0.0, 0.0
    for index, gap in _kernels_and_gaps(works, spans):
        step_s += works[index].repeats * max(0, spans[index].end - busy_until)
        busy_until = max(busy_until, spans[index].end)
        if gap:
            idle[_cause(works, spans, index)] += works[index].repeats * gap
    return Summary(step_s, dict(sorted(idle.items(), key=lambda item: -item[1])))


def perfetto_trace(works: Sequence[Work], spans: Sequence[Span]) -> dict[str, Any]:
    """Chrome's trace format, with a track for each stream and one for the device's idle time."""
    slices = [(work.stream, work.name, *span[:2]) for work, span in zip(works, spans, strict=True)]
    slices += [
        ("idle", _cause(works, spans, index), spans[index].start - gap, spans[index].start)
        for index, gap in _kernels_and_gaps(works, spans)
    ]
    tracks = {name: number for number, name in enumerate(dict.fromkeys(each[0] for each in slices), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": name}}
        for name, number in tracks.items()
    ]
    for track, name, *times in slices:
        start, end = (round(each * 1e9) for each in times)  # Rounded apart, neighbours would overlap.
        if end > start:
            place = {"pid": 1, "tid": tracks[track], "ts": start / 1e3, "dur": (end - start) / 1e3}
            events.append({"ph": "X", "name": name} | place)
    return {"traceEvents": events}


def _kernels_and_gaps(works: Sequence[Work], spans: Sequence[Span]) -> Iterator[tuple[int, float]]:
    """The kernels as they start, each with the time for which the device had been idle."""
    kernels, busy_until = [index for index, work in enumerate(works) if work.resource == DEVICE], 0.0
    for index in sorted(kernels, key=lambda index: spans[index].start):
        yield index, max(0, spans[index].start - busy_until)
        busy_until = max(busy_until, spans[index].end)


def _cause(works: Sequence[Work], spans: Sequence[Span], kernel: int) -> str:
    """A kernel that waits for its launch is held up by whatever the host has just waited for, if anything."""
    earlier = spans[kernel].held_up_by
    if earlier is None:
        waited = works[kernel].launch[0]
        return LAUNCHES if waited is None else works[waited].cause
    return works[earlier].cause or _cause(works, spans, earlier)
