//! A process's way to one node, over a network that delays, drops, duplicates and reorders.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::node::Node;
use super::plan::Safeguard;
use super::process::{Process, Thread};
use super::world::World;
use crate::doctor::Finding;
use crate::name::Name;
use crate::store::quorum::Voter;
use crate::store::{Acquire, Answers, Batch, Capacity, Identity, Release, Renew, Renewal, Store};
use crate::{Error, Holder, Result, Revoke, Status, Token};

#[derive(Clone)]
pub struct Link {
    pub world: Arc<World>,
    pub process: Arc<Process>,
    pub identity: Identity,
    pub node: usize,
}

impl Link {
    /// Sends `request`. Each copy of it arrives in its own time, whether or not anybody still waits.
    async fn call<Q, T>(&self, request: Q, serve: fn(&mut Node, &Identity, &Q) -> T) -> Result<T>
    where
        Q: Debug + Send + Sync + 'static,
        T: Debug + Send + 'static,
    {
        self.process.on(Thread::Background, async {}).await;
        let (world, from, to) = (&self.world, self.process.index, self.node);
        world.oracle().hear_traffic(world.now());
        if world.node(to, |node| node.down) {
            return Err(Error::unavailable("connection refused").changed_nothing());
        }
        let (reply, answer) = oneshot::channel();
        let (mut reply, request) = (Some(reply), Arc::new(request));
        for _ in 0..=u8::from(world.has_mishap()) {
            let Some(there) = world.passage(from, to) else { continue };
            let (link, request, reply) = (self.clone(), request.clone(), reply.take());
            tokio::spawn(async move {
                let Self { world, identity, .. } = &link;
                sleep(there).await;
                let served =
                    |node: &mut Node| (!node.down).then(|| serve(node, identity, &request));
                let Some(answer) = world.node(to, served) else { return };
                world.note(format_args!("p{from} to n{to}: {request:?} = {answer:?}"));
                if let (Some(reply), Some(back)) = (reply, world.passage(from, to)) {
                    sleep(back).await;
                    let _ = reply.send(answer);
                }
            });
        }
        drop(reply);
        let answered = async {
            match answer.await {
                Ok(answer) => answer,
                Err(_) => std::future::pending().await,
            }
        };
        timeout(world.plan.timeout, answered).await.map_err(|_| Error::unavailable("no answer"))
    }
}

impl Store for Link {
    fn kind(&self) -> &'static str {
        "simulated"
    }

    fn twin(&self) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    fn ready(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.call((), |_, _, ()| ()))
    }

    fn margin(&self, lease: Duration) -> Duration {
        match self.world.plan.has(Safeguard::Margin) {
            true => crate::store::default_margin(lease),
            false => Duration::ZERO,
        }
    }

    /// Small enough for calls to pile up.
    fn capacity(&self) -> Capacity {
        Capacity { batch: 2, flights: 1 + self.process.index % 2 }
    }

    fn apply<'a>(&'a self, batch: &'a Batch) -> BoxFuture<'a, Answers> {
        self.world.see_batch(batch);
        let copy = Batch {
            leaves: batch.leaves.clone(),
            releases: batch.releases.clone(),
            acquires: batch.acquires.clone(),
        };
        let call = self.call(copy, Node::apply);
        Box::pin(async { call.await.unwrap_or_else(|error| Answers::failed(batch, &error)) })
    }

    fn renew<'a>(&'a self, claims: &'a [Renew]) -> BoxFuture<'a, Vec<Result<Renewal>>> {
        let call = self.call(claims.to_vec(), |node, _, claims| {
            claims.iter().map(|claim| node.renew(claim)).collect()
        });
        Box::pin(async { call.await.unwrap_or_else(|error| vec![Err(error); claims.len()]) })
    }

    fn inspect<'a>(&'a self, _: &'a Name) -> BoxFuture<'a, Result<Status>> {
        unreachable!("the work inspects nothing")
    }

    fn list<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Vec<Status>>> {
        unreachable!("the work lists nothing")
    }

    fn revoke<'a>(&'a self, _: &'a Name, _: Revoke) -> BoxFuture<'a, Result<Vec<Holder>>> {
        unreachable!("the weather revokes at the nodes")
    }

    fn diagnose<'a>(&'a self, _: Option<&'a Name>) -> BoxFuture<'a, Vec<Finding>> {
        unreachable!("the work asks for no diagnosis")
    }
}

impl Voter for Link {
    fn twin(&self) -> Self {
        self.clone()
    }

    async fn seal(&self, claims: &[Acquire], _: Token, last: Token) -> Vec<Result<bool>> {
        let call = self.call((claims.to_vec(), last), |node, _, (claims, last)| {
            claims.iter().map(|claim| Ok(node.seal(claim, *last))).collect()
        });
        call.await.unwrap_or_else(|error| vec![Err(error); claims.len()])
    }

    async fn withdraw(&self, claims: &[Release]) {
        let call = self.call(claims.to_vec(), |node, _, claims| {
            claims.iter().filter(|claim| node.release(claim)).count()
        });
        let _ = call.await;
    }

    async fn diagnose_all(_: &[Arc<Self>], _: Option<&Name>) -> Vec<Finding> {
        unreachable!("the work asks for no diagnosis")
    }
}
