//! `fencelock status`.

use crate::failure::Outcome;
use crate::store::Store;
use crate::view::LockJson;
use crate::{output, view};

/// Show who holds a lock, and how many wait for it
#[derive(clap::Args)]
pub struct Args {
    /// The lock's name
    name: String,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Args {
    pub async fn run(self, store: &Store) -> Outcome {
        let status = store.connect().await?.status(&self.name).await?;
        match (self.json, status.is_held(), status.waiting) {
            (true, ..) => output::print_json(&LockJson::from(&status)),
            (_, true, _) => view::print_holders(&[status]),
            (_, _, 0) => output::print(&format!("{:?} is free", self.name)),
            (_, _, waiting) => {
                output::print(&format!("{:?} is free; {waiting} waiting", self.name))
            }
        }?;
        Ok(0)
    }
}
