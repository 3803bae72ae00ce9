//! One look at a name: read its directory, then take the name or a place in its queue.
//!
//! Exclusion does not rest on the queue. Every grant is one transaction that raises the version of
//! the name's directory, on condition that it is still the version that was read. So places can be
//! passed over and put back at their rank, as in the other stores.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use zookeeper_client::{self as zk, CreateMode, MultiWriteError, MultiWriteResult};

use super::layout::{Node, Record, Role, TOKENS_PER_ZXID, token_at};
use super::own::{Spot, Watch};
use super::session::{Session, failure, found};
use super::survey;
use super::view::View;
use crate::clock::Moment;
use crate::store::{Acquire, Answer, Place};
use crate::{Error, ErrorKind, Mode, Result};

/// How long a head that never missed its turn may leave it unused.
const WINDOW: Duration = Duration::from_millis(100);
/// After losing this many races for a name that had room, a client queues, so that others yield.
const RACES: u32 = 8;
/// ZooKeeper takes this version for "any". A directory reaches it after 2^32 - 1 grants.
const ANY_VERSION: i32 = -1;

pub(super) struct Look<'a> {
    session: &'a Arc<Session>,
    acquire: &'a Acquire,
    asked: Moment,
    dir: String,
    place: Place,
    races: u32,
}

impl<'a> Look<'a> {
    pub fn new(session: &'a Arc<Session>, acquire: &'a Acquire, asked: Moment) -> Self {
        let dir = session.site.layout.dir(&acquire.claim.name);
        Self { session, acquire, asked, dir, place: acquire.place.unwrap_or_default(), races: 0 }
    }

    pub async fn run(mut self) -> Result<Answer> {
        let name = &self.acquire.claim.name;
        // A newcomer takes the name for free, which costs one round trip if it is. If it is not,
        // the failed write has brought a lagging follower up to date for the read.
        if self.acquire.replaces.is_none()
            && !self.session.site.own.lock().spots.contains_key(name)
            && let Some(answer) = self.take(&View::default(), None, None).await?
        {
            return Ok(answer);
        }
        loop {
            let view = match found(self.session.zk.get_children(&self.dir).await)? {
                Some((children, stat)) => View::new(Some(stat), Node::parse_all(name, &children)?),
                None => View::default(),
            };
            if let Some(answer) = self.decide(&view).await? {
                return Ok(answer);
            }
        }
    }

    fn path(&self, node: Node) -> String {
        format!("{}/{node}", self.dir)
    }

    /// `None` means that the view is out of date.
    async fn decide(&mut self, view: &View) -> Result<Option<Answer>> {
        let Acquire { claim, replaces, .. } = self.acquire;
        let Some(stands_for) = self.clear_stands(view).await? else { return Ok(None) };
        if let Some(held) = view.claims.first() {
            claim.terms.mode.check_kind(held.mode, &claim.name)?;
        }
        let spot = self.acquire.place.and_then(|_| self.keep_spot(view));
        if let Some(old) = view.holder(claim.id).or_else(|| view.holder((*replaces)?)) {
            return self.take(view, spot, Some(old)).await;
        }
        let rank = spot.and_then(|spot| spot.rank()).or(self.place.rank);
        let rank = rank.unwrap_or(view.next_rank());
        let ahead: Vec<Node> = view.ahead_of(claim.id.client, rank).collect();
        let may_enter = view.has_room(claim.terms.mode) && ahead.is_empty() && replaces.is_none();
        let outrun = self.races >= RACES && self.acquire.place.is_some() && spot.is_none();
        if may_enter && !(outrun && view.stat.is_some()) {
            self.races += 1;
            return self.take(view, spot, None).await;
        }
        if self.acquire.place.is_none() {
            return Ok(Some(Answer::Busy { retry: stands_for, place: self.place }));
        }
        if !self.queue(spot, rank).await? || may_enter {
            return Ok(None);
        }
        let Some(window) = self.pass_over(view, ahead.first().copied()).await? else {
            return Ok(None);
        };
        let watching = self.watch(view, ahead.last().copied()).await?;
        Ok(watching.then_some(Answer::Busy { retry: stands_for.min(window), place: self.place }))
    }

    /// Deletes the stands whose time is up. If there are none, says when the next one's is.
    async fn clear_stands(&self, view: &View) -> Result<Option<Duration>> {
        let stands = view.claims.iter().filter(|node| node.role == Role::Stand);
        let paths: Vec<String> = stands.map(|&node| self.path(node)).collect();
        let next = survey::clear_lapsed(self.session, &paths).await?;
        Ok(next.map(|next| next.min(self.acquire.claim.terms.lease)))
    }

    /// This client's place, if the view has it; it is then kept for another lease.
    fn keep_spot(&self, view: &View) -> Option<Node> {
        let (site, claim) = (&self.session.site, &self.acquire.claim);
        let mut own = site.own.lock();
        let node = own.spots.get(&claim.name)?.node;
        let (path, now) = (self.path(node), site.context.clock.now());
        if view.queue.contains(&node) && own.extend(&path, now, now + claim.terms.lease) {
            return Some(node);
        }
        own.spots.remove(&claim.name);
        own.doom(&path);
        None
    }

    /// Writes the grant, in place of this client's `spot` and of the holder `old`.
    async fn take(
        &self,
        view: &View,
        spot: Option<Node>,
        old: Option<Node>,
    ) -> Result<Option<Answer>> {
        let (session, site, claim) = (self.session, &self.session.site, &self.acquire.claim);
        if view.stat.is_some_and(|stat| stat.version == ANY_VERSION) {
            return found(session.zk.set_data(&self.dir, &[], None).await).map(|_| None);
        }
        let node = |role| self.path(Node { role, mode: claim.terms.mode, id: claim.id });
        let holder = node(Role::Holder);
        let stand = (!claim.terms.at_least.is_zero()).then(|| node(Role::Stand));
        // The holder comes first: see the answer to a bad version below.
        let old_stand = old.map(|old| Node { role: Role::Stand, ..old });
        let replaced = [old, old_stand.filter(|stand| view.nodes.contains(stand)), spot];
        let replaced: Vec<Node> = replaced.into_iter().flatten().collect();
        let mut grant = self.grant(view, &replaced, &holder, stand.as_deref()).map_err(failure)?;

        session.vouch(self.asked).await;
        {
            let mut own = site.own.lock();
            own.add(&holder, self.asked + claim.terms.lease, view.nodes.is_empty())?;
            stand.iter().for_each(|stand| own.keep_until(stand, Moment::NEVER));
        }
        let (index, source) = match grant.commit().await {
            Ok(results) => return self.granted(&replaced, &results).map(Some),
            Err(MultiWriteError::OperationFailed { index, source }) => (index, source),
            Err(error) => return Err(failure(error)),
        };
        if old.is_none_or(|old| old.id != claim.id) {
            let mut own = site.own.lock();
            stand.iter().chain([&holder]).for_each(|path| own.forget(path));
        }
        match source {
            // The old holder was revoked.
            zk::Error::BadVersion if index == 0 && old.is_some() => {
                Ok(Some(Answer::Busy { retry: claim.terms.lease, place: self.place }))
            }
            zk::Error::NoNode if view.stat.is_none() => {
                session.make_room_for(&self.dir).await.map(|()| None)
            }
            zk::Error::NoNode
            | zk::Error::NodeExists
            | zk::Error::NotEmpty
            | zk::Error::BadVersion => Ok(None),
            error => Err(failure(error)),
        }
    }

    /// A transaction that fails unless the name still has the room that it had in `view`.
    fn grant(
        &self,
        view: &View,
        replaced: &[Node],
        holder: &str,
        stand: Option<&str>,
    ) -> Result<zk::MultiWriter<'a>, zk::Error> {
        let (session, terms) = (self.session, &self.acquire.claim.terms);
        let mut grant = session.zk.new_multi_writer();
        for &node in replaced {
            grant.add_delete(&self.path(node), (node.role == Role::Holder).then_some(0))?;
        }
        let version = match view.claims.first().or(view.queue.first()) {
            None => {
                if view.stat.is_some() {
                    grant.add_delete(&self.dir, None)?;
                }
                grant.add_create(&self.dir, &[], &session.options(CreateMode::Container))?;
                None
            }
            // A directory that was deleted and made again could have the same version, but not
            // the same child.
            Some(&witness) if replaced.is_empty() => {
                grant.add_check_version(&self.path(witness), ANY_VERSION)?;
                // While one reader is in, no writer is: readers need not race each other.
                let among_readers = witness.rank().is_none() && witness.mode == Mode::Shared;
                view.stat.filter(|_| !among_readers).map(|stat| stat.version)
            }
            Some(_) => view.stat.map(|stat| stat.version),
        };
        let who = &session.site.context.identity;
        let record = Record {
            lease: terms.lease,
            at_least: terms.at_least,
            pid: who.pid,
            host: who.host.to_string(),
            label: terms.label.as_deref().unwrap_or_default().to_owned(),
        };
        let record = record.encode();
        grant.add_create(holder, &record, &session.options(CreateMode::Ephemeral))?;
        if let Some(stand) = stand {
            grant.add_create(stand, &record, &session.options(CreateMode::Persistent))?;
        }
        grant.add_set_data(&self.dir, &[], version)?;
        Ok(grant)
    }

    fn granted(&self, replaced: &[Node], results: &[MultiWriteResult]) -> Result<Answer> {
        let claim = &self.acquire.claim;
        let mut own = self.session.site.own.lock();
        for &node in replaced.iter().filter(|node| node.id != claim.id || node.rank().is_some()) {
            own.forget(&self.path(node));
        }
        if self.acquire.place.is_some() {
            own.spots.remove(&claim.name);
        }
        drop(own);
        if !claim.terms.at_least.is_zero() {
            survey::sweep_beside(self.session, &self.dir);
        }
        let token = match results.last() {
            Some(MultiWriteResult::SetData { stat }) => token_at(stat.mzxid),
            _ => None,
        };
        let no_token = || Error::new(ErrorKind::Unsupported, "ZooKeeper's zxid is past 2^57");
        let tokens = self.acquire.tokens.min(TOKENS_PER_ZXID);
        Ok(Answer::Granted { token: token.ok_or_else(no_token)?, tokens })
    }

    /// Sees that this client has a place at `rank`. Returns false if the directory has gone.
    async fn queue(&mut self, spot: Option<Node>, rank: u64) -> Result<bool> {
        let (session, site, claim) = (self.session, &self.session.site, &self.acquire.claim);
        let had_rank = self.place.rank.replace(rank).is_some();
        match spot {
            Some(spot) if spot.mode == claim.terms.mode => return Ok(true),
            Some(spot) => site.own.lock().doom(&self.path(spot)),
            None => self.place.misses += u32::from(had_rank),
        }
        let role = Role::Waiter { rank, misses: self.place.misses };
        let node = Node { role, mode: claim.terms.mode, id: claim.id };
        let path = self.path(node);
        {
            let mut own = site.own.lock();
            own.add(&path, site.context.clock.now() + claim.terms.lease, false)?;
            own.spots.insert(claim.name.clone(), Spot { node, watch: None, idle_head: None });
        }
        let created = session.zk.create(&path, &[], &session.options(CreateMode::Ephemeral));
        if let Some(spot) = spot {
            site.remove(session, &self.path(spot)).await?;
        }
        Ok(found(created.await)?.is_some())
    }

    /// Deletes a head that has left its turn unused for its whole window; it comes back at its rank
    /// if it lives. Otherwise says how much of the window is left.
    async fn pass_over(&self, view: &View, head: Option<Node>) -> Result<Option<Duration>> {
        let (site, claim) = (&self.session.site, &self.acquire.claim);
        let (head, now) = (head.filter(|head| view.has_room(head.mode)), site.context.clock.now());
        let idle = site.own.lock().spots.get_mut(&claim.name).and_then(|spot| {
            let since = spot.idle_head.filter(|(seen, _)| Some(*seen) == head);
            spot.idle_head = since.or(head.map(|head| (head, now)));
            spot.idle_head
        });
        let Some((head @ Node { role: Role::Waiter { misses, .. }, .. }, since)) = idle else {
            return Ok(Some(claim.terms.lease));
        };
        let ends = since + WINDOW.saturating_mul(1 << misses.min(20)).min(claim.terms.lease);
        if now < ends {
            return Ok(Some(ends - now));
        }
        found(self.session.zk.delete(&self.path(head), None).await).map(|_| None)
    }

    /// Watches the one node that has to go before this client can get on, so that a release wakes
    /// one client. Returns false if the view turns out to be old.
    async fn watch(&self, view: &View, predecessor: Option<Node>) -> Result<bool> {
        let (zk, site, claim) = (&self.session.zk, &self.session.site, &self.acquire.claim);
        // Any permit that comes back will do, so the head of a semaphore watches them all.
        let holder = view.claims.first().filter(|node| !matches!(node.mode, Mode::Permits(2..)));
        let node = predecessor.or(holder.copied());
        let path = node.map_or_else(|| self.dir.clone(), |node| self.path(node));
        let is_set = |spot: &Spot| spot.watch.as_ref().is_some_and(|watch| watch.is_set_on(&path));
        if site.own.lock().spots.get(&claim.name).is_some_and(is_set) {
            return Ok(true);
        }
        let watched = match node {
            Some(_) => found(zk.get_and_watch_data(&path).await)?.map(|(_, _, w)| (w, true)),
            None => found(zk.get_and_watch_children(&path).await)?
                .map(|(_, stat, watcher)| (watcher, stat.pzxid as u64 == view.next_rank())),
        };
        let Some((watcher, is_current)) = watched else { return Ok(false) };
        let fired = Arc::new(AtomicBool::new(false));
        let (flag, wake, name) = (fired.clone(), site.context.wake.clone(), claim.name.clone());
        let task = site.context.background.spawn(async move {
            watcher.changed().await;
            flag.store(true, Ordering::SeqCst);
            wake(Some(&name));
        });
        let watch = Watch { path, fired, task: task.abort_handle() };
        if let Some(spot) = site.own.lock().spots.get_mut(&claim.name) {
            spot.watch = Some(watch);
        }
        Ok(is_current)
    }
}
