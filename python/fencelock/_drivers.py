"""Runs SQL on the caller's own connection, whatever its driver.

The fence is written once, as coroutines. On a blocking driver they never suspend, so `run` takes
them to their end without an event loop. No driver is imported unless the caller has done so.
"""

import sys
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Literal, cast
from weakref import WeakKeyDictionary

from ._native import Call
from ._types import Invalid, Unsupported

type Dialect = Literal["postgres", "mysql", "sqlite"]
type Job[T] = Callable[[Driver], Coroutine[Any, Any, T]]

# By the name of a driver's package, or of a dialect of SQLAlchemy.
_DIALECTS: dict[str, Dialect] = {
    "psycopg": "postgres",
    "psycopg2": "postgres",
    "postgresql": "postgres",
    "pymysql": "mysql",
    "MySQLdb": "mysql",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite3": "sqlite",
    "sqlite": "sqlite",
}


def run[T](connection: Any, job: Job[T]) -> T:
    """Runs `job` on a blocking connection."""
    if _is_async(connection):
        raise Invalid("the connection is async; await the method that ends in _async")
    if _is(connection, "sqlalchemy.orm", "scoped_session"):
        connection = connection()
    if _is(connection, "sqlalchemy.orm", "Session"):
        return complete(job(SqlAlchemy(connection.connection(), connection)))
    if _is(connection, "sqlalchemy.engine", "Connection"):
        return complete(job(SqlAlchemy(connection)))
    if hasattr(connection, "wrap_database_errors"):  # Django
        connection.ensure_connection()
        connection.validate_no_broken_transaction()
        with connection.wrap_database_errors:
            return run(connection.connection, job)
    driver = Psycopg if _is(connection, "psycopg", "Connection") else DbApi
    return complete(job(driver(connection, _dialect_of(connection))))


async def run_async[T](connection: Any, job: Job[T]) -> T:
    """Runs `job` on an async connection."""
    if not _is_async(connection):
        raise Invalid(
            f"{type(connection).__name__} is not an async connection of psycopg or SQLAlchemy"
        )
    if _is(connection, "psycopg", "AsyncConnection"):
        return await job(AsyncPsycopg(connection, "postgres"))
    if _is(connection, "sqlalchemy.ext.asyncio", "async_scoped_session"):
        connection = connection()
    return cast(T, await connection.run_sync(run, job))


def _is(connection: object, module: str, *classes: str) -> bool:
    found = sys.modules.get(module)
    return any(isinstance(connection, getattr(found, name, ())) for name in classes)


def _is_async(connection: object) -> bool:
    classes = ("AsyncConnection", "AsyncSession", "async_scoped_session")
    return _is(connection, "psycopg", "AsyncConnection") or _is(
        connection, "sqlalchemy.ext.asyncio", *classes
    )


def _dialect_of(connection: object) -> Dialect:
    packages = (kind.__module__.partition(".")[0] for kind in type(connection).__mro__)
    dialect = next(filter(None, map(_DIALECTS.get, packages)), None)
    if dialect is None or not hasattr(connection, "commit"):
        raise Unsupported(
            f"the fence cannot use a {type(connection).__name__}; give it a connection of psycopg, "
            "sqlite3, PyMySQL or Django, or a Connection or Session of SQLAlchemy"
        )
    return dialect


def complete[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Gives the result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise AssertionError("a blocking driver never suspends")


def _values(rows: Any) -> list[str]:
    """The last column of each row, whatever the connection's kind of row and of text."""
    values = ([*row.values()][-1] if isinstance(row, Mapping) else row[-1] for row in rows)
    return [value.decode() if isinstance(value, bytes) else value for value in values]


class DbApi:
    """A connection of a driver that follows the DB-API. The other drivers are variations on it."""

    _notes: ClassVar[WeakKeyDictionary[Any, dict[object, Any]]] = WeakKeyDictionary()

    def __init__(self, connection: Any, dialect: Dialect) -> None:
        self.connection = connection
        self.dialect = dialect

    @property
    def raw(self) -> Any:
        """The driver's own connection."""
        return self.connection

    @property
    def notes(self) -> dict[object, Any]:
        """What the fence remembers of a connection to a server."""
        return self._notes.setdefault(self.connection, {})

    @property
    def autocommits(self) -> bool:
        """Whether PostgreSQL's driver sends no BEGIN."""
        return bool(self.connection.autocommit)

    async def run(self, batch: list[str]) -> list[str]:
        """Runs statements in order, and gives the values of their rows."""
        return self._run(batch)

    def _run(self, batch: list[str]) -> list[str]:
        values, cursor = [], self.connection.cursor()
        if self.dialect == "sqlite":
            cursor.row_factory = None
        for statement in batch:
            cursor.execute(statement)
            if cursor.description:
                values += _values(cursor.fetchall())
        cursor.close()
        return values

    async def end(self, how: Literal["commit", "rollback"]) -> None:
        getattr(self.connection, how)()

    def run_before_end(self, batch: list[str]) -> None:
        """Runs `batch` when the transaction ends. The DB-API has no hook for that."""
        overrides = vars(self.connection)

        def end(how: str) -> None:
            del overrides["commit"], overrides["rollback"]
            self._run(batch)
            getattr(self.connection, how)()

        overrides.update(commit=lambda: end("commit"), rollback=lambda: end("rollback"))

    def refresh(self) -> None:
        """Forgets what was read before the fence."""

    async def wait[T](self, call: Call[T]) -> T:
        return call.wait()


type Driver = DbApi


class Psycopg(DbApi):
    """psycopg 3, which sends a batch in one round trip."""

    async def run(self, batch: list[str]) -> list[str]:
        with self.connection.cursor(row_factory=lambda _: tuple) as cursor:
            cursor.execute(";\n".join(batch), prepare=False)
            values = []
            while True:
                values += _values(cursor.fetchall() if cursor.description else ())
                if not cursor.nextset():
                    return values


class AsyncPsycopg(DbApi):
    async def run(self, batch: list[str]) -> list[str]:
        async with self.connection.cursor(row_factory=lambda _: tuple) as cursor:
            await cursor.execute(";\n".join(batch), prepare=False)
            values = []
            while True:
                values += _values(await cursor.fetchall() if cursor.description else ())
                if not cursor.nextset():
                    return values

    async def end(self, how: Literal["commit", "rollback"]) -> None:
        await getattr(self.connection, how)()

    async def wait[T](self, call: Call[T]) -> T:
        return await call


class SqlAlchemy(DbApi):
    """A `Connection`. With an async driver, this runs in SQLAlchemy's greenlet."""

    def __init__(self, connection: Any, session: Any = None) -> None:
        if (dialect := _DIALECTS.get(connection.dialect.name)) is None:
            raise Unsupported(f"the fence has no SQL for {connection.dialect.name}")
        super().__init__(connection, dialect)
        self.session = session

    @property
    def raw(self) -> Any:
        return self.connection.connection.driver_connection

    @property
    def notes(self) -> dict[object, Any]:
        return cast(dict[object, Any], self.connection.info.setdefault("fencelock", {}))

    @property
    def autocommits(self) -> bool:
        return bool(self.connection.connection.dbapi_connection.autocommit)

    async def run(self, batch: list[str]) -> list[str]:
        values = []
        for statement in batch:
            result = self.connection.exec_driver_sql(statement, None, {"no_parameters": True})
            if result.returns_rows:
                values += _values(result)
        return values

    def run_before_end(self, batch: list[str]) -> None:
        event = sys.modules["sqlalchemy.event"]
        self.notes["before end"] = batch
        for name in ("commit", "rollback"):
            if not event.contains(self.connection, name, _before_end):
                event.listen(self.connection, name, _before_end)

    def refresh(self) -> None:
        # A session answers from the objects that it has loaded, and even a query leaves them as is.
        if self.session is not None:
            self.session.flush()
            self.session.expire_all()

    async def wait[T](self, call: Call[T]) -> T:
        if not self.connection.dialect.is_async:
            return call.wait()
        return cast(T, sys.modules["sqlalchemy.util"].await_only(_awaited(call)))


async def _awaited[T](call: Call[T]) -> T:
    return await call


def _before_end(connection: Any) -> None:
    # If the connection is broken, the commit or the rollback reports that.
    with suppress(Exception):
        if not connection.invalidated and (batch := connection.info["fencelock"].pop("before end")):
            DbApi(connection.connection, "mysql")._run(batch)
