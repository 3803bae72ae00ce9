//! The `--store` option, which every subcommand shares.

use fencelock::Client;

use crate::failure::{Failure, Outcome};

#[derive(clap::Args)]
pub struct Store {
    /// The lock store, such as redis://HOST, postgres://HOST/DB or sqlite:PATH
    #[arg(
        long = "store",
        value_name = "URL",
        env = "FENCELOCK_STORE",
        hide_env_values = true,
        global = true,
        display_order = 100
    )]
    url: Option<String>,
}

impl Store {
    pub fn url(&self) -> Outcome<&str> {
        let url = self.url.as_deref().unwrap_or_default().trim();
        if url.is_empty() {
            return Err(Failure::usage(
                "no store: give --store URL or set FENCELOCK_STORE, \
                 as in redis://HOST, or sqlite:PATH for one host",
            ));
        }
        if url.split(':').next().is_some_and(|scheme| scheme.eq_ignore_ascii_case("memory")) {
            return Err(Failure::usage(
                "memory: lives inside one process, so it would lock nothing; \
                 for one host use sqlite:PATH",
            ));
        }
        Ok(url)
    }

    pub async fn connect(&self) -> Outcome<Client> {
        Ok(fencelock::connect(self.url()?).await?)
    }
}
