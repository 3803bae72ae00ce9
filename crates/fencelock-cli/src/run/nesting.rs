//! Re-entering the locks of enclosing runs.
//!
//! Claim ids are random, so a store that has an enclosing run's claim is the same store, however
//! its URL is spelt.

use fencelock::{Client, Holder, Mode};

use super::Args;
use super::command::Grants;
use crate::failure::{self, Failure, Outcome};
use crate::{output, sys};

/// The names that enclosing runs hold for us.
pub async fn enter(args: &Args, client: &Client) -> Outcome<Grants> {
    let mut grants = Grants::inherited();
    if !grants.is_nested() {
        return Ok(grants);
    }
    for name in &args.names {
        let holders = client.status(name).await?.holders;
        let inherited = |holder: &&Holder| holder.claim.is_some_and(|id| grants.has_claim(id));
        let Some(holder) = holders.iter().find(inherited) else { continue };
        let Holder {
            token: Some(token), mode: Some(mode), host: Some(host), pid: Some(pid), ..
        } = holder
        else {
            continue;
        };
        // A daemon inherits the variables too, but nothing would stop it when the lock ends.
        if !(sys::is_this_host(host) && sys::shares_session(*pid)) {
            output::say(&format!(
                "{name:?} is held by the run that started this one, which has ended or is in \
                 another session; so it is not re-entered"
            ));
            continue;
        }
        if holder.revoked {
            return Err(Failure::new(
                failure::LOST,
                format!("lock {name:?} is lost: it was revoked"),
            ));
        }
        let wanted = args.mode();
        if wanted != *mode && (*mode, wanted) != (Mode::Exclusive, Mode::Shared) {
            return Err(Failure::usage(format!(
                "an enclosing run holds {name:?} {}, so this one cannot hold it {}",
                manner(*mode),
                manner(wanted)
            )));
        }
        grants.set_token(name, *token);
    }
    Ok(grants)
}

fn manner(mode: Mode) -> String {
    match mode {
        Mode::Exclusive => "exclusively".to_owned(),
        Mode::Shared => "shared".to_owned(),
        Mode::Permits(permits) => format!("with --permits {permits}"),
    }
}
