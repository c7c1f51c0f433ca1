"""Synthetic users, and what they experience."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dspark import _core
from dspark._generation.requests import Mailbox, Request
from dspark._generation.results import Stats, total
from dspark.errors import Error

_TURN_SECONDS = 0.05


@dataclass(frozen=True)
class Traffic:
    """`count` requests: from `users` who each send the next when the last ends, or arriving at `rate` a second."""

    count: int
    users: int | None = None
    rate: float | None = None
    drains: bool = True
    """Whether a closed loop runs on once a user has left. That changes every figure but throughput."""


@dataclass
class _Visit:
    arrived: float
    first_token: float | None = None
    finished: float = 0.0
    tokens: int = 0
    stats: Stats = field(default_factory=Stats)


class Trial:
    """One engine under some traffic. Its clock runs only while it steps or is idle, so trials can take turns."""

    def __init__(self, engine: _core.Engine, traffic: Traffic, request: Callable[[int], Request]) -> None:
        self.now = 0.0
        self._engine, self._traffic, self._request = engine, traffic, request
        self._visits: dict[int, _Visit] = {}
        # Tokens and seconds over the rounds in which every user was waiting for an answer.
        self._loaded = [0, 0.0]

    def rounds(self) -> Iterator[None]:
        traffic = self._traffic
        if traffic.rate:
            arrivals = np.random.default_rng(0).exponential(1 / traffic.rate, traffic.count).cumsum().tolist()
        else:
            arrivals = [0.0] * min(traffic.users or 1, traffic.count)
        with Mailbox(self._engine) as mailbox:
            while mailbox.unfinished or len(self._visits) < len(arrivals):
                if not mailbox.unfinished:
                    self.now = max(self.now, arrivals[len(self._visits)])
                for arrived in itertools.takewhile(lambda time: time <= self.now, arrivals[len(self._visits) :]):
                    self._visits[mailbox.add([self._request(len(self._visits))])[0]] = _Visit(arrived)
                is_loaded = mailbox.unfinished == traffic.users
                if not (is_loaded or traffic.drains):
                    return
                started = self._engine._now()
                deltas = mailbox.receive()
                spent = self._engine._now() - started
                self.now += spent
                if is_loaded:
                    self._loaded = [
                        self._loaded[0] + sum(len(delta.token_ids) for delta in deltas),
                        self._loaded[1] + spent,
                    ]
                for delta in deltas:
                    if delta.error:
                        raise Error(f"a request failed: {delta.error}")
                    visit = self._visits[delta.request_id]
                    visit.first_token = visit.first_token or self.now
                    visit.finished, visit.tokens, visit.stats = (
                        self.now,
                        visit.tokens + len(delta.token_ids),
                        delta.stats,
                    )
                    if delta.finish_reason and len(arrivals) < traffic.count:
                        arrivals.append(self.now)
                yield

    def figures(self) -> dict[str, Any]:
        visits = list(self._visits.values())
        stats = total(visit.stats for visit in visits)
        tokens, seconds = self._loaded if self._loaded[1] else (sum(visit.tokens for visit in visits), self.now)
        writing = [
            (visit.tokens - 1, visit.finished - (visit.first_token or 0)) for visit in visits if visit.tokens > 1
        ]
        return {
            "users": self._traffic.users,
            "rate": self._traffic.rate,
            "requests": len(visits),
            "throughput": tokens / seconds,
            "user_speed": sum(count for count, _ in writing) / max(sum(time for _, time in writing), 1e-12),
            **_percentiles("time_to_first_token", [(visit.first_token or 0) - visit.arrived for visit in visits]),
            **_percentiles("time_per_token", [time / count for count, time in writing]),
            **_percentiles("latency", [visit.finished - visit.arrived for visit in visits]),
            "verified_length": stats.verified / max(stats.rounds, 1),
            "accepted_length": stats.accepted_length,
            "rows_wasted": (stats.verified - stats.accepted) / max(stats.verified + stats.rounds, 1),
        }


def compare(
    engines: Mapping[str, _core.Engine], traffic: Traffic, request: Callable[[int], Request]
) -> list[dict[str, Any]]:
    """Gives each engine the same traffic. They take short turns, so a noisy machine slows all alike."""
    trials = {name: Trial(engine, traffic, request) for name, engine in engines.items()}
    running = {name: trial.rounds() for name, trial in trials.items()}
    while running:
        name = min(running, key=lambda name: trials[name].now)
        until = trials[name].now + _TURN_SECONDS
        if not any(trials[name].now >= until for _ in running[name]):
            del running[name]
    return [{"schedule": name, **trial.figures()} for name, trial in trials.items()]


def _percentiles(name: str, seconds: Sequence[float]) -> dict[str, float]:
    return {f"{name}_p{rank}": float(np.percentile(seconds or [0.0], rank)) for rank in (50, 99)}
