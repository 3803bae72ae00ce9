//! Runs a workload: its contenders take turns, round after round.

use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};

use crate::catalog::{self, NO_LOCK, RFENCED, RLOCK};
use crate::crew::{Crew, Language};
use crate::job::{Activity, Figures, Job, Library, Report, Section};
use crate::metric::{self, Metric};
use crate::results::Row;
use crate::stores::{Store, Stores};
use crate::workload::{Contender, Shape, Workload};

/// How long and how often things run.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub rounds: usize,
    pub measure: Duration,
    /// For one JVM. Each further one adds a third, as they share the cores.
    pub warm_up: Duration,
    pub hold: Duration,
    pub retry_ms: u64,
    pub threads: Option<usize>,
}

const COMMAND_RUNS: usize = 50;

#[derive(Debug)]
pub struct Harness {
    plan: Plan,
    // Before the stores, so that no worker complains of their going.
    crews: HashMap<Language, Crew>,
    stores: Stores,
    run: u64,
    jobs: u64,
    /// The most JVMs that a workload of this run needs.
    jvms: usize,
}

impl Harness {
    /// Starts the servers that `workloads` need, so that their restart graces pass together.
    pub fn new(plan: Plan, workloads: &[Workload]) -> Result<Self> {
        // Beside the build, as the temporary directory may be in memory, where syncs are free.
        std::fs::create_dir_all(crate::output_dir()?)?;
        let stores = Stores::new(tempfile::tempdir_in(crate::output_dir()?)?);
        workloads.iter().for_each(|workload| drop(stores.of(workload)));
        let jvms = workloads.iter().filter(|workload| workload.contenders.iter().any(is_java));
        let jvms = jvms.map(|workload| workload.shape.processes).max().unwrap_or(0);
        Ok(Self {
            plan,
            crews: HashMap::new(),
            stores,
            run: UNIX_EPOCH.elapsed()?.as_secs(),
            jobs: 0,
            jvms,
        })
    }

    pub fn run(&mut self, workload: &Workload) -> Result<Vec<Row>> {
        let mut rows: Vec<_> = workload
            .contenders
            .iter()
            .map(|contender| self.warmed_up(workload, contender))
            .collect();
        if workload.shared && workload.activity == Activity::Cycle {
            self.prove_the_check(workload)?;
        }
        self.stores.of(workload).wait_out_the_grace();

        let is_long = matches!(workload.activity, Activity::Hold | Activity::Queue);
        let mut order: Vec<_> = rows.iter_mut().zip(&workload.contenders).collect();
        for _ in 0..if is_long { 1 } else { self.plan.rounds } {
            fastrand::shuffle(&mut order);
            for (row, contender) in order.iter_mut().filter(|(row, _)| row.failure.is_none()) {
                match self.measure(workload, contender) {
                    Ok(figures) => figures.into_iter().for_each(|(metric, figure)| {
                        row.samples.entry(metric).or_default().push(figure)
                    }),
                    Err(error) => fail(row, &error),
                }
            }
        }
        Ok(rows)
    }

    /// An empty row, with the contender ready to fill it.
    fn warmed_up(&mut self, workload: &Workload, contender: &Contender) -> Row {
        let (name, role) = (contender.name.to_owned(), contender.role);
        let mut row = Row {
            contender: name,
            role,
            run: self.run,
            samples: Default::default(),
            failure: None,
        };
        // A round that does not count, for the code that only this workload reaches.
        if is_java(contender)
            && let Err(error) = self.measure(workload, contender)
        {
            fail(&mut row, &error);
        }
        row
    }

    fn warm_up_the_jvms(&mut self) -> Result<()> {
        let total = self.plan.warm_up * (self.jvms as u32 + 2) / 3;
        eprintln!("  warming up {} JVMs for {total:.0?}", self.jvms);
        // Most of the time on names of their own, where each JVM is busy all the time.
        let own = catalog::own("warm-up", 16);
        let hot = catalog::hot("warm-up", own.shape, Section::Redis);
        for (workload, share) in [(&hot, 0.15), (&own, 0.35)] {
            for contender in [RLOCK, RFENCED] {
                let job = Job {
                    measure_ms: 0,
                    lead_in_ms: millis(total.mul_f64(share)),
                    ..self.job(workload, &contender)
                };
                self.dispatch(workload, &job, self.jvms)?;
            }
        }
        Ok(())
    }

    /// Runs the section with no lock, which must lose updates, or else counting proves nothing.
    fn prove_the_check(&mut self, workload: &Workload) -> Result<()> {
        for _ in 0..50 {
            let job = Job { lead_in_ms: 50, measure_ms: 0, ..self.job(workload, &NO_LOCK) };
            if self.dispatch(workload, &job, workload.shape.processes)?.updates_lost > 0 {
                return Ok(());
            }
        }
        bail!("{}: the counter comes out exact even with no lock", workload.id)
    }

    fn measure(&mut self, workload: &Workload, contender: &Contender) -> Result<Figures> {
        if is_java(contender) && self.crews.get(&Language::Java).is_none_or(|crew| crew.size() == 0)
        {
            self.warm_up_the_jvms()?;
        }
        let job = self.job(workload, contender);
        match workload.activity {
            Activity::Command => self.time_command(&job),
            // In a new process, whose memory has no past.
            Activity::Hold | Activity::Queue => {
                Ok(Crew::new(Language::Rust, self.plan.threads).run(&job, 1, || ())?.figures)
            }
            Activity::Cycle => {
                self.dispatch(workload, &job, shape(workload, contender).processes)?.figures(&job)
            }
        }
    }

    fn job(&mut self, workload: &Workload, contender: &Contender) -> Job {
        // A name for each job, so that none meets what an earlier one left.
        self.jobs += 1;
        let Store { url, addresses, .. } = self.stores.of(workload);
        let counter = match workload.database {
            Some(database) => self.stores.get(database).url,
            None if workload.section == Section::Redis => "counter".to_owned(),
            None => self.stores.files.path().join("counter").display().to_string(),
        };
        let measure = match workload.activity {
            Activity::Hold => self.plan.hold,
            Activity::Queue => self.plan.hold / 6,
            _ => self.plan.measure,
        };
        Job {
            activity: workload.activity,
            library: contender.library,
            topology: workload.topology,
            addresses,
            url,
            retry_ms: if contender.tuned || contender.library == Library::SetNx {
                self.plan.retry_ms
            } else {
                0
            },
            tasks: shape(workload, contender).tasks,
            name: format!("bench:{}", self.jobs),
            shared: workload.shared,
            section: workload.section,
            counter,
            lead_in_ms: 100,
            measure_ms: millis(measure),
        }
    }

    fn dispatch(&mut self, workload: &Workload, job: &Job, processes: usize) -> Result<Round> {
        let store = self.stores.of(workload);
        match job.section {
            Section::Memory => std::fs::write(&job.counter, 0_u64.to_ne_bytes())?,
            Section::Redis => store.nodes[0].run(&["SET", &job.counter, "0"]),
            Section::Nothing | Section::Transaction => {}
        }
        let language = Language::of(job.library);
        let crew =
            self.crews.entry(language).or_insert_with(|| Crew::new(language, self.plan.threads));
        let mut cpu_before = 0.0;
        let report = crew.run(job, processes, || cpu_before = store.cpu_seconds())?;
        let redis_seconds = (!store.nodes.is_empty()).then(|| store.cpu_seconds() - cpu_before);
        let counter = match job.section {
            Section::Memory => u64::from_ne_bytes(std::fs::read(&job.counter)?[..].try_into()?),
            Section::Redis => store.nodes[0].query(&["GET", &job.counter]),
            Section::Nothing | Section::Transaction => report.grants,
        };
        Ok(Round { updates_lost: report.grants.abs_diff(counter), report, redis_seconds })
    }

    fn time_command(&self, job: &Job) -> Result<Figures> {
        let mut command;
        if job.library == Library::Flock {
            command = Command::new("flock");
            command.arg(self.stores.files.path().join("flock")).arg("true");
        } else {
            command = Command::new(std::env::current_exe()?.with_file_name("fencelock"));
            command.args(["run", "--store", &job.url, &job.name, "--", "true"]);
        }
        let time = |_| {
            let start = Instant::now();
            let status = command.status().with_context(|| format!("start {command:?}"))?;
            ensure!(status.success(), "{command:?} ended with {status}");
            Ok(start.elapsed().as_secs_f64() * 1000.0)
        };
        let times = (0..COMMAND_RUNS).map(time).collect::<Result<Vec<_>>>()?;
        Ok([(Metric::RunMs, metric::median(&times))].into())
    }
}

struct Round {
    report: Report,
    updates_lost: u64,
    redis_seconds: Option<f64>,
}

impl Round {
    fn figures(self, job: &Job) -> Result<Figures> {
        let Report { grants, counted, waits_us, .. } = self.report;
        ensure!(
            self.updates_lost == 0,
            "NO EXCLUSION: {} of {grants} updates were lost",
            self.updates_lost
        );
        ensure!(counted > 0, "no lock was granted in the measured stretch");
        let mut figures = Figures::from([(
            Metric::GrantsPerSecond,
            counted as f64 / job.measure().as_secs_f64(),
        )]);
        if job.shared {
            figures.extend(metric::wait_figures(waits_us));
        }
        figures.extend(
            self.redis_seconds
                .map(|seconds| (Metric::RedisMicrosPerGrant, seconds * 1e6 / grants as f64)),
        );
        Ok(figures)
    }
}

/// The rounds that went well are dropped too: a figure is for a contender that works.
fn fail(row: &mut Row, error: &anyhow::Error) {
    eprintln!("  {} failed: {error:#}", row.contender);
    row.samples.clear();
    row.failure = Some(format!("{error:#}"));
}

fn shape(workload: &Workload, contender: &Contender) -> Shape {
    contender.shape.unwrap_or(workload.shape)
}

fn is_java(contender: &Contender) -> bool {
    Language::of(contender.library) == Language::Java
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
