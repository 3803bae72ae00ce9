//! `fencelock list`.

use std::io::{self, IsTerminal};

use crate::failure::Outcome;
use crate::store::Store;
use crate::view::LockJson;
use crate::{output, view};

/// List the locks that are held
#[derive(clap::Args)]
pub struct Args {
    /// Only names that start with this
    prefix: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Args {
    pub async fn run(self, store: &Store) -> Outcome {
        let locks = store.connect().await?.list(&self.prefix.unwrap_or_default()).await?;
        if self.json {
            output::print_json(&locks.iter().map(LockJson::from).collect::<Vec<_>>())?;
        } else if !locks.is_empty() {
            view::print_holders(&locks)?;
        } else if io::stdout().is_terminal() {
            output::print("no locks are held")?;
        }
        Ok(0)
    }
}
