import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.RandomAccessFile;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.VarHandle;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.stream.IntStream;
import org.redisson.Redisson;
import org.redisson.api.RBucket;
import org.redisson.api.RFencedLock;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;
import org.redisson.client.codec.LongCodec;
import org.redisson.config.Config;

/** The benchmark's worker for Redisson. bench/src/job.rs has the protocol. */
public final class Worker {
  record Job(
      String library,
      String topology,
      List<String> addresses,
      int tasks,
      String name,
      boolean shared,
      String section,
      String counter,
      long leadInMs,
      long measureMs) {}

  record Report(long grants, long counted, int[] waitsUs) {}

  /** The measured stretch, in terms of {@link System#nanoTime}. */
  record Window(long start, long end) {}

  record Lock(Runnable acquire, Runnable release) {}

  private static final VarHandle LONGS =
      MethodHandles.byteBufferViewVarHandle(long[].class, ByteOrder.nativeOrder());
  private static final Gson JSON =
      new GsonBuilder()
          .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
          .create();

  // Both are kept from job to job, as an application keeps them.
  private static final Map<List<String>, RedissonClient> CLIENTS = new HashMap<>();
  private static final ExecutorService THREADS = Executors.newCachedThreadPool();

  private Worker() {}

  /** Serves jobs until the input ends. It exits outright, as Redisson's threads would linger. */
  public static void main(String[] args) {
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    try {
      for (String line = input.readLine(); line != null; line = input.readLine()) {
        System.out.println(JSON.toJson(run(JSON.fromJson(line, Job.class), input)));
      }
      System.exit(0);
    } catch (Exception error) {
      error.printStackTrace();
      System.exit(1);
    }
  }

  private static Report run(Job job, BufferedReader input) throws Exception {
    RedissonClient client = CLIENTS.computeIfAbsent(job.addresses(), addresses -> connect(job));
    Runnable section = section(job, client);
    var window = new CompletableFuture<Window>();
    List<Future<Report>> tasks = new ArrayList<>();
    for (int task = 0; task < job.tasks(); task++) {
      Lock lock = lock(job, client, job.shared() ? job.name() : job.name() + ":" + task);
      tasks.add(THREADS.submit(() -> cycle(lock, section, window.join())));
    }
    System.out.println(JSON.toJson("ready"));
    input.readLine();
    long start = System.nanoTime() + job.leadInMs() * 1_000_000;
    window.complete(new Window(start, start + job.measureMs() * 1_000_000));

    List<Report> reports = new ArrayList<>();
    for (Future<Report> task : tasks) {
      reports.add(task.get());
    }
    return new Report(
        reports.stream().mapToLong(Report::grants).sum(),
        reports.stream().mapToLong(Report::counted).sum(),
        reports.stream().flatMapToInt(report -> Arrays.stream(report.waitsUs())).toArray());
  }

  private static Report cycle(Lock lock, Runnable section, Window window) {
    long grants = 0;
    long counted = 0;
    IntStream.Builder waits = IntStream.builder();
    for (long asked = System.nanoTime(); asked < window.end(); asked = System.nanoTime()) {
      lock.acquire().run();
      long granted = System.nanoTime();
      section.run();
      lock.release().run();
      grants++;
      if (granted >= window.start()) {
        waits.add((int) ((granted - asked) / 1000));
        counted += granted < window.end() ? 1 : 0;
      }
    }
    return new Report(grants, counted, waits.build().toArray());
  }

  private static RedissonClient connect(Job job) {
    String[] urls = job.addresses().stream().map(host -> "redis://" + host).toArray(String[]::new);
    var config = new Config();
    switch (job.topology()) {
      case "cluster" -> config.useClusterServers().addNodeAddress(urls);
      case "replicated" ->
          config.useMasterSlaveServers().setMasterAddress(urls[0]).addSlaveAddress(urls[1]);
      default -> config.useSingleServer().setAddress(urls[0]);
    }
    return Redisson.create(config);
  }

  /** With no lease given, so under the watchdog. */
  private static Lock lock(Job job, RedissonClient client, String name) {
    if (job.library().equals("redisson-fenced")) {
      RFencedLock lock = client.getFencedLock(name);
      return new Lock(lock::lockAndGetToken, lock::unlock);
    }
    RLock lock = client.getLock(name);
    return new Lock(lock::lock, lock::unlock);
  }

  private static Runnable section(Job job, RedissonClient client) throws IOException {
    if (job.section().equals("memory")) {
      try (var file = new RandomAccessFile(job.counter(), "rw")) {
        ByteBuffer page = file.getChannel().map(FileChannel.MapMode.READ_WRITE, 0, Long.BYTES);
        return () -> LONGS.setRelease(page, 0, (long) LONGS.getAcquire(page, 0) + 1);
      }
    }
    if (job.section().equals("redis")) {
      RBucket<Long> counter = client.getBucket(job.counter(), LongCodec.INSTANCE);
      return () -> counter.set(counter.get() + 1);
    }
    return () -> {};
  }
}
