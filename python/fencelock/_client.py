"""Clients: one for each store, shared by all of a program's threads, tasks and forked workers."""

import builtins
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Self, Unpack

from . import _native
from ._lock import Lock, LockOptions
from ._types import Credentials, Duration, Holder, Status

type _Password = str | Credentials
type _Callback = Callable[[], _Password | Coroutine[Any, Any, _Password]]


def connect(
    url: str,
    *,
    lazy: bool = False,
    lease: Duration | None = None,
    call_timeout: Duration | None = None,
    credentials: _Callback | None = None,
    allow_password_command: bool = False,
) -> Client:
    """Connects to the store at `url`, and checks that it is safe to lock on.

    Args:
        url: Such as `redis://cache.internal`, `postgres://app@db/shop` or `memory:`.
        lazy: Leaves the connection and the check to the first request, which waits out an outage.
            A client for ZooKeeper is always lazy, so that forked children can use it.
        lease: How long a lock outlives a holder that has died, in place of the URL's `lease`.
        call_timeout: How long one call to the store may take, in place of the URL's `timeout`.
        credentials: Gives the password, at first and whenever it is old or refused. It runs on a
            thread of its own.
        allow_password_command: Lets the URL's `password_command` run in the shell.

    Raises:
        Invalid: The URL or a setting is wrong.
        Unavailable, Denied, UnsafeStore: As the store turns out.
    """
    native = _native.Client(url, lease, call_timeout, credentials, allow_password_command)
    if not lazy:
        native.connect().wait()
    return Client(native)


async def connect_async(
    url: str,
    *,
    lease: Duration | None = None,
    call_timeout: Duration | None = None,
    credentials: _Callback | None = None,
    allow_password_command: bool = False,
) -> Client:
    """As `connect`, for asyncio. Either gives a client that serves both threads and tasks."""
    client = connect(
        url,
        lazy=True,
        lease=lease,
        call_timeout=call_timeout,
        credentials=credentials,
        allow_password_command=allow_password_command,
    )
    await client._client.connect()
    return client


class _Locker:
    _client: _native.Client
    _owner: _native.Owner | None = None

    def lock(self, name: str, **options: Unpack[LockOptions]) -> Lock:
        """Describes a lock on `name`: 1 to 512 bytes without control characters.

        Nothing is locked until it is used in a `with`, in an `async with` or as a decorator.
        """
        return Lock(self._client, self._owner, (name,), None, **options)

    def lock_all(self, names: Iterable[str], **options: Unpack[LockOptions]) -> Lock:
        """As `lock`, for all of `names` or none. Two such locks cannot deadlock."""
        if isinstance(names, str):
            raise TypeError("lock_all takes a list of names; for one name, use lock")
        return Lock(self._client, self._owner, tuple(names), None, **options)


class Client(_Locker):
    """A connection to a lock store, from `connect`. Leaving a `with` on it closes it.

    In a forked child it connects again, and holds none of the parent's locks.
    """

    def __init__(self, native: _native.Client) -> None:
        self._client = native

    @property
    def lease(self) -> float:
        """The lease of a lock that asks for none, in seconds."""
        return self._client.lease()

    def owner(self) -> Owner:
        """A new owner, whose nested locks re-enter rather than wait for each other."""
        return Owner(self)

    def resume(self, ticket: str, **options: Unpack[LockOptions]) -> Lock:
        """Describes the lock that a ticket from `Held.detach` stands for.

        Taking it raises `Lost` if the ticket has been used, has expired or was revoked.
        """
        return Lock(self._client, self._owner, (), ticket, **options)

    def status(self, name: str) -> Status:
        """Who holds `name`, and how many wait for it."""
        return self._client.status(name).wait()

    async def status_async(self, name: str) -> Status:
        """As `status`."""
        return await self._client.status(name)

    def list(self, prefix: str = "") -> builtins.list[Status]:
        """The held names that start with `prefix`, in byte order."""
        return self._client.list(prefix).wait()

    async def list_async(self, prefix: str = "") -> builtins.list[Status]:
        """As `list`."""
        return await self._client.list(prefix)

    def revoke(
        self, name: str, *, token: int | None = None, now: bool = False
    ) -> builtins.list[Holder]:
        """Takes `name` from its holders, or from the one with `token`, and returns them.

        Each hears of its loss before anybody else gets in. With `now` the name is free at once, and
        they work on beside their successor until they next renew.
        """
        return self._client.revoke(name, token, now).wait()

    async def revoke_async(
        self, name: str, *, token: int | None = None, now: bool = False
    ) -> builtins.list[Holder]:
        """As `revoke`."""
        return await self._client.revoke(name, token, now)

    def leaders(self, name: str) -> Iterator[Holder | None]:
        """Who leads `name` now, and then each change. It can miss a term of under 0.2 s."""
        leaders = self._client.leaders(name)
        while True:
            yield leaders.changed().wait()

    async def leaders_async(self, name: str) -> AsyncIterator[Holder | None]:
        """As `leaders`."""
        leaders = self._client.leaders(name)
        while True:
            yield await leaders.changed()

    def close(self, wait: Duration = 10) -> None:
        """Fails all waiting and later requests, asks the holders to stop, and waits for them.

        Raises:
            Lost: Locks were still held after `wait`. They are lost now.
            Unavailable: The store did not confirm a release.
        """
        self._client.close(wait).wait()

    async def close_async(self, wait: Duration = 10) -> None:
        """As `close`."""
        await self._client.close(wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()


class Owner(_Locker):
    """An identity whose nested locks on a name share one token. The last to end releases it."""

    def __init__(self, client: Client) -> None:
        self._client = client._client
        self._owner = _native.Owner()


class MemoryStore:
    """A store for unit tests, which several clients can share and which can be told to fail."""

    def __init__(self) -> None:
        self._store = _native.MemoryStore()

    def connect(self, *, lease: Duration | None = None) -> Client:
        """A new client, which contends with the others as a separate process would."""
        return Client(self._store.connect(lease))

    def expire(self, name: str) -> None:
        """Forgets the name's holders. They find out when they next renew."""
        self._store.expire(name)

    def set_down(self, down: bool) -> None:
        """Makes every call fail as unavailable, or work again. Leases run on meanwhile."""
        self._store.set_down(down)
