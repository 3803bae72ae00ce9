//! The spellings in which the databases differ.

/// The pieces from which shared statements are made.
pub(crate) struct Words {
    pub kind: &'static str,
    /// Microseconds since 1970.
    pub now: &'static str,
    /// The `name` column in hexadecimal.
    pub key: &'static str,
    /// What stands before and after hexadecimal digits to make bytes of them.
    pub bytes: (&'static str, &'static str),
    /// A query for the table and column names of the lock tables, in the columns' order.
    pub columns: &'static str,
    /// A query for the age in seconds of the oldest open transaction, or -1 if some are hidden.
    pub oldest_transaction: Option<&'static str>,
}

impl Words {
    pub fn bytes(&self, key: &str) -> String {
        format!("{}{key}{}", self.bytes.0, self.bytes.1)
    }

    /// The start of a query for rows as [`Row::parse`](super::row::Row::parse) takes them.
    pub(super) fn select(&self) -> String {
        format!("SELECT {}, version, token, written, ledger FROM", self.key)
    }

    /// A query for the rows of `keys`.
    pub(super) fn select_keys(&self, table: &str, keys: &[String]) -> String {
        let names: Vec<_> = keys.iter().map(|key| self.bytes(key)).collect();
        format!("{} {table} WHERE name IN ({}) ORDER BY name", self.select(), names.join(","))
    }
}

#[cfg(feature = "postgres")]
pub(crate) const POSTGRES: Words = Words {
    kind: "postgres",
    oldest_transaction: Some(
        "SELECT CASE WHEN bool_or(query = '<insufficient privilege>') THEN -1 \
         ELSE coalesce(date_part('epoch', max(now() - xact_start)), 0)::bigint END \
         FROM pg_stat_activity WHERE datname = current_database()",
    ),
    now: "(date_part('epoch', clock_timestamp()) * 1000000)::bigint",
    key: "encode(name, 'hex')",
    bytes: ("decode('", "', 'hex')"),
    columns: "SELECT relname, attname FROM pg_class c JOIN pg_attribute ON attrelid = c.oid \
              WHERE c.oid IN (to_regclass('fencelock_format'), to_regclass('fencelock_locks'), \
                              to_regclass('fencelock_tokens')) \
              AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
};

#[cfg(feature = "mysql")]
pub(crate) const MYSQL: Words = Words {
    kind: "mysql",
    oldest_transaction: Some(
        "SELECT coalesce(max(TIMESTAMPDIFF(SECOND, \
         CONVERT_TZ(trx_started, 'SYSTEM', '+00:00'), UTC_TIMESTAMP())), 0) \
         FROM information_schema.innodb_trx",
    ),
    now: "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
    key: "HEX(name)",
    bytes: ("x'", "'"),
    columns: "SELECT table_name, column_name FROM information_schema.columns \
              WHERE table_schema = DATABASE() \
              AND table_name IN ('fencelock_format', 'fencelock_locks', 'fencelock_tokens') \
              ORDER BY ordinal_position",
};

#[cfg(feature = "sqlite")]
pub(crate) const SQLITE: Words = Words {
    kind: "sqlite",
    oldest_transaction: None,
    now: "(CAST(round(unixepoch('subsec') * 1000) AS INTEGER) * 1000)",
    key: "hex(name)",
    bytes: ("x'", "'"),
    columns: "SELECT lower(t.name), c.name FROM sqlite_master t, pragma_table_info(t.name) c \
              WHERE t.name LIKE 'fencelock%' ORDER BY c.cid",
};
