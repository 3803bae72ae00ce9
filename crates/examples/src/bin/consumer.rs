//! A queue delivers some messages twice. Each is booked once, with no lock.

use fencelock::fence::{self, Once};
use sqlx::sqlite::SqlitePoolOptions;
use sqlx::{query, query_scalar};

const DELIVERIES: [(&str, i64); 5] = [
    ("deposit:1", 500),
    ("deposit:2", 250),
    ("deposit:1", 500),
    ("deposit:3", 100),
    ("deposit:2", 250),
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let pool = SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:").await?;
    query("CREATE TABLE account AS SELECT 0 AS cents").execute(&pool).await?;

    for (id, cents) in DELIVERIES {
        let mut tx = fence::begin(&pool).await?;
        let outcome = fence::once(&mut tx, id).await?;
        if outcome == Once::First {
            query("UPDATE account SET cents = cents + ?").bind(cents).execute(&mut *tx).await?;
        }
        // The key and the booking are committed together. Acknowledge the message after this.
        tx.commit().await?;
        println!("{id}: {outcome:?}");
    }
    let balance: i64 = query_scalar("SELECT cents FROM account").fetch_one(&pool).await?;
    println!("balance: {balance}");
    Ok(())
}
