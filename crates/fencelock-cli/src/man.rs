//! `fencelock man`.

use std::path::PathBuf;
use std::{fs, io};

use clap::CommandFactory;

use crate::Cli;
use crate::failure::{self, Failure, Outcome};

/// Print the man page, or write one for each subcommand
#[derive(clap::Args)]
pub struct Args {
    /// Write all pages into this directory, such as /usr/local/share/man/man1
    #[arg(value_hint = clap::ValueHint::DirPath)]
    dir: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> Outcome {
        let command = Cli::command().disable_help_subcommand(true);
        match self.dir {
            None => clap_mangen::Man::new(command).render(&mut io::stdout())?,
            Some(dir) => fs::create_dir_all(&dir)
                .and_then(|()| clap_mangen::generate_to(command, &dir))
                .map_err(|error| Failure::new(failure::SYSTEM, format!("{dir:?}: {error}")))?,
        }
        Ok(0)
    }
}
