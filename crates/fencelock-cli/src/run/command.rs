//! Becoming the command, with the locks in its environment.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use fencelock::{ClaimId, Held, Token};
use serde::{Deserialize, Serialize};

use super::Args;
use crate::failure::{self, Failure};
use crate::sys::Signals;

/// The ids of the claims of all enclosing runs, with spaces between.
const CLAIMS: &str = "FENCELOCK_CLAIMS";

/// What the command is told of its locks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grants {
    tokens: BTreeMap<String, u64>,
    claims: Vec<String>,
}

impl Grants {
    /// No name yet, and the claims of the enclosing runs.
    pub fn inherited() -> Self {
        let claims = env::var(CLAIMS).unwrap_or_default();
        Self {
            tokens: BTreeMap::new(),
            claims: claims.split_whitespace().map(Into::into).collect(),
        }
    }

    pub fn is_nested(&self) -> bool {
        !self.claims.is_empty()
    }

    pub fn has_claim(&self, claim: ClaimId) -> bool {
        self.claims.contains(&claim.to_string())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tokens.contains_key(name)
    }

    pub fn set_token(&mut self, name: &str, token: Token) {
        self.tokens.insert(name.to_owned(), token.get());
    }

    pub fn add(&mut self, held: &Held) {
        for held in held.each() {
            self.set_token(held.name(), held.token());
            self.claims.push(held.claim().to_string());
        }
    }
}

/// Returns only if the command cannot be started.
pub fn exec(args: &Args, grants: &Grants, signals: &Signals) -> Failure {
    let program = &args.command[0];
    let mut command = Command::new(program);
    command.args(&args.command[1..]).env(CLAIMS, grants.claims.join(" "));
    let numbered = (1..).zip(&args.names).map(|(n, name)| (format!("_{n}"), name));
    for (suffix, name) in numbered.chain([(String::new(), &args.names[0])]) {
        command.env(format!("FENCELOCK_NAME{suffix}"), name);
        command.env(format!("FENCELOCK_TOKEN{suffix}"), grants.tokens[name].to_string());
    }
    // An enclosing run may have had more names.
    let stale = |n: &usize| env::var_os(format!("FENCELOCK_NAME_{n}")).is_some();
    for n in (args.names.len() + 1..).take_while(stale) {
        command
            .env_remove(format!("FENCELOCK_NAME_{n}"))
            .env_remove(format!("FENCELOCK_TOKEN_{n}"));
    }
    signals.unblock();
    let error = command.exec();
    let status = match error.kind() {
        io::ErrorKind::NotFound => failure::NOT_FOUND,
        _ => failure::NOT_EXECUTABLE,
    };
    Failure::new(status, format!("cannot run {program:?}: {error}"))
}
