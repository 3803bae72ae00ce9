import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import org.redisson.Redisson;
import org.redisson.api.RBucket;
import org.redisson.api.RFencedLock;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.client.codec.StringCodec;
import org.redisson.config.Config;

/**
 * Redisson under a test's control: Driver single|cluster URL. It reads lines of "VERB KIND NAME",
 * and answers each with one line: the result, or the exception.
 */
public final class Driver {
    private static final long TEN_MINUTES = 600_000;
    private static final int HAND_OVERS = 25;

    private final RedissonClient redisson;

    private Driver(RedissonClient redisson) {
        this.redisson = redisson;
    }

    public static void main(String[] args) throws Exception {
        Config config = new Config();
        // Only the limits differ from the defaults, for a small and busy machine.
        config.setNettyThreads(2).setThreads(2);
        if (args[0].equals("cluster")) {
            config.useClusterServers().addNodeAddress(args[1]).setTimeout(60_000)
                    .setSubscriptionTimeout(60_000).setMasterConnectionMinimumIdleSize(2);
        } else {
            config.useSingleServer().setAddress(args[1]).setTimeout(60_000)
                    .setSubscriptionTimeout(60_000).setConnectionMinimumIdleSize(2);
        }
        Driver driver = new Driver(Redisson.create(config));
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            String[] words = line.split(" ");
            try {
                System.out.println(driver.obey(words[0], words[1], words[2]));
            } catch (RuntimeException error) {
                System.out.println(error.toString().replace('\n', ' '));
            }
        }
        System.exit(0);
    }

    private RLock lock(String kind, String name) {
        return switch (kind) {
            case "plain" -> redisson.getLock(name);
            case "fenced" -> redisson.getFencedLock(name);
            case "fair" -> redisson.getFairLock(name);
            case "spin" -> redisson.getSpinLock(name);
            case "read" -> redisson.getReadWriteLock(name).readLock();
            case "write" -> redisson.getReadWriteLock(name).writeLock();
            default -> throw new IllegalArgumentException(kind);
        };
    }

    private Object obey(String verb, String kind, String name) throws InterruptedException {
        if (kind.equals("semaphore")) {
            var semaphore = redisson.getSemaphore(name);
            return verb.equals("create") ? semaphore.trySetPermits(2) : semaphore.tryAcquire();
        }
        if (kind.equals("expirable")) {
            var semaphore = redisson.getPermitExpirableSemaphore(name);
            return verb.equals("create") ? semaphore.trySetPermits(2) : semaphore.tryAcquire() != null;
        }
        RLock lock = lock(kind, name);
        return switch (verb) {
            case "lock" -> lock.tryLock(TEN_MINUTES, TEN_MINUTES, MILLISECONDS);
            case "try" -> lock.tryLock();
            case "wait" -> lock.tryLock(30, MILLISECONDS);
            case "token" -> String.valueOf(((RFencedLock) lock).tryLockAndGetToken(0, MILLISECONDS));
            case "unlock" -> {
                lock.unlock();
                yield true;
            }
            case "force" -> lock.forceUnlock();
            case "query" -> lock.isLocked() + " " + lock.isHeldByCurrentThread() + " "
                    + lock.getHoldCount() + " " + (lock.remainTimeToLive() > 0);
            case "count" -> count(lock, name);
            default -> throw new IllegalArgumentException(verb);
        };
    }

    /** Adds to a counter until others have come in between often enough. Returns how much. */
    private int count(RLock lock, String name) {
        RBucket<String> counter = redisson.getBucket("{" + name + "}:count", StringCodec.INSTANCE);
        int added = 0;
        long written = -1;
        for (int handOvers = 0; handOvers < HAND_OVERS; added++) {
            if (lock instanceof RFencedLock fenced) {
                String token = fenced.lockAndGetToken().toString();
                redisson.<String>getList("{" + name + "}:tokens", StringCodec.INSTANCE).add(token);
            } else {
                lock.lock();
            }
            long read = Long.parseLong(counter.get());
            handOvers += read == written ? 0 : 1;
            written = read + 1;
            counter.set(Long.toString(written));
            lock.unlock();
        }
        return added;
    }
}
