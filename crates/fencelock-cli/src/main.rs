//! The `fencelock` command: one module for each subcommand, over the library's public API.

mod completions;
mod doctor;
mod failure;
mod list;
mod man;
mod output;
mod revoke;
mod run;
mod status;
mod store;
mod sys;
mod view;
mod warnings;
mod watch;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::failure::{Failure, Outcome};
use crate::store::Store;

/// Run commands under distributed locks, and see who holds them
#[derive(Parser)]
#[command(name = "fencelock", version, after_long_help = failure::HELP)]
struct Cli {
    #[command(flatten)]
    store: Store,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Status(status::Args),
    List(list::Args),
    Watch(watch::Args),
    Revoke(revoke::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
    Man(man::Args),
}

fn main() -> ExitCode {
    let outcome = Cli::try_parse().or_else(reject).and_then(|Cli { store, command }| {
        warnings::show();
        match command {
            Command::Run(args) => args.run(&store),
            Command::Status(args) => block_on(args.run(&store)),
            Command::List(args) => block_on(args.run(&store)),
            Command::Watch(args) => args.run(&store),
            Command::Revoke(args) => block_on(args.run(&store)),
            Command::Doctor(args) => block_on(args.run(&store)),
            Command::Completions(args) => args.run(),
            Command::Man(args) => args.run(),
        }
    });
    outcome.unwrap_or_else(Failure::report).into()
}

fn block_on<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // Its drop would wait for a name look-up that hangs, and the process is about to end.
    std::mem::forget(runtime);
    outcome
}

/// Ends as clap would, except that a misplaced URL, which may hold a password, is not repeated.
fn reject(error: clap::Error) -> Outcome<Cli> {
    let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let text = error.render().to_string();
    let urls = words.filter_map(|word| word.find("://").map(|at| word[at..].to_owned()));
    let hidden = urls.fold(text.clone(), |text, url| text.replace(&url, "://..."));
    if hidden == text || !error.use_stderr() {
        error.exit();
    }
    Err(Failure::usage(hidden.trim_start_matches("error: ").trim_end()))
}
