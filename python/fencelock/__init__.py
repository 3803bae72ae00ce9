"""Distributed locks that exclude, tell the holder when it has lost, and fence the database.

    locks = fencelock.connect("redis://cache.internal")

    with locks.lock("stock:42", wait=2) as held, connection.transaction():
        held.fence(connection)
        ...

Start at `connect`, then `Lock` and `Held`. Each method that blocks has a twin for asyncio, whose
name ends in `_async`. A duration is a number of seconds or a `timedelta`.
"""

from ._client import Client, MemoryStore, Owner, connect, connect_async
from ._fence import Fence
from ._held import Held
from ._lock import Lock, LockOptions, Once, current
from ._native import __version__
from ._redis import RedisFence
from ._types import (
    Busy,
    Closed,
    Credentials,
    Denied,
    Error,
    Fenced,
    Holder,
    Invalid,
    Lost,
    Recorded,
    Status,
    Unavailable,
    UnsafeStore,
    Unsupported,
)

__all__ = [
    "Busy",
    "Client",
    "Closed",
    "Credentials",
    "Denied",
    "Error",
    "Fence",
    "Fenced",
    "Held",
    "Holder",
    "Invalid",
    "Lock",
    "LockOptions",
    "Lost",
    "MemoryStore",
    "Once",
    "Owner",
    "Recorded",
    "RedisFence",
    "Status",
    "Unavailable",
    "UnsafeStore",
    "Unsupported",
    "__version__",
    "connect",
    "connect_async",
    "current",
]

# Tracebacks and pickles then name the exceptions as users import them.
for _class in (Error, *Error.__subclasses__(), Fenced):
    _class.__module__ = __name__
