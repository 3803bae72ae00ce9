"""The ways to run work under a lock."""

import functools
import inspect
from asyncio import current_task
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from threading import get_ident
from typing import Any, Literal, TypedDict, cast

from ._held import Held
from ._inbox import logger
from ._native import Call, Client, Guard, Owner, Request
from ._types import Busy, Duration, Invalid, Lost

_current: ContextVar[Held] = ContextVar("fencelock.current")


def current() -> Held:
    """The lock that the innermost decorated function is running under."""
    if (held := _current.get(None)) is None:
        raise Invalid("current() works only inside a function that a lock decorates")
    return held


class LockOptions(TypedDict, total=False):
    """The keyword arguments of `Client.lock`."""

    wait: Duration | None
    """How long to wait, through outages too: 30 s unless given. `math.inf` is for ever."""
    lease: Duration | None
    """How long the lock outlives a holder that has died. It does not limit the work."""
    label: str | None
    """Text that `status` shows beside the holder."""
    shared: bool
    """Asks for the read side: any number of shared holders, or one exclusive one."""
    permits: int | None
    """Asks for one of so many permits of a semaphore."""
    hold_at_most: Duration | None
    """A hard limit from the grant, at which the lock is lost."""
    hold_at_least: Duration | None
    """Keeps others out for this long from the grant, even after a release or a crash."""
    outlast_grace: bool
    """Lets the wait run on while only a store's grace keeps the lock from being granted."""
    if_busy: Literal["raise", "skip"]
    """With "skip", a decorated function or `run` gives `None` in place of `Busy`, and waits only
    if `wait` is given."""


class _Runner:
    """Runs functions under the lock that `_ask` asks for, unless that gives `None`."""

    _skips: bool

    def _ask(self) -> Call[Guard | None]:
        raise NotImplementedError

    def run[T](self, work: Callable[[Held], T]) -> T | None:
        """Calls `work` inside a `with` on the lock. Gives `None` if it was skipped."""
        try:
            guard = self._ask().wait()
        except Busy:
            if not self._skips:
                raise
            return None
        if guard is None:
            return None
        with Held(guard) as held:
            return _finished(work(held))

    async def run_async[T](self, work: Callable[[Held], Awaitable[T]]) -> T | None:
        """Awaits `work` inside an `async with` on the lock. Gives `None` if it was skipped."""
        try:
            guard = await self._ask()
        except Busy:
            if not self._skips:
                raise
            return None
        if guard is None:
            return None
        async with Held(guard) as held:
            return await work(held)

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        """Makes each call of `function` run under the lock, which `current` gives it."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a lock cannot decorate a generator; use `with` inside it")

        @functools.wraps(function)
        def locked(*args: Any, **kwargs: Any) -> Any:
            def work(held: Held) -> Any:
                with _as_current(held):
                    return function(*args, **kwargs)

            return self.run(work)

        @functools.wraps(function)
        async def locked_async(*args: Any, **kwargs: Any) -> Any:
            async def work(held: Held) -> Any:
                with _as_current(held):
                    return await function(*args, **kwargs)

            return await self.run_async(work)

        return cast(F, locked_async if inspect.iscoroutinefunction(function) else locked)


class Lock(_Runner):
    """What to lock and how, from `Client.lock`. Any number of threads and tasks can share one.

    `with` and `async with` take the lock and give a `Held`, which says how they end. They raise
    `Busy` if others have it for the whole wait, and `Unavailable` if an outage lasts that long.
    """

    def __init__(
        self,
        client: Client,
        owner: Owner | None,
        names: Sequence[str],
        ticket: str | None,
        *,
        wait: Duration | None = None,
        lease: Duration | None = None,
        label: str | None = None,
        shared: bool = False,
        permits: int | None = None,
        hold_at_most: Duration | None = None,
        hold_at_least: Duration | None = None,
        outlast_grace: bool = False,
        if_busy: Literal["raise", "skip"] = "raise",
    ) -> None:
        if if_busy not in ("raise", "skip"):
            raise Invalid(f'if_busy must be "raise" or "skip", and not {if_busy!r}')
        if permits is not None and not 0 < permits < 1 << 32:
            raise Invalid(f"a semaphore has from 1 to {(1 << 32) - 1} permits, and not {permits}")
        self._skips = if_busy == "skip"
        if self._skips and wait is None:
            wait = 0
        options = (wait, lease, label, shared, permits, hold_at_most, hold_at_least, outlast_grace)
        self._request = Request(client, owner, names, ticket, options)
        # The `with` blocks that are open, each with its thread or task.
        self._entered: dict[Held, object] = {}

    def _ask(self) -> Call[Guard]:
        return self._request.acquire()

    def _ask_without_skipping(self) -> Call[Guard]:
        if self._skips:
            raise Invalid('if_busy="skip" needs a function to skip; here use wait=0 and catch Busy')
        return self._request.acquire()

    def acquire(self) -> Held:
        """Takes the lock, and keeps it until `Held.release` or the end of the process."""
        return Held(self._ask_without_skipping().wait())._keep()

    async def acquire_async(self) -> Held:
        """As `acquire`. A loss cancels nothing, unless the `Held` is used in an `async with`."""
        return Held(await self._ask_without_skipping())._keep()

    def __enter__(self) -> Held:
        held = Held(self._ask_without_skipping().wait())
        self._entered[held] = get_ident()
        return held

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(get_ident()).__exit__(kind, error, traceback)

    async def __aenter__(self) -> Held:
        held = Held(await self._ask_without_skipping())
        self._entered[held] = held._cancel_task_on_loss()
        return held

    def __aexit__(
        self, kind: object, error: BaseException | None, traceback: object
    ) -> Awaitable[None]:
        return self._leave(current_task()).__aexit__(kind, error, traceback)

    def _leave(self, caller: object) -> Held:
        """The caller's innermost block, or else the oldest, as a framework can change threads."""
        while True:
            entered = self._entered.copy()
            if not entered:
                raise Invalid("the lock has not been entered")
            for held in reversed(entered):
                if entered[held] == caller:
                    break
            if self._entered.pop(held, None) is not None:
                return held

    def once(self, key: str, *, remember_for: Duration | None = None) -> Once:
        """Work that is to succeed once for `key`. A success is remembered for a day by default."""
        return Once(self, lambda: self._request.once(key, remember_for))

    def once_per(self, period: Duration, *, remember_for: Duration | None = None) -> Once:
        """Work that is to succeed once in each `period`, counted from 1970 in UTC."""
        return Once(self, lambda: self._request.once_per(period, remember_for))

    def every(self, period: Duration, work: Callable[[Held, datetime], object]) -> None:
        """Runs `work` once in each `period` among all who call this, until the client is closed.

        The work gets the start of its period. If it fails, that is logged and another takes over.
        """
        ticks = self._request.ticks(period)
        while turn := ticks.next_turn().wait():
            held = Held(turn[0])
            with _logging_failure(held), held:
                _finished(work(held, datetime.fromtimestamp(turn[1], UTC)))

    async def every_async(
        self, period: Duration, work: Callable[[Held, datetime], Awaitable[object]]
    ) -> None:
        """As `every`."""
        ticks = self._request.ticks(period)
        while turn := await ticks.next_turn():
            held = Held(turn[0])
            with _logging_failure(held):
                async with held:
                    await work(held, datetime.fromtimestamp(turn[1], UTC))

    def lead[T](self, work: Callable[[Held], T]) -> T:
        """Keeps `work` running in one of the processes that call this, and returns its result.

        The work should return once `Held.is_stopping` is true. If that was for a loss or a
        revocation, it is run again when this client next leads.
        """
        while True:
            held = Held(self._request.stand_for_leader().wait())
            term = _Term(held)
            with term, held, term.working():
                result = _finished(work(held))
            if not term.is_cut_short:
                return result

    async def lead_async[T](self, work: Callable[[Held], Awaitable[T]]) -> T:
        """As `lead`. The work is cancelled if the lock is lost."""
        while True:
            held = Held(await self._request.stand_for_leader())
            with _Term(held) as term:
                async with held:
                    with term.working():
                        result = await work(held)
            if not term.is_cut_short:
                return result


class Once(_Runner):
    """Work that is to succeed once, from `Lock.once` or `Lock.once_per`. Decorate it, or `run` it.

    One caller runs the work. The others wait for it, without limit unless the lock has a `wait`,
    and get `None` if it succeeded. If it raised or died, the next takes over.
    """

    def __init__(self, lock: Lock, ask: Callable[[], Call[Guard | None]]) -> None:
        self._skips = lock._skips
        self._ask = ask  # type: ignore[method-assign]


class _Term:
    """One term of a leader. The outcome of a term that was cut short does not count."""

    def __init__(self, held: Held) -> None:
        self._held = held
        self.is_cut_short = False

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.is_cut_short = self._held._guard.is_deposed()

    def __enter__(self) -> _Term:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not (self.is_cut_short and isinstance(error, Exception)):
            return False
        if not isinstance(error, Lost):
            logger.warning("the deposed leader of %r failed", self._held.name, exc_info=error)
        return True


@contextmanager
def _as_current(held: Held) -> Iterator[None]:
    outer = _current.set(held)
    try:
        yield
    finally:
        _current.reset(outer)


@contextmanager
def _logging_failure(held: Held) -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.warning("the work of %r failed at tick %s", held.name, held.key, exc_info=True)


def _finished[T](result: T) -> T:
    """Refuses work that would run only after the release."""
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError("the work returned a coroutine; use the method that ends in _async")
    return result
