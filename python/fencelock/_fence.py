"""The fence and idempotency keys. The Rust library has their SQL, and this runs it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from . import _native, _transaction
from ._drivers import Driver, complete, run, run_async
from ._native import Pruning, Settings, Statements
from ._redis import RedisFence, Word
from ._transaction import Failure, classify, message_of, recover, run_alone, run_inside
from ._types import Busy, Duration, Invalid, Recorded, UnsafeStore

if TYPE_CHECKING:
    from ._held import Held


class Fence:
    """Fences transactions and keeps idempotency keys, in your own database.

    A `connection` is one of psycopg 3, sqlite3, PyMySQL or Django, or a `Connection` or `Session`
    of SQLAlchemy. The methods that end in `_async` take those of psycopg and SQLAlchemy. Failures
    that mean nothing to the fence are raised as the driver's own exceptions.

    Args:
        schema: Keeps the tables in this schema, apart from any others in the database.
        idle_limit: How long PostgreSQL or MySQL lets a fenced transaction wait for its client. It
            is the lock's lease by default.
        retention: How old a mark must be for `prune_marks`. It is an hour by default.
    """

    def __init__(
        self,
        *,
        schema: str | None = None,
        idle_limit: Duration | None = None,
        retention: Duration | None = None,
    ) -> None:
        self._schema = schema
        self._settings = Settings(schema, idle_limit, retention)
        dialects = ("postgres", "mysql", "sqlite")
        self._setups = {each: self._settings.setup(each) for each in dialects}

    def enter(self, held: Held, connection: object) -> None:
        """Makes sure that no older holder's transaction overlaps or follows the one that is open.

        Call it before the transaction reads what the lock protects. It holds until the transaction
        ends, even if the lock ends first.

        Raises:
            Fenced: A newer holder has been here, or the lock is lost. Roll back.
            Busy: An earlier holder's transaction is still open after a lease.
            Invalid: There is no transaction, or the lock is not exclusive.
        """
        run(connection, partial(self._enter, held))

    async def enter_async(self, held: Held, connection: object) -> None:
        """As `enter`."""
        await run_async(connection, partial(self._enter, held))

    def enter_redis(self, held: Held, connection: object, keys: Iterable[Word]) -> RedisFence:
        """Makes sure that no older holder can write to `keys` any more, on a client of redis-py.

        Read the keys after this, as usual, and write them through the result. On a Cluster they
        must share a slot.

        Raises:
            Fenced: A newer holder has been here, or the lock is lost.
            Invalid: The lock is not exclusive.
        """
        return complete(RedisFence(held, connection)._enter(self._settings, keys, is_async=False))

    async def enter_redis_async(
        self, held: Held, connection: object, keys: Iterable[Word]
    ) -> RedisFence:
        """As `enter_redis`, on a client from `redis.asyncio`."""
        return await RedisFence(held, connection)._enter(self._settings, keys, is_async=True)

    def once(self, connection: object, key: str) -> bool:
        """Records `key` in the open transaction, and says whether it was new. It needs no lock."""
        return run(connection, partial(self._once, key))

    async def once_async(self, connection: object, key: str) -> bool:
        """As `once`."""
        return await run_async(connection, partial(self._once, key))

    def record_request(self, connection: object, key: str, fingerprint: str | bytes) -> Recorded:
        """Records a request in the open transaction, or says what became of an earlier one.

        The `fingerprint` is whatever makes two requests the same, such as their path and body.
        """
        return run(connection, partial(self._record_request, key, fingerprint))

    async def record_request_async(
        self, connection: object, key: str, fingerprint: str | bytes
    ) -> Recorded:
        """As `record_request`."""
        return await run_async(connection, partial(self._record_request, key, fingerprint))

    def record_response(self, connection: object, key: str, response: str | bytes) -> None:
        """Stores the response, of up to 4 MiB, that retries of the request under `key` will get."""
        run(connection, partial(self._record_response, key, response))

    async def record_response_async(
        self, connection: object, key: str, response: str | bytes
    ) -> None:
        """As `record_response`."""
        await run_async(connection, partial(self._record_response, key, response))

    def create_tables(self, connection: object) -> None:
        """Creates the tables that are missing, and commits. Otherwise their first use does."""
        run(connection, self._create_tables)

    async def create_tables_async(self, connection: object) -> None:
        """As `create_tables`."""
        await run_async(connection, self._create_tables)

    def prune_marks(self, connection: object) -> int:
        """Removes old marks, committing as it goes, and returns their number."""
        return run(connection, partial(self._prune, Statements.prune_marks))

    async def prune_marks_async(self, connection: object) -> int:
        """As `prune_marks`."""
        return await run_async(connection, partial(self._prune, Statements.prune_marks))

    def prune_once(self, connection: object, retention: Duration) -> int:
        """As `prune_marks`, for the keys and responses that are older than `retention`."""
        return run(connection, partial(self._prune, lambda sql: sql.prune_once(retention)))

    async def prune_once_async(self, connection: object, retention: Duration) -> int:
        """As `prune_once`."""
        job = partial(self._prune, lambda sql: sql.prune_once(retention))
        return await run_async(connection, job)

    async def _enter(self, held: Held, driver: Driver) -> None:
        with held._fenced_if_lost():
            held.check()
            await _transaction.require_no_snapshot(driver)
            await self._raise_marks(held, driver)
            # The wait for an earlier holder can be long.
            held.check()
        if driver.dialect == "sqlite" and held._guard.store_kind() == "sqlite":
            await _require_other_file(driver)
        driver.refresh()

    async def _raise_marks(self, held: Held, driver: Driver) -> None:
        guard, sql = held._guard, await self._statements(driver)
        while True:
            try:
                await self._run(driver, lambda sql: sql.enter(guard), changes_session=True)
                return
            except Exception as error:
                if classify(driver, error) is Failure.LOCKED:
                    await recover(driver)
                    raise Busy(
                        f"the fence of {held.name!r} is busy: another transaction is still open, "
                        "perhaps that of an earlier holder that is paused"
                    ) from error
                if not sql.is_fenced(message_of(error)):
                    raise
            await recover(driver)
            sql = await self._statements(driver)
            # This returns only for a holder that was under the floor, and that its store confirms.
            await driver.wait(sql.rejected(guard, await driver.run(sql.read_marks(guard))))

    async def _once(self, key: str, driver: Driver) -> bool:
        return _native.read_once(await self._run(driver, lambda sql: sql.once(key)))

    async def _record_request(self, key: str, request: str | bytes, driver: Driver) -> Recorded:
        try:
            values = await self._run(
                driver, lambda sql: sql.record_request(key, _bytes(request)), changes_session=True
            )
        except Exception as error:
            if driver.dialect == "mysql" and classify(driver, error) is Failure.LOCKED:
                return Recorded("in_progress")
            raise
        return Recorded(*_native.read_recorded(values))

    async def _record_response(self, key: str, response: str | bytes, driver: Driver) -> None:
        if await self._run(driver, lambda sql: sql.record_response(key, _bytes(response))) != ["1"]:
            raise Invalid(
                f"no request with the idempotency key {key!r} awaits a response: it was not "
                "recorded, or was pruned, or has been answered"
            )

    async def _run(
        self,
        driver: Driver,
        batch: Callable[[Statements], list[str]],
        *,
        changes_session: bool = False,
    ) -> list[str]:
        """Runs a batch in the caller's transaction, and creates the tables if they are missing."""
        sql = await self._statements(driver)
        leave = sql.leave() if changes_session else []
        if leave:
            driver.run_before_end(leave)
        try:
            return await run_inside(driver, batch(sql))
        except Exception as error:
            if classify(driver, error) is not Failure.NO_TABLE:
                raise
        await recover(driver)
        await self._create_tables_inside(driver)
        return await run_inside(driver, batch(await self._statements(driver)))

    async def _statements(self, driver: Driver) -> Statements:
        """Only PostgreSQL has to be asked where the tables are, once for each connection."""
        setup = self._setups[driver.dialect]
        if driver.dialect != "postgres":
            return setup.finish([])
        if self._schema not in driver.notes:
            await self._create_tables_inside(driver)
        return setup.finish(driver.notes[self._schema])

    async def _create_tables_inside(self, driver: Driver) -> None:
        setup = self._setups[driver.dialect]
        if driver.dialect != "mysql":
            values = await run_inside(driver, setup.statements())
            if driver.dialect == "postgres":
                setup.finish(values)
                driver.notes[self._schema] = values
        elif await _transaction.has_used_a_table(driver):
            raise Invalid(
                "the fence's tables are missing, and creating them would commit this transaction; "
                "call Fence.create_tables first"
            )
        else:
            # Creating them ends the transaction, but nothing has been done in it yet.
            await driver.run([*setup.statements(), "COMMIT", "START TRANSACTION"])

    async def _create_tables(self, driver: Driver) -> Statements:
        await _transaction.require_no_transaction(driver)
        setup = self._setups[driver.dialect]
        return setup.finish(await run_alone(driver, setup.statements()))

    async def _prune(self, start: Callable[[Statements], Pruning], driver: Driver) -> int:
        if driver.dialect == "postgres":
            sql = await self._create_tables(driver)
        else:
            await _transaction.require_no_transaction(driver)
            sql = await self._statements(driver)
        pruning = start(sql)
        values: list[str] = []
        while (batch := pruning.next_batch(values)) is not None:
            try:
                values = await run_alone(driver, batch)
            except Exception as error:
                if classify(driver, error) is Failure.OTHER:
                    raise
                # Rows that are in use are left for the next time.
                values = []
                if leave := sql.leave():
                    await run_alone(driver, leave)
        return pruning.removed()


async def _require_other_file(driver: Driver) -> None:
    """The store has a SQLite of its own, and two in one process do not see each other's locks."""
    if await driver.run(["SELECT name FROM sqlite_master WHERE name = 'fencelock_locks'"]):
        raise UnsafeStore(
            "this SQLite file is also a lock store, and using it as both in one Python process can "
            "corrupt it; give the locks a file of their own"
        )


def _bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))
