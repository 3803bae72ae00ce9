"""A lock that is held."""

from asyncio import AbstractEventLoop, CancelledError, Task, current_task
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self
from weakref import WeakKeyDictionary

from ._fence import Fence
from ._native import Call, Guard
from ._redis import RedisFence, Word
from ._types import Duration, Error, Fenced, Invalid, Lost, Mode, Reason

_FENCE = Fence()

# The locks from `acquire`. The garbage collector must not release one whose work is still running.
_kept: set[Held] = set()

# Watching for a loss costs more than a short block does. So each event loop has one timer, which
# starts to watch the blocks that are still open after this many seconds.
_WATCH_AFTER = 0.001
_unwatched: WeakKeyDictionary[AbstractEventLoop, set[Held]] = WeakKeyDictionary()


class Held:
    """A lock that is held, and renewed without the GIL.

    Its `with` block releases it, and raises `Lost` if the lock did not outlast the block. An
    exception of the block's own takes the place of that. In an `async with`, a loss also cancels
    the task, and the block's end turns that cancellation into `Lost`.
    """

    # The task that a loss cancels, and the call that waits for the loss.
    _task: Task[Any] | None = None
    _loss: Call[Reason | None] | None = None
    # Its loop's blocks that are not watched yet, while it is one of them.
    _among: set[Held] | None = None
    # How many cancellations the task had before its block, and whether a loss has added one.
    _cancellations = 0
    _has_cancelled = False
    _is_fenced = False

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    @property
    def name(self) -> str:
        """The lock's name; of several, the first in byte order."""
        return self._guard.name()

    @property
    def token(self) -> int:
        """The fencing token of `name`. It is higher than that of every earlier holder."""
        return self._guard.token()

    @property
    def tokens(self) -> dict[str, int]:
        """The token of each name."""
        return self._guard.tokens()

    @property
    def claim(self) -> str:
        """The id of the grant of `name`, as logs and `status` show it."""
        return self._guard.claim()

    @property
    def mode(self) -> Mode:
        """How the lock is held."""
        return self._guard.mode()

    @property
    def key(self) -> str | None:
        """For work that is to succeed once, its key or tick. It is the same for every try."""
        return self._guard.key

    @property
    def lease(self) -> float:
        """The lease that is being renewed, in seconds."""
        return self._guard.lease()

    def check(self) -> None:
        """Raises `Lost` unless the lock is still held, by the local clock and without I/O.

        A process can be paused right after this, so only the fence protects a write.
        """
        self._guard.check()

    def valid_for(self) -> float:
        """For how many seconds the lock is certain to last if no renewal succeeds."""
        return self._guard.valid_for()

    def renewal_error(self) -> Error | None:
        """Why the latest renewal failed, unless one has been confirmed since."""
        return self._guard.renewal_error()

    def is_stopping(self) -> bool:
        """Whether the work should finish: the client is closing, or the lock is revoked or lost."""
        return self._guard.is_stopping()

    def wait_stopping(self, timeout: Duration | None = None) -> bool:
        """Waits until `is_stopping`, or for `timeout`. Returns whether the work should finish."""
        return self._guard.stopping(timeout).wait()

    async def wait_stopping_async(self, timeout: Duration | None = None) -> bool:
        """As `wait_stopping`."""
        return await self._guard.stopping(timeout)

    def wait_lost(self, timeout: Duration | None = None) -> Reason | None:
        """Waits until the lock is lost or released and gives the reason, or `None` at `timeout`."""
        return self._guard.lost(timeout).wait()

    async def wait_lost_async(self, timeout: Duration | None = None) -> Reason | None:
        """As `wait_lost`."""
        return await self._guard.lost(timeout)

    def fence(self, connection: object) -> None:
        """Fences the transaction that is open on `connection`: see `Fence.enter`."""
        _FENCE.enter(self, connection)

    async def fence_async(self, connection: object) -> None:
        """As `fence`, for an async connection."""
        await _FENCE.enter_async(self, connection)

    def fence_redis(self, connection: object, keys: Iterable[Word]) -> RedisFence:
        """Fences `keys` of your own data in Redis: see `Fence.enter_redis`."""
        return _FENCE.enter_redis(self, connection, keys)

    async def fence_redis_async(self, connection: object, keys: Iterable[Word]) -> RedisFence:
        """As `fence_redis`, for a client from `redis.asyncio`."""
        return await _FENCE.enter_redis_async(self, connection, keys)

    def report_fenced(self, mark: int, name: str | None = None) -> NoReturn:
        """Raises `Fenced` for a fence of your own, which has seen the token `mark` for `name`.

        The lock is lost. If the store's tokens had fallen, they are raised above `mark`.
        """
        self._guard.report_fenced(mark, name or self.name).wait()
        raise AssertionError("the call always fails")

    async def report_fenced_async(self, mark: int, name: str | None = None) -> NoReturn:
        """As `report_fenced`."""
        await self._guard.report_fenced(mark, name or self.name)
        raise AssertionError("the call always fails")

    def release(self) -> None:
        """Releases the lock, unless it has been released.

        Raises:
            Lost: The lock was lost before now.
            Unavailable: The store did not confirm. The release is retried in the background.
        """
        self._let_go(self._guard.release()).wait()

    async def release_async(self) -> None:
        """As `release`. The release goes on if the task is cancelled."""
        await self._let_go(self._guard.release())

    def detach(self, ttl: Duration) -> str:
        """Lets the lock stand for `ttl` with no process behind it, for `Client.resume`.

        Returns the ticket. The lock is released if this fails.
        """
        return self._let_go(self._guard.detach(ttl)).wait()

    async def detach_async(self, ttl: Duration) -> str:
        """As `detach`."""
        return await self._let_go(self._guard.detach(ttl))

    def downgrade(self) -> None:
        """Turns an exclusive lock into a shared one, with a new token. No writer gets in between.

        The lock is released if this fails.
        """
        call = self._guard.downgrade()
        self._stop_watching()
        self._guard = call.wait()
        self._watch()

    async def downgrade_async(self) -> None:
        """As `downgrade`."""
        call = self._guard.downgrade()
        self._stop_watching()
        self._guard = await call
        self._watch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._let_go(self._guard.finish(error is None)).wait()

    async def __aenter__(self) -> Self:
        self._cancel_task_on_loss()
        return self

    def __aexit__(
        self, kind: object, error: BaseException | None, traceback: object
    ) -> Awaitable[None]:
        task, self._task = self._task, None
        call = self._let_go(self._guard.finish(error is None))
        was_cancelled_by_loss = (
            self._has_cancelled
            and task is not None
            and task.uncancel() <= self._cancellations
            and isinstance(error, CancelledError)
        )
        return self._raise_lost_after(call) if was_cancelled_by_loss else call

    async def _raise_lost_after(self, call: Call[None]) -> None:
        await call
        self.check()

    def __repr__(self) -> str:
        return f"<fencelock.Held {self.tokens}>"

    def _keep(self) -> Self:
        _kept.add(self)
        return self

    def _let_go[T](self, call: Call[T]) -> Call[T]:
        """Notes that `call` has taken the lock over."""
        _kept.discard(self)
        self._stop_watching()
        return call

    @contextmanager
    def _fenced_if_lost(self) -> Iterator[None]:
        try:
            yield
        except Lost as lost:
            self._is_fenced = True
            raise Fenced(str(lost), lost.reason) from None

    def _cancel_task_on_loss(self) -> Task[Any]:
        if (task := current_task()) is None:
            raise Invalid("`async with` on a lock needs an asyncio task")
        self._task, self._cancellations = task, task.cancelling()
        self._watch()
        return task

    def _watch(self) -> None:
        if self._task is None:
            return
        loop = self._task.get_loop()
        if (blocks := _unwatched.get(loop)) is None:
            blocks = _unwatched[loop] = set()
            loop.call_later(_WATCH_AFTER, _watch_open_blocks, loop)
        blocks.add(self)
        self._among = blocks

    def _start_watching(self) -> None:
        self._among, self._loss = None, self._guard.lost(None)
        self._poll_loss()

    def _stop_watching(self) -> None:
        if self._among is not None:
            self._among.discard(self)
        if (loss := self._loss) is not None:
            self._loss = None
            loss.close()

    def _poll_loss(self, _: object = None) -> None:
        if self._task is None or self._loss is None:
            return
        try:
            next(self._loss).add_done_callback(self._poll_loss)
        except StopIteration as end:
            # A holder that is fenced has its exception, and must not be disturbed as it rolls back.
            if end.value not in ("fenced", "released", None) and not self._is_fenced:
                self._has_cancelled = self._task.cancel(f"lock {self.name!r} is lost")


def _watch_open_blocks(loop: AbstractEventLoop) -> None:
    for held in _unwatched.pop(loop):
        held._start_watching()
