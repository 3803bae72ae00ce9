//! Five workers find a cache stale at once. One refreshes it, and the others do not wait.
//!
//! ```text
//! refresh [STORE_URL]
//! ```

use std::time::Duration;

use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> fencelock::Result<()> {
    let store = std::env::args().nth(1).unwrap_or("memory:".into());
    let locks = fencelock::connect(&store).await?;
    let mut workers = JoinSet::new();
    for worker in 1..=5 {
        let refresh = locks.lock("cache:prices").try_run(|_| load_prices());
        workers.spawn(async move {
            match refresh.await? {
                Some(prices) => println!("worker {worker} refreshed {prices} prices"),
                None => println!("worker {worker} skipped, and serves the old prices"),
            }
            Ok(())
        });
    }
    workers.join_all().await.into_iter().collect()
}

async fn load_prices() -> fencelock::Result<usize> {
    tokio::time::sleep(Duration::from_secs(1)).await;
    Ok(250)
}
