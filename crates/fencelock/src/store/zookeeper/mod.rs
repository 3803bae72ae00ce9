//! Locks on ZooKeeper.
//!
//! A name is a directory, and each holder and waiter an ephemeral node in it ([`layout`]). The lease
//! is the session's timeout, of which [`timing`] says how much can be counted on. [`look`] takes
//! names, and [`own`] sees that no node outlasts its use.

mod diagnose;
mod layout;
mod look;
mod own;
mod session;
mod survey;
mod timing;
mod view;

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join, join_all, join3};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::layout::{Layout, Node, Role};
use self::look::Look;
use self::own::Own;
use self::session::{Session, Sessions, found};
use self::timing::Timing;
use super::{Acquire, Answers, Batch, Context, Release, Renew, Renewal, Store};
use crate::address::{self, Address, Endpoint, Secret};
use crate::claim::Terms;
use crate::clock::Moment;
use crate::doctor::Finding;
use crate::name::Name;
use crate::{Error, Holder, Result, Revoke, Status};

const DEFAULT_PORT: u16 = 2181;
/// How often overdue nodes are looked for, and the most that are deleted at once.
const TIDY_PAUSE: Duration = Duration::from_millis(100);
const TIDY_BATCH: usize = 256;

/// What a client's sessions have in common.
struct Site {
    servers: Vec<Endpoint>,
    /// `user:password`.
    credentials: Option<Secret>,
    /// The servers' `tickTime`, if the URL gives it.
    tick: Option<Duration>,
    layout: Layout,
    context: Context,
    /// The latest session's.
    timing: Mutex<Option<Timing>>,
    own: Mutex<Own>,
    next_sweep: Mutex<Moment>,
}

#[derive(Clone)]
struct ZooKeeper {
    site: Arc<Site>,
    sessions: Arc<Sessions>,
}

pub(super) fn open(address: &mut Address, context: Context) -> Result<Arc<dyn Store>> {
    let credentials = match (&address.user, &address.password) {
        (None, None) => None,
        (Some(user), Some(password)) if !user.contains(':') => {
            Some(Secret(format!("{user}:{}", password.0)))
        }
        _ => return Err(address::invalid("give both a user, without a colon, and a password")),
    };
    let mut servers = address.endpoints(DEFAULT_PORT)?;
    servers.sort();
    servers.dedup();
    let site = Arc::new(Site {
        servers,
        credentials,
        tick: address.take_duration("tick")?,
        layout: Layout::new(&address.path)?,
        context,
        timing: Mutex::default(),
        own: Mutex::default(),
        next_sweep: Mutex::default(),
    });
    let sessions = Arc::default();
    site.context.background.spawn(tidy(site.clone(), Arc::downgrade(&sessions)));
    Ok(Arc::new(ZooKeeper { site, sessions }))
}

/// Deletes the overdue nodes for as long as the store lives.
async fn tidy(site: Arc<Site>, sessions: Weak<Sessions>) {
    while let Some(sessions) = sessions.upgrade() {
        let overdue = site.own.lock().overdue(site.context.clock.now(), TIDY_BATCH);
        if !overdue.is_empty()
            && let Ok(session) = sessions.connected(&site).await
        {
            let removed = join_all(overdue.iter().map(|path| site.remove(&session, path))).await;
            if removed.iter().all(Result::is_ok) {
                continue;
            }
        }
        sleep(TIDY_PAUSE).await;
    }
}

fn no_answer() -> Error {
    Error::unavailable("ZooKeeper did not answer in time")
}

async fn by<T>(deadline: Instant, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout_at(deadline, call).await.unwrap_or_else(|_| Err(no_answer()))
}

impl Site {
    fn deadline(&self) -> Instant {
        Instant::now() + self.context.timeout
    }

    async fn timely<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        by(self.deadline(), call).await
    }

    /// How long a silent server is waited for: short enough to find another while guards are valid.
    fn patience(&self) -> Duration {
        (self.context.lease / 6).max(self.context.timeout / 2)
    }

    /// Deletes one of this client's nodes. Returns whether it was there.
    async fn remove(&self, session: &Session, path: &str) -> Result<bool> {
        let alone = self.own.lock().was_alone(path);
        let found = session.remove(path, alone).await?;
        self.own.lock().forget(path);
        Ok(found)
    }
}

fn check_lease(asked: Duration, lease: Duration) -> Result<()> {
    match asked == lease {
        true => Ok(()),
        false => Err(Error::unsupported(format_args!(
            "on ZooKeeper every lock's lease is the session timeout, which is {lease:?}, not \
             {asked:?}; ask for another with ?lease= in the URL"
        ))),
    }
}

impl ZooKeeper {
    async fn session(&self, deadline: Instant) -> Result<Arc<Session>> {
        by(deadline, self.sessions.connected(&self.site)).await.map_err(Error::changed_nothing)
    }

    /// Ends this client's place, and returns its node, which is then doomed.
    fn give_up_place(&self, name: &Name) -> Option<String> {
        let mut own = self.site.own.lock();
        let path = self.site.layout.path(name, own.spots.remove(name)?.node);
        own.doom(&path);
        Some(path)
    }

    async fn release(
        &self,
        session: &Result<Arc<Session>>,
        release: &Release,
        deadline: Instant,
    ) -> Result<bool> {
        let site = &self.site;
        let Release { name, id, mode, linger } = release;
        let [holder, stand] = [Role::Holder, Role::Stand]
            .map(|role| site.layout.path(name, Node { role, mode: *mode, id: *id }));
        let has_stand = site.own.lock().has(&stand);
        if has_stand {
            site.own.lock().keep_until(&stand, site.context.clock.now() + *linger);
        }
        let remove = async {
            let session = session.as_ref().map_err(Error::clone)?;
            if has_stand && linger.is_zero() {
                site.remove(session, &stand).await?;
            }
            site.remove(session, &holder).await
        };
        by(deadline, remove).await.inspect_err(|_| {
            let mut own = site.own.lock();
            if own.has(&holder) || session.is_ok() {
                own.doom(&holder);
            }
        })
    }

    async fn apply_batch(&self, batch: &Batch) -> Answers {
        let (site, asked) = (&self.site, self.site.context.clock.now());
        let deadline = site.deadline();
        let places: Vec<_> = batch.leaves.iter().filter_map(|n| self.give_up_place(n)).collect();
        let session = &self.session(deadline).await;
        let leaves = join_all(places.iter().map(|path| {
            by(deadline, async { site.remove(session.as_ref().map_err(Error::clone)?, path).await })
        }));
        let releases = join_all(batch.releases.iter().map(|r| self.release(session, r, deadline)));
        let releases = releases.shared();
        let released: HashSet<&Name> = batch.releases.iter().map(|r| &r.name).collect();
        let acquire = async |acquire: &Acquire| {
            let session = session.as_ref().map_err(Error::clone)?;
            check_lease(acquire.claim.terms.lease, session.timing.lease)?;
            if released.contains(&acquire.claim.name) {
                releases.clone().await;
            }
            by(deadline, Look::new(session, acquire, asked).run()).await
        };
        let mut acquires = Vec::with_capacity(batch.acquires.len());
        for call in &batch.acquires {
            acquires.push(acquire(call));
        }
        let (_, releases, acquires) = join3(leaves, releases.clone(), join_all(acquires)).await;
        Answers { releases, acquires }
    }

    /// One write proves the session, and one read shows that each claim is still its own.
    async fn renew_all(&self, claims: &[Renew]) -> Result<Vec<Renewal>> {
        let (site, asked) = (&self.site, self.site.context.clock.now());
        let path = |Renew { claim, .. }: &Renew| {
            let node = Node { role: Role::Holder, mode: claim.terms.mode, id: claim.id };
            site.layout.path(&claim.name, node)
        };
        let paths: Vec<String> = claims.iter().map(path).collect();
        let session = self.sessions.connected(site).await?;
        session.vouch(asked).await;
        let mut write = session.zk.new_multi_writer();
        write.add_check_version(&site.layout.base, -1).map_err(session::failure)?;
        let (written, nodes) = join(write.commit(), session.data(&paths)).await;
        let written = found(written.map_err(Into::into))?.is_some();

        let (now, mut own) = (site.context.clock.now(), site.own.lock());
        let renewal = |(path, node): (&String, Option<(_, zookeeper_client::Stat)>)| match node {
            Some((_, stat)) if stat.version != 0 => Renewal::Revoked,
            Some((_, stat))
                if written
                    && stat.ephemeral_owner == session.zk.session_id().0
                    && own.extend(path, now, asked + session.timing.lease) =>
            {
                Renewal::Renewed
            }
            _ => Renewal::Gone,
        };
        Ok(paths.iter().zip(nodes?).map(renewal).collect())
    }
}

impl Store for ZooKeeper {
    fn kind(&self) -> &'static str {
        "zookeeper"
    }

    /// Claims belong to the session, so the watchdog has to share it.
    fn twin(&self) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    fn ready(&self) -> BoxFuture<'_, Result<()>> {
        let site = &self.site;
        let others = site.patience() * (site.servers.len() as u32 - 1);
        Box::pin(async move {
            let session = timeout(site.context.timeout + others, self.sessions.connected(site));
            session.await.map_err(|_| no_answer())?.map(drop)
        })
    }

    fn admit(&self, _: &Name, terms: &Terms) -> Result<()> {
        self.lease().map_or(Ok(()), |lease| check_lease(terms.lease, lease))
    }

    fn lease(&self) -> Option<Duration> {
        self.site.timing.lock().map(|timing| timing.lease)
    }

    fn margin(&self, lease: Duration) -> Duration {
        let timing = self.site.timing.lock().unwrap_or(Timing::of_ensemble(lease, None));
        super::default_margin(lease) + timing.lag()
    }

    fn apply<'a>(&'a self, batch: &'a Batch) -> BoxFuture<'a, Answers> {
        Box::pin(self.apply_batch(batch))
    }

    fn renew<'a>(&'a self, claims: &'a [Renew]) -> BoxFuture<'a, Vec<Result<Renewal>>> {
        Box::pin(async {
            match self.site.timely(self.renew_all(claims)).await {
                Ok(renewals) => renewals.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error); claims.len()],
            }
        })
    }

    fn inspect<'a>(&'a self, name: &'a Name) -> BoxFuture<'a, Result<Status>> {
        Box::pin(async { survey::inspect(&*self.session(self.site.deadline()).await?, name).await })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Status>>> {
        Box::pin(async { survey::list(&*self.session(self.site.deadline()).await?, prefix).await })
    }

    fn revoke<'a>(&'a self, name: &'a Name, how: Revoke) -> BoxFuture<'a, Result<Vec<Holder>>> {
        Box::pin(async move {
            let session = self.session(self.site.deadline()).await?;
            self.site.timely(survey::revoke(&session, name, how)).await
        })
    }

    fn diagnose<'a>(&'a self, _: Option<&'a Name>) -> BoxFuture<'a, Vec<Finding>> {
        Box::pin(diagnose::run(self))
    }
}
