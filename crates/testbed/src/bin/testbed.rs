//! Serves tests in other languages. For each line of input that names a kind of server, it prints the
//! URL of one; for SQL, of a new database. The servers stop when the input ends.

use std::sync::LazyLock;

use testbed::{Cluster, MariaDb, Postgres, Redis, ZooKeeper};

fn main() {
    let (redis, zookeeper) = (LazyLock::new(Redis::start), LazyLock::new(ZooKeeper::start));
    let (postgres, mysql) = (LazyLock::new(Postgres::start), LazyLock::new(MariaDb::start));
    let cluster = LazyLock::new(Cluster::start);
    for kind in std::io::stdin().lines().map_while(Result::ok) {
        let url = match &*kind {
            "redis" => redis.url(),
            "cluster" => cluster.url(),
            "postgres" => postgres.fresh_database().url(),
            "mysql" => mysql.fresh_database().url(),
            "zookeeper" => zookeeper.url(),
            _ => panic!("{kind:?} is not a kind of server"),
        };
        println!("{url}");
    }
}
