//! Opening a session, replacing one that has ended, and the requests that all callers share.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join, join3};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};
use zookeeper_client::{self as zk, MultiReadResult, MultiWriteError, SessionState};

use super::Site;
use super::layout::{FORMAT, parent};
use super::timing::{Beats, Timing};
use crate::address::Endpoint;
use crate::clock::Moment;
use crate::{Error, ErrorKind, Result};

/// The most paths in one read. The longest take 2 kB each, and `jute.maxbuffer` is 1 MB.
const PAGE: usize = 256;
const EPHEMERAL_ON_LOCAL_SESSION: i32 = -120;

pub(super) fn failure(error: impl Into<zk::Error>) -> Error {
    match error.into() {
        zk::Error::NoAuth | zk::Error::InvalidAcl => Error::denied(
            "ZooKeeper's ACLs keep this client from the root or a node under it; \
             all clients of a root need the same user and password",
        ),
        zk::Error::AuthFailed => Error::denied("ZooKeeper refused this client's authentication"),
        zk::Error::QuotaExceeded => Error::denied("the root is over its ZooKeeper quota"),
        zk::Error::Unimplemented => Error::unsupported("locks need ZooKeeper 3.6 or later"),
        zk::Error::UnexpectedErrorCode(EPHEMERAL_ON_LOCAL_SESSION) => Error::unsupported(
            "this ZooKeeper has only local sessions; set localSessionsUpgradingEnabled=true",
        ),
        error => Error::unavailable(format_args!("ZooKeeper: {error}")),
    }
}

pub(super) struct Session {
    pub zk: zk::Client,
    pub site: Arc<Site>,
    pub timing: Timing,
    /// From when the next committed write proves the session's timer to run.
    proof: watch::Sender<Moment>,
}

type Opening = Shared<BoxFuture<'static, Result<Arc<Session>>>>;

/// The current session. It is opened and kept on the background runtime, whoever asks for it.
#[derive(Default)]
pub(super) struct Sessions(Mutex<Option<Opening>>);

impl Sessions {
    /// Waits until a session is connected. A request made before would pile up in the driver.
    pub async fn connected(&self, site: &Arc<Site>) -> Result<Arc<Session>> {
        loop {
            let session = self.current(site).await?;
            let mut states = session.zk.state_watcher();
            let mut state = states.state();
            while state == SessionState::Disconnected {
                state = states.changed().await;
            }
            if !state.is_terminated() {
                return Ok(session);
            }
        }
    }

    fn current(&self, site: &Arc<Site>) -> Opening {
        let mut slot = self.0.lock();
        slot.take_if(|opening| match opening.clone().now_or_never() {
            Some(Ok(session)) => session.zk.state().is_terminated(),
            Some(Err(_)) => true,
            None => false,
        });
        let open = || {
            let task = site.context.background.spawn(Session::open(site.clone()));
            task.map(|opened| opened.unwrap_or_else(|_| Err(Error::closed()))).boxed().shared()
        };
        slot.get_or_insert_with(open).clone()
    }
}

/// Opens a session on one of `servers`, trying each once.
pub(super) async fn connect(site: &Site, servers: &[Endpoint]) -> Result<zk::Client> {
    let (lease, hosts) = (site.context.lease, servers.iter().map(ToString::to_string));
    let hosts = hosts.collect::<Vec<_>>().join(",");
    let mut connector = zk::Client::connector()
        .with_session_timeout(lease)
        .with_connection_timeout(site.patience())
        .with_fail_eagerly();
    if let Some(credentials) = &site.credentials {
        connector = connector.with_auth("digest", credentials.0.as_bytes());
    }
    connector.connect(&hosts).await.map_err(|error| match error {
        zk::Error::NoHosts | zk::Error::Timeout => Error::unavailable(format_args!(
            "no ZooKeeper gave a session at {hosts}: each is down, out of reach or without a quorum"
        )),
        zk::Error::BadArguments(cause) => crate::address::invalid(cause),
        error => failure(error),
    })
}

impl Session {
    async fn open(site: Arc<Site>) -> Result<Arc<Self>> {
        // Creating the session starts the leader's timer.
        let proof = watch::Sender::new(site.context.clock.now());
        let zk = connect(&site, &site.servers).await?;
        let timing = vet(&site, &zk).await?;
        if site.timing.lock().replace(timing) != Some(timing) && timing.lease != site.context.lease
        {
            tracing::info!("the lease is {:?}, the nearest that ZooKeeper allows", timing.lease);
        }
        let session = Arc::new(Self { zk, site, timing, proof });
        if timing.ping.is_some() {
            tokio::spawn(session.clone().beat());
        }
        Ok(session)
    }

    async fn beat(self: Arc<Self>) {
        let clock = &self.site.context.clock;
        let (mut beats, mut pace) = (Beats::new(self.timing), interval(self.timing.beat()));
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.zk.state().is_terminated() {
            pace.tick().await;
            let sent = clock.now();
            if self.zk.sync("/").await.is_ok()
                && let Some(proof) = beats.answered(sent, clock.now())
            {
                self.proof.send_replace(proof);
            }
        }
    }

    /// Waits until a write would prove that the session lasts a lease, less the lag, from `asked`.
    /// That is at once, unless beats were missed.
    pub async fn vouch(&self, asked: Moment) {
        if self.timing.ping.is_some() {
            let lag = self.timing.lag();
            let _ = self.proof.subscribe().wait_for(|&proof| asked <= proof + lag).await;
        }
    }

    pub fn options(&self, mode: zk::CreateMode) -> zk::CreateOptions<'static> {
        mode.with_acls(match self.site.credentials {
            Some(_) => zk::Acls::creator_all(),
            None => zk::Acls::anyone_all(),
        })
    }

    /// Creates what is missing above a name's directory.
    pub async fn make_room_for(&self, dir: &str) -> Result<()> {
        match self.zk.create(parent(dir), &[], &self.options(zk::CreateMode::Container)).await {
            Ok(_) | Err(zk::Error::NodeExists) => Ok(()),
            Err(zk::Error::NoNode) => {
                let options = self.options(zk::CreateMode::Persistent);
                self.zk.mkdir(&self.site.layout.base, &options).await.map_err(failure)
            }
            Err(error) => Err(failure(error)),
        }
    }

    /// Deletes a node, and its directory if that is then empty. Returns whether it was there.
    /// `alone` is a guess that it has no siblings, which saves a transaction if right.
    pub async fn remove(&self, path: &str, alone: bool) -> Result<bool> {
        if alone {
            let mut both = self.zk.new_multi_writer();
            both.add_delete(path, None).map_err(failure)?;
            both.add_delete(parent(path), None).map_err(failure)?;
            match both.commit().await {
                Ok(_) => return Ok(true),
                Err(MultiWriteError::OperationFailed { .. }) => {}
                Err(error) => return Err(failure(error)),
            }
        }
        // The directory is a container, so the server deletes it later if this does not.
        let (node, _) = join(self.zk.delete(path, None), self.zk.delete(parent(path), None)).await;
        found(node).map(|deleted| deleted.is_some())
    }

    /// The leader's clock, in milliseconds since 1970. Only a write tells it.
    pub async fn time(&self) -> Result<i64> {
        Ok(self.zk.set_data(&self.site.layout.base, &[], None).await.map_err(failure)?.mtime)
    }

    /// The data of each path, in order.
    pub async fn data(&self, paths: &[String]) -> Result<Vec<Option<(Vec<u8>, zk::Stat)>>> {
        let results = self.read(paths, zk::MultiReader::add_get_data).await?.into_iter();
        let data = |result| match result {
            MultiReadResult::Data { data, stat } => Some((data, stat)),
            _ => None,
        };
        Ok(results.map(data).collect())
    }

    /// The children of each path, in order.
    pub async fn children(&self, paths: &[String]) -> Result<Vec<Vec<String>>> {
        let results = self.read(paths, zk::MultiReader::add_get_children).await?.into_iter();
        let children = |result| match result {
            MultiReadResult::Children { children } => children,
            _ => Vec::new(),
        };
        Ok(results.map(children).collect())
    }

    /// Fails on any error but a missing node.
    async fn read<'a>(
        &'a self,
        paths: &[String],
        add: fn(&mut zk::MultiReader<'a>, &str) -> Result<(), zk::Error>,
    ) -> Result<Vec<MultiReadResult>> {
        let mut results = Vec::with_capacity(paths.len());
        for page in paths.chunks(PAGE) {
            let mut reader = self.zk.new_multi_reader();
            page.iter().try_for_each(|path| add(&mut reader, path)).map_err(failure)?;
            results.extend(self.site.timely(reader.commit().map(|r| r.map_err(failure))).await?);
        }
        for result in &results {
            if let MultiReadResult::Error { err } = result {
                found::<()>(Err(err.clone()))?;
            }
        }
        Ok(results)
    }
}

/// Turns a missing node into `None`.
pub(super) fn found<T>(result: Result<T, zk::Error>) -> Result<Option<T>> {
    match result {
        Err(zk::Error::NoNode) => Ok(None),
        result => result.map(Some).map_err(failure),
    }
}

/// Refuses a set-up on which this client's locks would not exclude every other client's.
async fn vet(site: &Site, zk: &zk::Client) -> Result<Timing> {
    let (layout, lease) = (&site.layout, zk.session_timeout());
    let (members, formats, access) =
        join3(zk.get_config(), zk.list_children(&layout.root), zk.get_data(&layout.base)).await;
    found(access)?;
    let is_other_format = |child: &&String| {
        *child != FORMAT && child.strip_prefix('v').is_some_and(|n| n.parse::<u32>().is_ok())
    };
    if let Some(format) = found(formats)?.unwrap_or_default().iter().find(is_other_format) {
        return Err(Error::new(
            ErrorKind::Unsupported,
            format_args!(
                "{} has locks in format {format}; this client knows {FORMAT}",
                layout.root
            ),
        ));
    }
    let standalone = members.is_ok_and(|(members, _)| members.is_empty());
    if standalone && site.servers.len() > 1 {
        return Err(Error::unsafe_store(
            "the URL names several servers, but one is standalone, so clients of the others would \
             not see its locks; name that server alone, or join them in an ensemble",
        ));
    }
    match site.tick {
        _ if standalone => Ok(Timing { lease, ping: None }),
        Some(tick) if lease / 2 < tick => Err(too_short(lease, tick)),
        tick => Ok(Timing::of_ensemble(lease, tick)),
    }
}

fn too_short(lease: Duration, tick: Duration) -> Error {
    Error::unsafe_store(format_args!(
        "a session of {lease:?} is under two ticks of {tick:?}, so the leader may hear of it too \
         late; use a longer lease"
    ))
}
