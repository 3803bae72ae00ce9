//! How each fault is brought about, and healed.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use fencelock::Revoke;
use rustix::process::Signal;
use testbed::{Direction, Redis, Relay};

use crate::fault::Fault;
use crate::run::Run;
use crate::site::Servers;
use crate::worker::{SLOW_ACCOUNTS, lock_name};

fn restart_empty(node: &Redis) {
    // Its configuration stays, so that it finds its topology again.
    node.kill();
    let _ = std::fs::remove_file(node.data_dir().join("dump.rdb"));
    node.restart();
}

impl Run {
    /// Returns when the fault is healed.
    pub fn inflict(&mut self, fault: Fault) -> Result<()> {
        let lease = self.site.lease;
        let length = lease.mul_f32(0.2 + 1.8 * self.random.f32());
        let victim = self.random.usize(..self.workers.len());
        let name = lock_name(self.random.usize(SLOW_ACCOUNTS));
        let worker = &mut self.workers[victim];
        match fault {
            Fault::KillWorker => worker.kill_and_replace()?,
            Fault::PauseWorker => {
                worker.signal(Signal::STOP)?;
                sleep(length);
                worker.signal(Signal::CONT)?;
            }
            Fault::LateWrite => {
                let bank = worker.bank.as_ref().expect("a fault run has a bank");
                bank.hold(Direction::Requests);
                sleep(lease);
                worker.signal(Signal::STOP)?;
                sleep(2 * lease);
                bank.heal();
                worker.signal(Signal::CONT)?;
            }
            Fault::CutLinks => self.on_links(victim, &name, Duration::ZERO, Relay::cut),
            Fault::DelayLinks => {
                self.on_links(victim, &name, 2 * lease, |it| it.delay_each_way(length / 2));
            }
            Fault::LateRequests => {
                self.on_links(victim, &name, length, |it| it.hold_existing(Direction::Requests));
            }
            Fault::DropReplies => self.on_links(victim, &name, length, Relay::drop_replies),
            Fault::Partition => self.on_links(victim, &name, length, Relay::blackhole),
            Fault::Revoke | Fault::RevokeNow => {
                let how = if fault == Fault::Revoke { Revoke::Gracefully } else { Revoke::Now };
                let operator = self.operator()?;
                for account in SLOW_ACCOUNTS {
                    // The store may still be getting over the last fault.
                    self.insist("revoke", || operator.revoke(&lock_name(account), how))?;
                }
            }
            Fault::ClockBack | Fault::ClockAhead => {
                let step = if fault == Fault::ClockBack {
                    -length.as_secs_f64()
                } else {
                    (length + lease).as_secs_f64()
                };
                self.random.choice(&self.site.clocks).expect("a clock").step(step);
                sleep(length);
            }
            _ => self.on_servers(fault, &name, length),
        }
        Ok(())
    }

    /// Hits one worker's links or everyone's. On Sentinel and Cluster it hits all who talk to the
    /// primary, the other servers too.
    fn on_links(&mut self, victim: usize, name: &str, length: Duration, harm: impl Fn(&Relay)) {
        let victims =
            if self.random.u8(..4) == 0 { 0..self.workers.len() } else { victim..victim + 1 };
        let mut relays: Vec<&Relay> =
            self.workers[victims].iter().flat_map(|worker| &worker.relays).collect();
        if relays.is_empty() {
            relays.extend(self.site.redis(name, &mut self.random).map(Redis::relay));
        } else if self.random.bool() {
            self.random.shuffle(&mut relays);
            relays.truncate(self.random.usize(1..=relays.len()));
        }
        relays.iter().copied().for_each(harm);
        sleep(length);
        relays.into_iter().for_each(Relay::heal);
    }

    fn on_servers(&mut self, fault: Fault, name: &str, length: Duration) {
        let site = &self.site;
        let Some(redis) = site.redis(name, &mut self.random) else {
            let server = site.server(name, &mut self.random);
            return match fault {
                Fault::PauseServer => self.pause(server, length),
                Fault::Restart => server.restart(),
                Fault::KillPrimary => {
                    server.kill();
                    self.await_successor(name, None);
                    server.restart();
                }
                _ => {
                    self.rewind_for(fault);
                    server.restart_empty();
                }
            };
        };
        match (fault, &site.servers) {
            (Fault::PauseServer, _) => self.pause(redis, length),
            (Fault::Restart, _) => redis.restart(),
            (Fault::RestartEmpty | Fault::RestartInThePast, _) => {
                redis.kill();
                self.rewind_for(fault);
                restart_empty(redis);
            }
            (Fault::KillPrimary | Fault::LagAndKillPrimary, _) => {
                if fault == Fault::LagAndKillPrimary {
                    redis.freeze_replication();
                    sleep(length);
                }
                redis.kill();
                redis.relay().cut();
                redis.heal();
                self.await_successor(name, Some(redis));
                redis.restart();
            }
            (Fault::SplitPrimary, Servers::Sentinel(group)) => {
                group.partition(redis);
                self.await_successor(name, Some(redis));
                sleep(length);
                group.heal();
            }
            (Fault::SplitPrimary, Servers::Cluster(cluster)) => {
                cluster.partition(redis);
                self.await_successor(name, Some(redis));
                sleep(length);
                cluster.heal();
            }
            (Fault::Failover, Servers::Sentinel(group)) => _ = group.failover(),
            (Fault::Failover, Servers::Cluster(cluster)) => _ = cluster.failover(name),
            (Fault::Failback, Servers::Sentinel(group)) => {
                let prefer = |priority| redis.run(&["CONFIG", "SET", "replica-priority", priority]);
                prefer("1");
                group.failover();
                group.failover();
                prefer("100");
            }
            (Fault::ThinMajority, Servers::Nodes(nodes)) => {
                let mut order: Vec<usize> = (0..nodes.len()).collect();
                self.random.shuffle(&mut order);
                let minority = || {
                    let nodes = order[..nodes.len() / 2].iter();
                    nodes.flat_map(|node| self.workers.iter().map(|worker| &worker.relays[*node]))
                };
                minority().for_each(Relay::refuse);
                sleep(site.lease + length / 2);
                minority().for_each(Relay::heal);
                restart_empty(&nodes[order[nodes.len() / 2]]);
            }
            (Fault::Evict, _) => {
                redis.run(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru"]);
                redis.run(&["CONFIG", "SET", "maxmemory", "1"]);
                redis.run(&["CONFIG", "SET", "maxmemory", "0"]);
            }
            _ => unreachable!("{fault} does not suit the store"),
        }
    }

    fn pause(&self, server: &testbed::Process, length: Duration) {
        server.pause();
        sleep(length);
        server.resume();
    }

    fn rewind_for(&self, fault: Fault) {
        if fault == Fault::RestartInThePast {
            self.site.clocks[0].step(-60.0);
        }
    }

    fn await_successor(&self, name: &str, old: Option<&Redis>) {
        match (&self.site.servers, old) {
            (Servers::Sentinel(group), Some(old)) => _ = group.wait_for_new_primary(old),
            (Servers::Cluster(cluster), Some(old)) => _ = cluster.wait_for_new_owner(name, old),
            _ => self.site.settle(),
        }
    }
}
