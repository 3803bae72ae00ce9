//! Checks a store's set-up, and says which promises hold on it.

use std::fmt;
use std::time::{Duration, Instant};

use crate::address::Address;
use crate::name::Name;
use crate::{Client, ErrorKind, Result};

/// How a check came out, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Nothing to do.
    Ok,
    /// Locks are safe, but may be slow or unavailable.
    Warning,
    /// The store would not tell.
    Unknown,
    /// Locks do not work, or a promise does not hold.
    Unsafe,
}

/// A promise that depends on the store's set-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Promise {
    /// P1: two conflicting guards are never valid at once.
    Exclusion,
    /// P2: a holder hears of its loss by a local deadline.
    LossNotice,
    /// P3: a name's tokens rise from grant to grant.
    RisingTokens,
    /// P4: fenced transactions run one at a time, in token order.
    Fence,
    /// P5: an abandoned claim lasts one lease at most.
    NoGhost,
    /// P6: waiting processes take turns in order of arrival.
    Fairness,
    /// P7: memory follows the locks in use.
    BoundedMemory,
}

impl Promise {
    /// Every promise, in order.
    pub const ALL: [Self; 7] = [
        Self::Exclusion,
        Self::LossNotice,
        Self::RisingTokens,
        Self::Fence,
        Self::NoGhost,
        Self::Fairness,
        Self::BoundedMemory,
    ];
}

impl fmt::Display for Promise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exclusion => "P1 one holder at a time",
            Self::LossNotice => "P2 a holder hears of its loss first",
            Self::RisingTokens => "P3 tokens rise",
            Self::Fence => "P4 fenced work runs in token order",
            Self::NoGhost => "P5 nothing abandoned outlasts a lease",
            Self::Fairness => "P6 waiters take turns",
            Self::BoundedMemory => "P7 memory follows the locks in use",
        })
    }
}

/// The outcome of one check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked, such as `eviction`.
    pub check: &'static str,
    /// How it came out.
    pub level: Level,
    /// What was seen. It may hold text from the store.
    pub detail: String,
    /// What to do, unless the level is [`Level::Ok`].
    pub fix: Option<String>,
    /// The promises that fail because of it, or are in doubt if the level is [`Level::Unknown`].
    pub affects: &'static [Promise],
}

impl Finding {
    pub(crate) fn ok(check: &'static str, detail: impl fmt::Display) -> Self {
        Self { check, level: Level::Ok, detail: detail.to_string(), fix: None, affects: &[] }
    }

    pub(crate) fn warning(check: &'static str, detail: impl fmt::Display, fix: &str) -> Self {
        Self { level: Level::Warning, fix: Some(fix.to_owned()), ..Self::ok(check, detail) }
    }

    pub(crate) fn unknown(check: &'static str, detail: impl fmt::Display, fix: &str) -> Self {
        Self { level: Level::Unknown, ..Self::warning(check, detail, fix) }
    }

    pub(crate) fn unsafe_(check: &'static str, detail: impl fmt::Display, fix: &str) -> Self {
        Self { level: Level::Unsafe, ..Self::warning(check, detail, fix) }
    }

    pub(crate) fn affecting(self, affects: &'static [Promise]) -> Self {
        Self { affects, ..self }
    }

    /// The finding for a server that cannot be reached or logged in to.
    pub(crate) fn unreachable(error: &crate::Error) -> Self {
        let fix = match error.kind() {
            ErrorKind::Denied => "check the user and password in the URL",
            _ => "check the host, port and TLS settings in the URL, and that the server is up",
        };
        Self::unsafe_("reachability", error, fix)
    }

    /// The finding for a server that answered in `round_trip`.
    pub(crate) fn reached(
        server: impl fmt::Display,
        round_trip: Duration,
        lease: Duration,
    ) -> Self {
        let detail = format!("{server} answers in {round_trip:.1?}");
        match round_trip > lease / 20 {
            true => Self::warning("reachability", detail, "use a longer lease, or a nearer store"),
            false => Self::ok("reachability", detail),
        }
    }
}

/// Whether a promise holds on a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Nothing that was checked stands against it.
    Holds,
    /// A check that it depends on could not be made.
    Unknown,
    /// The set-up breaks it.
    Fails,
}

/// What [`examine`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The findings, in the order of the checks.
    pub findings: Vec<Finding>,
}

impl Report {
    /// Whether nothing is unsafe, and no promise is in doubt.
    pub fn is_safe(&self) -> bool {
        self.findings.iter().all(|finding| finding.level != Level::Unsafe)
            && Promise::ALL.iter().all(|promise| self.verdict(*promise) != Verdict::Unknown)
    }

    /// Whether `promise` holds on this store.
    pub fn verdict(&self, promise: Promise) -> Verdict {
        let needs_store = !matches!(promise, Promise::LossNotice | Promise::Fence);
        let verdict = |finding: &Finding| match (finding.level, finding.affects.contains(&promise))
        {
            (Level::Unknown, true) => Verdict::Unknown,
            (_, true) => Verdict::Fails,
            (Level::Unsafe, _) if finding.check == "reachability" && needs_store => {
                Verdict::Unknown
            }
            _ => Verdict::Holds,
        };
        self.findings.iter().map(verdict).max().unwrap_or(Verdict::Holds)
    }
}

/// Checks the store at `url`, and the lock `name` if given. It works on a store that
/// [`connect`](crate::connect) refuses, and writes nothing but one short lock of its own.
///
/// # Errors
///
/// Only if the URL or the name is invalid. Everything else is a finding.
pub async fn examine(url: &str, name: Option<&str>) -> Result<Report> {
    let name = name.map(Name::new).transpose()?;
    let client = Client::open(Address::parse(url)?, None)?;
    let mut findings = client.store().diagnose(name.as_ref()).await;
    if findings.iter().any(|found| found.check != "reachability" || found.level != Level::Unsafe) {
        findings.push(lock_cycle(&client).await);
        if let Some(name) = name {
            findings.push(holders(&client, &name).await);
        }
    }
    Ok(Report { findings })
}

async fn lock_cycle(client: &Client) -> Finding {
    let name = format!("fencelock-doctor:{:016x}", fastrand::u64(..));
    let started = Instant::now();
    let cycle = async {
        client.store().ready().await?;
        client.lock(&name).try_now().await?.release().await
    };
    match cycle.await {
        Ok(()) => {
            let took = started.elapsed();
            Finding::ok("permissions", format_args!("took and released a lock in {took:.1?}"))
        }
        Err(error) if error.kind() == ErrorKind::Denied => {
            Finding::unsafe_("permissions", error, "grant this user what the error names")
        }
        Err(error) => Finding::unknown(
            "permissions",
            format_args!("no lock could be taken: {error}"),
            "deal with that, then check again",
        ),
    }
}

async fn holders(client: &Client, name: &str) -> Finding {
    let status = match client.status(name).await {
        Ok(status) => status,
        Err(error) if error.kind() == ErrorKind::Invalid => {
            return Finding::unsafe_("name", error, "lock another name, or move that data");
        }
        Err(error) => return Finding::unknown("name", error, "deal with that, then check again"),
    };
    let mut detail =
        format!("{name:?} has {} holding, {} waiting", status.holders.len(), status.waiting);
    let mut stalled = false;
    for holder in &status.holders {
        detail += &match (&holder.host, holder.pid) {
            (Some(host), Some(pid)) => format!("; process {pid} on {host}"),
            _ => "; a foreign client".to_owned(),
        };
        if let Some(ttl) = holder.ttl {
            detail += &format!(" with {ttl:.1?} left");
            // A live holder renews with two thirds of its lease left.
            stalled |= holder.lease.is_some_and(|lease| ttl < lease / 2);
        }
    }
    match stalled {
        true => Finding::warning(
            "name",
            detail + ", and a holder has stopped renewing",
            "see whether that process is paused or cut off; its claim lapses by itself",
        ),
        false => Finding::ok("name", detail),
    }
}
