//! Status, list and revoke.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::router::Router;
use super::script::{Call, Reply, parse_mode};
use crate::address::Endpoint;
use crate::name::Name;
use crate::{Error, ErrorKind, Holder, Mode, Result, Revoke, Status, Token};

/// The keys that one SCAN looks at, and so the most that one script reads.
const PAGE: usize = 500;

pub(super) fn not_a_lock(name: &str, kind: &str) -> Error {
    Error::invalid(format_args!(
        "the key for {name:?} is somebody's data (a {kind}), not a lock; it was left as it is"
    ))
}

/// The holders in one of our hashes, given as fields and values on a line each.
fn holders(hash: &str, now: u64, key_ttl: u64) -> Vec<Holder> {
    let lines: Vec<&str> = hash.split('\n').collect();
    let fields = || lines.chunks_exact(2).map(|pair| (pair[0], pair[1]));
    let mut mark = fields()
        .find(|(field, _)| *field == "fencelock")
        .unwrap_or_default()
        .1
        .splitn(3, ' ')
        .skip(1);
    let (mode, sole_holder) = (mark.next().and_then(parse_mode), mark.next());
    let holder = |(field, record): (&str, &str)| {
        let id = field.strip_prefix("revoked:");
        let claim = id.unwrap_or(field).parse().ok()?;
        let mut record = record.splitn(4, ' ');
        let mut number = || record.next()?.parse::<u64>().ok();
        let (token, since, until) = (number()?, number()?, number()?);
        let ttl = if mode == Some(Mode::Exclusive) { key_ttl } else { until.checked_sub(now)? };
        let (who, label) = record.next().or(sole_holder)?.split_once('\t')?;
        let mut who = who.splitn(3, ' ');
        Some(Holder {
            claim: Some(claim),
            token: Some(Token(token)),
            mode,
            lease: who.next()?.parse().ok().map(Duration::from_millis),
            pid: who.next()?.parse().ok(),
            host: who.next().map(Into::into),
            label: (!label.is_empty()).then(|| label.to_owned()),
            held_for: Some(Duration::from_millis(now.saturating_sub(since))),
            ttl: Some(Duration::from_millis(ttl)),
            revoked: id.is_some(),
        })
    };
    let mut holders: Vec<Holder> = fields().filter_map(holder).collect();
    holders.sort_by_key(|holder| holder.token);
    holders
}

fn status(name: &str, reply: &Reply) -> Result<Status> {
    let (waiting, ttl) = (reply.number(0) as usize, reply.number(1));
    let holders = match reply.kind.as_str() {
        "data" => return Err(not_a_lock(name, &reply.text)),
        "" | "seen" => holders(&reply.text, reply.shared.0, ttl),
        _ => vec![Holder { ttl: Some(Duration::from_millis(ttl)), ..Holder::default() }],
    };
    Ok(Status { name: name.to_owned(), holders, waiting })
}

impl Router {
    /// Shows a name, and revokes it if told how.
    pub async fn operate(&self, name: &Name, how: Option<Revoke>) -> Result<Status> {
        super::keys::Keys::check(name)?;
        let call = [Call::Operate(name, how)];
        let started = std::time::Instant::now();
        let (reply, _) = match self.execute(&call).await.remove(0) {
            // A connection that was closed while idle fails at once, and a new one may do.
            Err(error)
                if error.kind() == ErrorKind::Unavailable
                    && started.elapsed() < self.config.context.timeout / 8 =>
            {
                self.execute(&call).await.remove(0)
            }
            answer => answer,
        }?;
        match (reply.kind.as_str(), how) {
            (kind @ ("string" | "hash"), Some(_)) => Err(Error::invalid(format_args!(
                "the key for {name:?} is a {kind} with a TTL, which may be another client's lock or \
                 somebody's data; it was left as it is"
            ))),
            ("redisson", Some(Revoke::Gracefully)) => Err(Error::unsupported(format_args!(
                "{name:?} is held by Redisson, which cannot be told of a loss; only revoking it at \
                 once can take it away"
            ))),
            _ => status(name, &reply),
        }
    }

    pub async fn list(&self, start: &str) -> Result<Vec<Status>> {
        if let super::router::Topology::Cluster(cluster) = &self.topology {
            // No redirect would tell of a primary that has joined.
            cluster.chart.peek().inspect(|slots| cluster.chart.doubt(&slots.primaries[0]));
        }
        let primaries = self.primaries().await?;
        let lists = try_join_all(primaries.iter().map(|primary| async move {
            let list = self.list_on(primary, start).await;
            list.inspect_err(|_| self.doubt(primary, true))
        }));
        Ok(lists.await?.concat())
    }

    async fn list_on(&self, primary: &Endpoint, start: &str) -> Result<Vec<Status>> {
        let (keys, link) = (&self.config.keys, self.server(primary).link().await?);
        let scan = async |cursor: Option<u64>| {
            let Some(cursor) = cursor else { return Ok(None) };
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(keys.pattern(start)).arg("COUNT").arg(PAGE);
            link.wire.query::<(u64, Vec<Vec<u8>>)>(scan.arg("TYPE").arg("hash")).await.map(Some)
        };
        let name =
            |key: &Vec<u8>| Name::new(str::from_utf8(key).ok()?.strip_prefix(&keys.prefix)?).ok();
        let (mut list, mut page) = (Vec::new(), scan(Some(0)).await?);
        while let Some((cursor, found)) = page {
            let names: Vec<Name> = found.iter().filter_map(name).collect();
            let calls: Vec<Call> = names.iter().map(|name| Call::Operate(name, None)).collect();
            let (next, answers) = tokio::join!(
                scan(Some(cursor).filter(|cursor| *cursor != 0)),
                self.execute(&calls)
            );
            for (name, answer) in names.iter().zip(answers) {
                match answer {
                    Ok((reply, _)) if matches!(reply.kind.as_str(), "seen" | "redisson") => {
                        list.extend(status(name, &reply).ok().filter(Status::is_held));
                    }
                    // SCAN also shows keys that this user may not read.
                    Err(error)
                        if error.kind() != ErrorKind::Denied
                            || !error.to_string().contains("key") =>
                    {
                        return Err(error);
                    }
                    _ => {}
                }
            }
            page = next?;
        }
        Ok(list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_in_a_hash_can_panic_the_reader_or_invent_a_holder() {
        let id = "0123456789abcdef0123456789abcdef";
        let parts = [
            id,
            "revoked:",
            "fencelock",
            "1 x",
            "1 p",
            " ",
            "\n",
            "\t",
            "7",
            "99999999999999999999",
            "é",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let hash: String =
                (0..random.usize(..24)).filter_map(|_| random.choice(parts)).collect();
            assert!(holders(&hash, 5, 5).len() <= hash.matches(id).count());
        }
        let hash = format!("mode\nwrite\nfencelock\n1 x 10000 42 web-1\tnightly\n{id}\n17 1000 0");
        let [holder] = &holders(&hash, 1500, 9500)[..] else { panic!("one holder") };
        assert_eq!(
            (holder.token, holder.pid, holder.label.as_deref()),
            (Some(Token(17)), Some(42), Some("nightly"))
        );
        assert_eq!(holder.held_for, Some(Duration::from_millis(500)));
    }
}
