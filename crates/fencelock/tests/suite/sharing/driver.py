"""redis-py's Lock under a test's control, with the arguments and lines of Driver.java."""

import logging
import sys
import time

import redis
from redis.lock import Lock

HAND_OVERS = 10

Client = redis.Redis | redis.RedisCluster


def count(client: Client, lock: Lock) -> int:
    """Adds to a counter until others have come in between often enough. Returns how much."""
    key = f"{{{lock.name}}}:count"
    added, hand_overs, written = 0, 0, -1
    while hand_overs < HAND_OVERS:
        with lock:
            read = int(client.get(key))
            hand_overs += read != written
            written = read + 1
            client.set(key, written)
        added += 1
        # Its release wakes nobody, so others get in only while it stays away.
        time.sleep(0.005)
    return added


def obey(client: Client, verb: str, lock: Lock) -> object:
    if verb == "try":
        return lock.acquire(blocking=False)
    if verb == "unlock":
        lock.release()
        return True
    if verb == "query":
        return lock.locked()
    return count(client, lock)


def main() -> None:
    # Its Cluster client logs each error reply, even one that it goes on to handle.
    logging.disable()
    shape, url = sys.argv[1:]
    client = (redis.RedisCluster if shape == "cluster" else redis.Redis).from_url(url)
    locks: dict[str, Lock] = {}
    for line in sys.stdin:
        verb, _, name = line.split()
        lock = locks.setdefault(name, client.lock(name, timeout=600, sleep=0.002))
        try:
            print(str(obey(client, verb, lock)).lower(), flush=True)
        except redis.RedisError as error:
            print(repr(error), flush=True)


if __name__ == "__main__":
    main()
