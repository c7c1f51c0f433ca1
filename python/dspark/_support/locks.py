"""Locks that a forked child can use."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """Returns a lock that lasts as long as the process. A fork waits until no other thread holds it."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
