"""The fence for data in Redis, through redis-py."""

import asyncio
import uuid

import fencelock
import pytest
import redis
import redis.asyncio


def address(url):
    host, port = url.partition("://")[2].split(",")[0].split(":")
    return {"host": host, "port": int(port)}


@pytest.fixture(params=["redis", "cluster"])
def open_client(request, serve):
    """Opens a client of `redis` or of `redis.asyncio`, on a single server or a Cluster."""
    server = address(serve(request.param))
    kind = "Redis" if request.param == "redis" else "RedisCluster"
    return lambda module=redis, **options: getattr(module, kind)(**server, **options)


@pytest.fixture
def key():
    return f"stock:{uuid.uuid4().hex}"


def outlived(store):
    """A lock whose holder does not know yet that it is lost, and the lock of its successor."""
    stale = store.connect(lease=3600).lock("job").acquire()
    store.expire("job")
    return stale, store.connect().lock("job").acquire()


@pytest.mark.parametrize("options", [{"protocol": 2}, {"protocol": 3, "decode_responses": True}])
def test_a_stale_holder_can_neither_write_nor_enter(store, open_client, key, options):
    with open_client(**options) as data:
        stale, successor = outlived(store)
        early = stale.fence_redis(data, [key])
        assert early.write(("SET", key, 7), ("INCRBY", key, 2))[1] == 9
        successor.fence_redis(data, [key]).write(("DECR", key))
        with pytest.raises(fencelock.Fenced):
            early.write(("SET", key, 0))
        assert stale.wait_lost(0) == "fenced"
        assert int(data.get(key)) == 8

        stale, successor = outlived(store := fencelock.MemoryStore())
        successor.fence_redis(data, [key + ":other"])
        with pytest.raises(fencelock.Fenced):
            stale.fence_redis(data, [key + ":other"])


async def test_a_stale_task_is_fenced_and_not_cancelled(store, open_client, key):
    async with open_client(redis.asyncio) as data:
        stale, successor = outlived(store)

        async def work():
            async with stale:
                early = await stale.fence_redis_async(data, [key])
                late = await successor.fence_redis_async(data, [key])
                assert await late.write_async(("INCR", key)) == [1]
                try:
                    await early.write_async(("SET", key, 0))
                finally:
                    await asyncio.sleep(0.01)
                    await data.set(key + ":rolled back", 1)

        with pytest.raises(fencelock.Fenced):
            await work()
        assert await data.exists(key + ":rolled back")
        assert await data.get(key) == b"1"


def test_keys_and_values_stay_data(locks, open_client, key):
    key, value = key.encode() + b" \r\n\xff'}", b"\x00\xfe\"); redis.call('FLUSHALL') --"
    with open_client() as data, locks.lock("job") as held:
        assert held.fence_redis(data, [key]).write(("SET", key, value), ("GET", key))[1] == value


def test_misuse_is_refused_before_anything_is_written(locks, open_client, key):
    with open_client() as data, locks.lock("job") as held:
        fence = held.fence_redis(data, [key])
        with pytest.raises(fencelock.Invalid, match="was not entered"):
            fence.write(("SET", key, 1), ("SET", "other", 1))
        with pytest.raises(TypeError, match="list"):
            fence.write("SET", key, 1)
        with pytest.raises(TypeError, match="list"):
            held.fence_redis(data, key)
        with pytest.raises(fencelock.Unsupported, match="Pipeline"):
            held.fence_redis(data.pipeline(), [key])
        with pytest.raises(fencelock.Invalid, match="_async"):
            held.fence_redis(open_client(redis.asyncio), [key])
        with locks.lock("other", shared=True) as reader, pytest.raises(fencelock.Invalid):
            reader.fence_redis(data, [key])
        assert data.get(key) is None
        with pytest.raises(redis.ResponseError):
            fence.write(("SET", key, "text"), ("INCR", key))


def test_keys_in_several_slots_of_a_cluster_are_invalid(locks, serve):
    with (
        redis.RedisCluster(**address(serve("cluster"))) as data,
        locks.lock("job") as held,
        pytest.raises(fencelock.Invalid, match="share a slot"),
    ):
        held.fence_redis(data, ["{a}1", "{b}1"])
