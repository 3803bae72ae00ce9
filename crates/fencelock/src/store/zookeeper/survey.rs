//! Reading and removing other clients' claims: `status`, `list`, `revoke`, and lapsed stands.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::{try_join, try_join_all};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use zookeeper_client::Stat;

use super::layout::{Node, Record, Role, name_of, parent, token_at};
use super::session::{Session, failure, found};
use super::view::View;
use crate::name::Name;
use crate::{Holder, Result, Revoke, Status};

/// How many buckets `list` reads at once.
const BUCKETS_AT_ONCE: usize = 8;
/// The least time between two sweeps by one client.
const SWEEP_PAUSE: Duration = Duration::from_secs(1);

/// How much of a stand's time is left at `now`, in milliseconds since 1970.
fn time_left(data: &[u8], stat: &Stat, now: i64) -> Duration {
    // Times are cut down to whole milliseconds, so one more must pass.
    let record = Record::decode(data).map(|record| record.at_least + Duration::from_millis(1));
    record.map_or(Duration::MAX, |at_least| at_least.saturating_sub(age(stat, now)))
}

fn age(stat: &Stat, now: i64) -> Duration {
    Duration::from_millis(now.saturating_sub(stat.ctime).try_into().unwrap_or(0))
}

/// Deletes those of the stands at `paths` whose time is up by the leader's clock. Returns `None` if
/// any is gone, and else how long the first one has left.
pub(super) async fn clear_lapsed(session: &Session, paths: &[String]) -> Result<Option<Duration>> {
    if paths.is_empty() {
        return Ok(Some(Duration::MAX));
    }
    let (now, stands) = try_join(session.time(), session.data(paths)).await?;
    let left = |stand: &Option<(Vec<u8>, Stat)>| match stand {
        Some((data, stat)) => time_left(data, stat, now),
        None => Duration::ZERO,
    };
    let lapsed = paths.iter().zip(&stands).filter(|(_, stand)| left(stand).is_zero());
    try_join_all(lapsed.map(|(path, _)| session.remove(path, true))).await?;
    Ok(stands.iter().map(left).min().filter(|left| !left.is_zero()))
}

/// Clears the lapsed stands in the bucket of `dir`, in the background. A stand whose client has
/// exited and whose name is not used again would stay for ever; so each new one pays for a sweep.
pub(super) fn sweep_beside(session: &Arc<Session>, dir: &str) {
    let (site, now) = (&session.site, session.site.context.clock.now());
    let mut next_sweep = site.next_sweep.lock();
    if now < *next_sweep {
        return;
    }
    *next_sweep = now + SWEEP_PAUSE;
    let (session, bucket) = (session.clone(), parent(dir).to_owned());
    site.context.background.spawn(async move {
        let mut stands = Vec::new();
        for (name, view) in bucket_views(&session, bucket, "").await? {
            let alone = view.claims.into_iter().filter(|node| node.role == Role::Stand);
            stands.extend(alone.map(|node| session.site.layout.path(&name, node)));
        }
        clear_lapsed(&session, &stands).await
    });
}

/// The names in a bucket that start with `prefix`. Nodes that are not a lock's are left out.
async fn bucket_views(
    session: &Session,
    bucket: String,
    prefix: &str,
) -> Result<Vec<(Name, View)>> {
    let children = session.children(&[bucket]).await?.into_iter().flatten();
    let names = children.filter_map(|child| name_of(&child));
    let names: Vec<Name> = names.filter(|name| name.starts_with(prefix)).collect();
    let dirs: Vec<String> = names.iter().map(|name| session.site.layout.dir(name)).collect();
    let view = |children: Vec<String>| {
        View::new(None, children.iter().filter_map(|child| Node::parse(child)).collect())
    };
    Ok(names.into_iter().zip(session.children(&dirs).await?.into_iter().map(view)).collect())
}

async fn statuses(session: &Session, views: &[(Name, View)]) -> Result<Vec<Status>> {
    let mut paths = Vec::new();
    for (name, view) in views {
        paths.extend(view.claims.iter().map(|&node| session.site.layout.path(name, node)));
    }
    let mut records = session.data(&paths).await?.into_iter();
    // The leader's clock would cost a write, and these times are only shown.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
    let status = |(name, view): &(Name, View)| {
        let claims = view.claims.iter().zip(records.by_ref());
        let mut holders: Vec<Holder> =
            claims.filter_map(|(node, record)| holder(node, record?, now)).collect();
        holders.sort_unstable_by_key(|holder| holder.token);
        Status { name: name.to_string(), holders, waiting: view.queue.len() }
    };
    Ok(views.iter().map(status).collect())
}

/// `None` for a stand whose time is up.
fn holder(node: &Node, (data, stat): (Vec<u8>, Stat), now: i64) -> Option<Holder> {
    // How long a session has left is known to the leader alone.
    let ttl = (node.role == Role::Stand).then(|| time_left(&data, &stat, now));
    let mut holder = Holder {
        claim: Some(node.id),
        token: token_at(stat.czxid),
        mode: Some(node.mode),
        held_for: Some(age(&stat, now)),
        ttl,
        revoked: stat.version != 0,
        ..Holder::default()
    };
    if let Some(Record { lease, pid, host, label, .. }) = Record::decode(&data) {
        let label = Some(label).filter(|label| !label.is_empty());
        holder = Holder { lease: Some(lease), pid: Some(pid), host: Some(host), label, ..holder };
    }
    (ttl != Some(Duration::ZERO)).then_some(holder)
}

/// Brings a lagging follower up to date.
async fn catch_up(session: &Session) -> Result<()> {
    session.site.timely(session.zk.sync("/").map(|synced| synced.map_err(failure))).await
}

async fn look_up(session: &Session, name: &Name) -> Result<(View, Status)> {
    catch_up(session).await?;
    let children = session.children(&[session.site.layout.dir(name)]).await?.concat();
    let views = [(name.clone(), View::new(None, Node::parse_all(name, &children)?))];
    let status = statuses(session, &views).await?.pop().unwrap_or_default();
    let [(_, view)] = views;
    Ok((view, status))
}

pub(super) async fn inspect(session: &Session, name: &Name) -> Result<Status> {
    Ok(look_up(session, name).await?.1)
}

pub(super) async fn list(session: &Session, prefix: &str) -> Result<Vec<Status>> {
    catch_up(session).await?;
    let base = &session.site.layout.base;
    let buckets = session.children(std::slice::from_ref(base)).await?.concat();
    let held = |bucket: String| async move {
        let views = bucket_views(session, format!("{base}/{bucket}"), prefix).await?;
        let mut statuses = statuses(session, &views).await?;
        statuses.retain(Status::is_held);
        Ok(statuses)
    };
    stream::iter(buckets).map(held).buffer_unordered(BUCKETS_AT_ONCE).try_concat().await
}

pub(super) async fn revoke(session: &Session, name: &Name, how: Revoke) -> Result<Vec<Holder>> {
    let (view, status) = look_up(session, name).await?;
    let revoke = async |&node: &Node| {
        let path = session.site.layout.path(name, node);
        if how == Revoke::Now {
            return session.remove(&path, false).await.map(drop);
        }
        // Any write marks it, as the version then is no longer 0.
        if let Some((data, _)) = found(session.zk.get_data(&path).await)? {
            found(session.zk.set_data(&path, &data, None).await)?;
        }
        Ok(())
    };
    let mut revocations = Vec::new();
    for node in view.nodes.iter().filter(|node| node.rank().is_none()) {
        revocations.push(revoke(node));
    }
    try_join_all(revocations).await?;
    Ok(status.holders)
}
