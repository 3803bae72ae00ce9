//! One fault after another, each followed by a wait for the workers to be served again.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use fencelock::blocking;
use testbed::{PATIENCE, Redis, Relay};

use crate::crew::Worker;
use crate::fault::Fault;
use crate::history::{Episode, Span, now};
use crate::report::Report;
use crate::site::Site;
use crate::worker::{ACCOUNTS, BUSY_ACCOUNTS, Job, balance_key};
use crate::{Options, check, timeline};

const WORKERS: usize = 3;
const POLL: Duration = Duration::from_millis(25);

pub struct Run {
    pub workers: Vec<Worker>,
    pub site: Site,
    pub random: fastrand::Rng,
    /// A Redis that no fault touches. Its accounts start at zero, and may be overdrawn.
    bank: Redis,
    /// By start, worker and account, as a long span is written again while it grows.
    spans: BTreeMap<(Duration, usize, usize), Span>,
    episodes: Vec<Episode>,
}

pub fn run(options: &Options) -> Result<bool> {
    let menu = match options.faults.is_empty() {
        true => Fault::all_for(options.store),
        false => options.faults.clone(),
    };
    let mut run = Run::start(options, &menu)?;
    run.recovery(now())?.context("the workers got no lock before any fault")?;
    let (mut deck, end) = (Vec::new(), now() + options.duration);
    let mut stopped = None;
    while now() < end && stopped.is_none() {
        if deck.is_empty() {
            deck.clone_from(&menu);
            run.random.shuffle(&mut deck);
        }
        let fault = deck.pop().expect("a deck is not empty");
        // What has been seen so far is worth checking even if the servers do not come back.
        let played = catch_unwind(AssertUnwindSafe(|| run.play(fault, options)));
        let played = played.unwrap_or_else(|_| Err(anyhow!("the servers did not do as told")));
        stopped = played.with_context(|| format!("stopped at {fault}")).err();
    }
    let ghosts = if stopped.is_none() { run.ghosts()? } else { 0 };

    let spans: Vec<Span> = std::mem::take(&mut run.spans).into_values().collect();
    let findings = check::check(&spans, &run.episodes);
    let report = Report::new(&spans, &run.episodes, &findings, run.money(), ghosts);
    match options.json {
        true => println!("{}", serde_json::to_string(&report)?),
        false => print!("{report}"),
    }
    if let Some(finding) = findings.iter().find(|finding| !finding.excused) {
        std::fs::write(&options.timeline, timeline::draw(finding, &spans, &run.episodes))?;
        eprintln!("The first failing stretch is drawn in {}", options.timeline.display());
    }
    stopped.map_or(Ok(report.passes()), Err)
}

impl Run {
    fn start(options: &Options, menu: &[Fault]) -> Result<Self> {
        let clock_faults = [Fault::ClockBack, Fault::ClockAhead, Fault::RestartInThePast];
        let site = Site::start(options, menu.iter().any(|it| clock_faults.contains(it)));
        let (bank, mut random) = (Redis::start(), fastrand::Rng::with_seed(options.seed));
        let worker = |index| {
            let relays = site.fixed_addresses().into_iter().map(Relay::to).collect();
            let job = Job::new(options, &site, index, random.u32(..).into());
            Worker::start(job, relays, Some(Relay::to(bank.addr())))
        };
        let workers = (0..WORKERS).map(worker).collect::<Result<_>>()?;
        Ok(Self { workers, site, random, bank, spans: BTreeMap::new(), episodes: Vec::new() })
    }

    fn play(&mut self, fault: Fault, options: &Options) -> Result<()> {
        sleep(self.site.lease.mul_f32(0.2 + 0.4 * self.random.f32()));
        let (excuse, began, before) = (fault.excuse(options.store), now(), self.money());
        let (healed, ended) = (began, Duration::MAX);
        self.episodes.push(Episode {
            fault,
            excuse,
            began,
            healed,
            recovery: None,
            ended,
            money: 0,
        });
        self.inflict(fault)?;
        let healed = now();
        let recovery = self.recovery(healed)?;
        self.site.settle();
        if excuse.overlap || excuse.falling_token {
            // So that nothing is held from before, and the next fault is judged on its own.
            sleep((healed + self.site.lease).saturating_sub(now()));
        }
        if excuse.falling_token {
            // What the fence's error tells an operator to do.
            let marks: Vec<String> = self.bank.query(&["KEYS", "fencelock:mark:*"]);
            marks.iter().for_each(|mark| self.bank.run(&["DEL", mark]));
        }
        let money = self.money() - before;
        *self.episodes.last_mut().expect("it was pushed above") =
            Episode { fault, excuse, began, healed, recovery, ended: now(), money };
        recovery.map(drop).context("the workers were not served again")
    }

    fn money(&self) -> i64 {
        let mut read = redis::pipe();
        ACCOUNTS.for_each(|account| _ = read.hvals(balance_key(account)));
        let accounts = read.atomic().query::<Vec<Vec<i64>>>(&mut self.bank.connection());
        accounts.expect("the bank answers").into_iter().flatten().sum()
    }

    fn read_news(&mut self) -> Result<()> {
        for worker in &mut self.workers {
            let keyed = |span: Span| ((span.from, span.worker, span.account), span);
            self.spans.extend(worker.news()?.into_iter().map(keyed));
        }
        Ok(())
    }

    /// How long after `since` the last of the busy accounts was granted again.
    fn recovery(&mut self, since: Duration) -> Result<Option<Duration>> {
        while now() < since + PATIENCE {
            self.read_news()?;
            let first = |account| {
                let mut later = self.spans.range((since, 0, 0)..).map(|(_, span)| span);
                later.find(|span| span.account == account).map(|span| span.from - since)
            };
            if let Some(firsts) = BUSY_ACCOUNTS.map(first).collect::<Option<Vec<_>>>() {
                return Ok(firsts.into_iter().max());
            }
            sleep(POLL);
        }
        Ok(None)
    }

    pub fn operator(&self) -> Result<blocking::Client> {
        self.insist("connect", || blocking::connect(&self.site.url(None)))
    }

    pub fn insist<T>(&self, what: &str, call: impl Fn() -> fencelock::Result<T>) -> Result<T> {
        let limit = now() + PATIENCE;
        loop {
            match call() {
                Err(_) if now() < limit => sleep(POLL),
                outcome => return outcome.with_context(|| format!("could not {what}")),
            }
        }
    }

    /// How many locks stay held although the workers, whose clients live on, have dropped them.
    fn ghosts(&mut self) -> Result<usize> {
        self.workers.iter_mut().for_each(Worker::stand_down);
        // A clock that was set back, or a server that was down, stretches a lease.
        let (operator, limit) = (self.operator()?, now() + 5 * self.site.lease);
        loop {
            sleep(4 * POLL);
            self.read_news()?;
            let held = self.insist("list the locks", || operator.list("account:"))?.len();
            if held == 0 || now() > limit {
                return Ok(held);
            }
        }
    }
}
