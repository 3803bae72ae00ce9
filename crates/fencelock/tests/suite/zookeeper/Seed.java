import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.data.StatPersisted;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/** Writes the snapshot of an old server: Seed DATA_DIR NODE VERSION_OF_ITS_PARENT. */
public final class Seed {
    public static void main(String[] args) throws Exception {
        DataTree tree = new DataTree();
        // Sixty-four times this is 2^53.
        tree.lastProcessedZxid = 1L << 47;
        byte[] record = "1000\n86400000\n1\nseed\n".getBytes("UTF-8");
        String path = "";
        for (String part : args[1].substring(1).split("/")) {
            path += "/" + part;
            tree.createNode(
                    path, record, ZooDefs.Ids.OPEN_ACL_UNSAFE, 0, -1, 1, System.currentTimeMillis());
        }
        StatPersisted parent = tree.getNode(path.substring(0, path.lastIndexOf('/'))).stat;
        parent.setVersion(Integer.parseInt(args[2]));
        parent.setCversion(Integer.MAX_VALUE - 3);
        File data = new File(args[0]);
        new FileTxnSnapLog(data, data).save(tree, new ConcurrentHashMap<>(), true);
    }
}
