//! What PostgreSQL and MySQL have in common: their URLs, errors and findings.

use std::fmt::Display;
use std::path::PathBuf;

use super::dialect::Check;
use super::findings::{FORGETS, NEVER};
use super::link::Failure;
use crate::address::{self, Address, Endpoint};
use crate::doctor::Finding;
use crate::{Error, Result};

/// Batches in flight. More would spread the same calls over more commits.
pub(super) const FLIGHTS: usize = 2;

#[derive(Clone, Copy, Debug)]
pub(super) enum Tls {
    Off,
    IfOffered,
    Required,
    VerifyAuthority,
    VerifyHost,
}

/// Where a URL leads. It takes the options of both databases' own clients.
pub(super) struct Server {
    pub endpoint: Endpoint,
    pub socket: Option<String>,
    pub database: Option<String>,
    pub tls: Option<Tls>,
    pub authority: Option<PathBuf>,
    pub identity: Option<(PathBuf, PathBuf)>,
    pub accepted: Vec<String>,
}

fn take_any(address: &mut Address, keys: &[&str]) -> Result<Option<String>> {
    let mut values: Vec<_> = keys.iter().flat_map(|key| address.take_all(key)).collect();
    if values.len() > 1 {
        return Err(address::invalid(format_args!("it gives `{}` twice", keys[0])));
    }
    Ok(values.pop())
}

fn take_file(address: &mut Address, keys: &[&str]) -> Result<Option<PathBuf>> {
    let readable = |path: String| {
        let found = std::fs::File::open(&path).and_then(|_| std::path::absolute(&path));
        found.map_err(|error| address::invalid(format_args!("`{}`: {error}", keys[0])))
    };
    take_any(address, keys)?.map(readable).transpose()
}

fn parse_tls(mode: String) -> Result<Tls> {
    Ok(match mode.trim().to_ascii_lowercase().replace('_', "-").as_str() {
        "disable" | "disabled" => Tls::Off,
        "allow" | "prefer" | "preferred" => Tls::IfOffered,
        "require" | "required" => Tls::Required,
        "verify-ca" => Tls::VerifyAuthority,
        "verify-full" | "verify-identity" => Tls::VerifyHost,
        _ => {
            return Err(address::invalid(
                "`sslmode` must be disable, prefer, require, verify-ca or verify-full",
            ));
        }
    })
}

impl Server {
    pub fn take(address: &mut Address, default_port: u16) -> Result<Self> {
        let socket = take_any(address, &["socket", "host"])?;
        if socket.as_ref().is_some_and(|path| !path.starts_with('/')) {
            return Err(address::invalid("`socket` and `host` take an absolute path"));
        }
        let mut endpoints = match socket.is_some() && !address.has_hosts() {
            true => vec![Endpoint { host: "localhost".into(), port: default_port }],
            false => address.endpoints(default_port)?,
        };
        if endpoints.len() > 1 {
            return Err(address::invalid("it names several hosts; name the primary alone"));
        }
        let authority = take_file(address, &["sslrootcert", "ssl-ca"])?;
        let tls = take_any(address, &["sslmode", "ssl-mode"])?.map(parse_tls).transpose()?;
        let certificate = take_file(address, &["sslcert", "ssl-cert"])?;
        let identity = match (certificate, take_file(address, &["sslkey", "ssl-key"])?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(address::invalid("`sslcert` and `sslkey` go together")),
        };
        let accepted = address.take_all("accept").join(",").to_ascii_lowercase();
        let accepted: Vec<String> =
            accepted.split_terminator(',').map(|word| word.trim().into()).collect();
        if !accepted.iter().all(|word| word == "restart" || word == "failover") {
            return Err(address::invalid("`accept` takes restart and failover"));
        }
        Ok(Self {
            endpoint: endpoints.remove(0),
            socket,
            database: Some(address.path.trim_matches('/').to_owned()).filter(|it| !it.is_empty()),
            // Whoever names an authority means the server to be checked against it.
            tls: match (tls, &authority) {
                (None, Some(_)) => Some(Tls::VerifyHost),
                (Some(Tls::Required | Tls::IfOffered), Some(_)) => Some(Tls::VerifyAuthority),
                _ => tls,
            },
            authority,
            identity,
            accepted,
        })
    }
}

/// What a database's own error means.
pub(super) enum Meaning {
    Conflict,
    Denied,
    Invalid,
    Unavailable,
}

pub(super) fn failure(
    error: sqlx::Error,
    meaning: impl FnOnce(&dyn sqlx::error::DatabaseError) -> Meaning,
) -> Failure {
    let Some(cause) = error.as_database_error() else { return Error::unavailable(error).into() };
    let message = cause.message();
    Failure::Error(match meaning(cause) {
        Meaning::Conflict => return Failure::Conflict,
        Meaning::Denied => Error::denied(message),
        Meaning::Invalid => address::invalid(message),
        Meaning::Unavailable => Error::unavailable(message),
    })
}

pub(super) fn version(name: impl Display, is_supported: bool, oldest: &str) -> Check {
    match is_supported {
        true => (Finding::ok("version", name), None),
        false => {
            let fix = format!("upgrade to {oldest} or later");
            (Finding::unsafe_("version", format_args!("{name} is too old"), &fix), Some(NEVER))
        }
    }
}

pub(super) fn role(is_read_only: bool) -> Check {
    let (detail, fix) = ("the database is read-only or a replica", "point the URL at the primary");
    match is_read_only {
        true => (Finding::unsafe_("role", detail, fix), Some(NEVER)),
        false => (Finding::ok("role", "the database takes writes"), None),
    }
}

/// What it takes to lose a commit.
pub(super) enum Durability {
    Full,
    /// With the setting to blame and its fix, as for the next.
    LostWithTheMachine(String, &'static str),
    LostWithTheProcess(String, &'static str),
}

pub(super) fn durability(durability: Durability) -> Check {
    let (setting, fix, what, hazard) = match durability {
        Durability::Full => return (Finding::ok("durability", "every grant is synced"), None),
        // Not refused: a machine seldom comes back within a lease.
        Durability::LostWithTheMachine(setting, fix) => (setting, fix, "its machine", None),
        Durability::LostWithTheProcess(setting, fix) => {
            (setting, fix, "the database", Some("restart"))
        }
    };
    let detail = format!("{setting}, so a crash of {what} can forget a grant");
    (Finding::unsafe_("durability", detail, fix).affecting(FORGETS), hazard)
}

pub(super) fn lagging_replicas(count: impl Display, fix: &str) -> Check {
    let detail =
        format!("{count} replicas follow asynchronously, so a failover can forget a grant");
    (Finding::unsafe_("replication", detail, fix).affecting(FORGETS), Some("failover"))
}

pub(super) fn no_replicas() -> Check {
    (Finding::ok("replication", "no replica is connected"), None)
}
