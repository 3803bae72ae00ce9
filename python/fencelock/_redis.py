"""The fence for data in Redis. The Rust library decides, and this runs its script on redis-py."""

import inspect
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._drivers import complete
from ._native import Call, EnteredKeys, ScriptRun, Settings
from ._types import Invalid, Unsupported

if TYPE_CHECKING:
    from ._held import Held

type Word = str | bytes | int | float


class RedisFence:
    """Writes to the Redis keys that a holder has entered, from `Held.fence_redis`."""

    _entered: EnteredKeys

    def __init__(self, held: Held, connection: Any) -> None:
        # A pipeline would put the script off until its `execute`.
        if not hasattr(connection, "register_script") or hasattr(connection, "execute"):
            raise Unsupported(
                f"the fence cannot use a {type(connection).__name__}; "
                "give it a Redis or a RedisCluster of redis-py"
            )
        self._held, self._connection = held, connection
        self._script = connection.register_script(_native.redis_fence_script())
        self._is_async = inspect.iscoroutinefunction(self._script.__call__)

    def write(self, *commands: Sequence[Word]) -> list[Any]:
        """Runs `commands`, such as `("SET", key, 7)`, in one script, and gives their raw replies.

        Each command's first key must have been entered. One that fails does not undo those before
        it, and raises redis-py's own exception.

        Raises:
            Fenced: A newer holder has entered, or the lock is lost. Nothing was written.
            Invalid: A key was not entered.
        """
        return complete(self._write(commands, is_async=False))

    async def write_async(self, *commands: Sequence[Word]) -> list[Any]:
        """As `write`, on a client from `redis.asyncio`."""
        return await self._write(commands, is_async=True)

    async def _enter(self, settings: Settings, keys: Iterable[Word], is_async: bool) -> RedisFence:
        with self._held._fenced_if_lost():
            entry = _native.enter_redis(settings, self._held._guard, self._encode(keys))
            await self._exchange(entry, is_async)
        return self

    async def _write(self, commands: Iterable[Sequence[Word]], is_async: bool) -> list[Any]:
        with self._held._fenced_if_lost():
            self._held.check()
            write = self._entered.write([self._encode(command) for command in commands])
            return await self._exchange(write, is_async)

    def _encode(self, words: Iterable[Word]) -> list[bytes]:
        if isinstance(words, str | bytes):
            raise TypeError(f"give a list of keys or of a command's words, and not {words!r}")
        return [bytes(word) for word in map(self._connection.get_encoder().encode, words)]

    async def _exchange(self, call: Call[ScriptRun | EnteredKeys], is_async: bool) -> list[Any]:
        """Runs the script as often as the library asks, and gives the details of the last reply."""
        if is_async != self._is_async:
            raise Invalid("the methods that end in _async are for redis.asyncio, and only they are")
        details: list[Any] = []
        while isinstance(step := await call if is_async else call.wait(), ScriptRun):
            if self._spans_slots(step.keys):
                call = step.refuse_across_slots()
                continue
            reply = self._script(step.keys, step.args)
            reply = await reply if is_async else reply
            details, call = reply[1], step.answer(reply)
        self._entered = step
        return details

    def _spans_slots(self, keys: list[bytes]) -> bool:
        """redis-py refuses such keys with the exception that it also has for a failed Cluster."""
        slot_of = getattr(self._connection, "keyslot", None)
        return slot_of is not None and len(set(map(slot_of, keys))) > 1
