//! `fencelock completions`.

use std::io;

use clap::CommandFactory;
use clap_complete::{Generator, Shell};

use crate::Cli;
use crate::failure::Outcome;

/// Print the completion script for a shell
#[derive(clap::Args)]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Args {
    pub fn run(self) -> Outcome {
        let mut command = Cli::command().bin_name("fencelock");
        command.build();
        self.shell.try_generate(&command, &mut io::stdout())?;
        Ok(0)
    }
}
