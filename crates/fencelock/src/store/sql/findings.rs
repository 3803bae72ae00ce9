//! The checks that all SQL stores share, and the refusal of a store that fails one.

use std::time::{Duration, Instant, SystemTime};

use super::dialect::Check;
use super::link::Patient;
use super::{START, Shared, schema};
use crate::doctor::{Finding, Promise};
use crate::{Error, Result, Token};

/// What fails when a database forgets a commit.
pub(super) const FORGETS: &[Promise] = &[Promise::Exclusion];

/// The word of a [`Check`] that `?accept=` does not take.
pub(super) const NEVER: &str = "";

/// One error for every hazard that is not accepted.
pub(super) fn refuse(checks: Vec<Check>, accepted: &[String]) -> Result<()> {
    // In a failover it is so for a moment only.
    if let Some((finding, _)) = checks.iter().find(|(it, why)| it.check == "role" && why.is_some())
    {
        return Err(Error::unavailable(&finding.detail));
    }
    let refusal = |(finding, hazard): Check| {
        let hazard = hazard.filter(|hazard| !accepted.iter().any(|word| word == hazard))?;
        let way_out = match hazard {
            NEVER => String::new(),
            _ => format!(", or add ?accept={hazard} if all work under the lock is fenced"),
        };
        Some(format!("{}: {}{way_out}", finding.detail, finding.fix?))
    };
    let refusals: Vec<_> = checks.into_iter().filter_map(refusal).collect();
    match refusals.is_empty() {
        true => Ok(()),
        false => Err(Error::unsafe_store(refusals.join("; "))),
    }
}

pub(super) async fn diagnose(shared: &Shared) -> Vec<Finding> {
    let mut findings = Vec::new();
    let examined = async {
        let mut link = shared.connect().await?;
        examine(shared, &mut Patient(&mut *link), &mut findings).await?;
        findings.extend(shared.dialect.examine().await);
        Ok(())
    };
    match shared.within(START, examined).await {
        Ok(()) => {}
        Err(error) if findings.is_empty() => findings.push(Finding::unreachable(&error)),
        Err(error) => findings.push(
            Finding::unknown("settings", error, "deal with that, then check again")
                .affecting(FORGETS),
        ),
    }
    findings
}

async fn examine(
    shared: &Shared,
    link: &mut Patient<'_>,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    let (dialect, lease) = (&*shared.dialect, shared.context.lease);
    let asked = Instant::now();
    let now: u64 = link.run(format!("SELECT {}", dialect.words().now)).await?.pop()?;
    let round_trip = asked.elapsed();
    findings.push(Finding::reached("the database", round_trip, lease));
    findings.push(clock(now, round_trip));
    findings.extend(dialect.check(link).await?.into_iter().map(|(finding, _)| finding));
    match schema::is_complete(dialect, link).await {
        Ok(true) => {
            findings.push(Finding::ok("schema", "the lock tables have format 1"));
            let highest = "SELECT coalesce(max(token), 0) FROM fencelock_tokens".to_owned();
            findings.push(tokens(link.run(highest).await?.pop()?, now));
        }
        Ok(false) => findings.push(Finding::ok("schema", "the first lock creates the tables")),
        Err(error) => findings.push(Finding::unsafe_("schema", error, "do as that says")),
    }
    // Last, as a refusal leaves the link unfit.
    if let Some(query) = dialect.words().oldest_transaction {
        let age = link.run(query.to_owned()).await.and_then(|mut output| output.pop());
        findings.push(slow_transactions(age.ok(), lease));
    }
    Ok(())
}

/// An open transaction keeps old versions of the lock rows, and through the fence it blocks a successor.
fn slow_transactions(oldest_seconds: Option<u64>, lease: Duration) -> Finding {
    const CHECK: &str = "slow transactions";
    match oldest_seconds {
        None => Finding::unknown(
            CHECK,
            "this user cannot see the transactions of others",
            "grant it pg_read_all_stats, or on MySQL PROCESS",
        ),
        Some(age) if age > lease.as_secs() => Finding::warning(
            CHECK,
            format_args!("a transaction has been open for {age} s, which slows locks down"),
            "end it; it may be a holder that is paused inside the fence",
        ),
        Some(_) => Finding::ok(CHECK, "none has been open for longer than a lease"),
    }
}

fn clock(now: u64, round_trip: Duration) -> Finding {
    let theirs = SystemTime::UNIX_EPOCH + Duration::from_micros(now);
    let (offset, side) = match theirs.elapsed() {
        Ok(behind) => (behind.saturating_sub(round_trip), "behind"),
        Err(ahead) => (ahead.duration(), "ahead of"),
    };
    let detail = format!("the database's clock is {offset:.1?} {side} this host's");
    match offset > Duration::from_secs(1) {
        true => Finding::warning(
            "clock",
            detail,
            "if the database's is the wrong one, slew it: a step ahead ends leases early",
        ),
        false => Finding::ok("clock", detail),
    }
}

fn tokens(highest: u64, now: u64) -> Finding {
    let lead = Duration::from_micros(highest.saturating_sub(now));
    if highest >= Token::LIMIT - 1 {
        let fix = "empty fencelock_tokens, and reset the marks of every fenced resource";
        Finding::unsafe_("tokens", "tokens have reached 2^53", fix)
    } else if lead > Duration::from_secs(2) {
        Finding::warning(
            "tokens",
            format_args!(
                "tokens are {lead:.0?} ahead of the database's clock, which has gone back"
            ),
            "keep fencelock_tokens until the clock has caught up, or tokens will fall",
        )
    } else {
        Finding::ok("tokens", "tokens follow the database's clock")
    }
}
