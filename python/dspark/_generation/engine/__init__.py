"""The Python side of the engine, which steps on a thread of its own in the core and is shared by many callers."""

from dspark._generation.engine.caller import Caller
from dspark._generation.engine.engine import Engine
from dspark._generation.engine.requests import Request, cut_off

__all__ = ["Caller", "Engine", "Request", "cut_off"]
