//! Starting, signalling, finding and reaping processes.

use std::ffi::CStr;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::{fs, io};

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{self, ForkResult, Pid};

/// Runs `child` in a copy of this process, which leads a new process group and exits with the
/// result. This process must not have started a thread.
pub fn fork_group(child: impl FnOnce() -> u8) -> io::Result<Pid> {
    // SAFETY: with one thread, no lock can be held in the copy.
    let forked = unsafe { unistd::fork() }?;
    let pid = match forked {
        ForkResult::Parent { child } => child,
        ForkResult::Child => Pid::this(),
    };
    // On both sides, so that the group exists whichever runs first.
    let _ = unistd::setpgid(pid, pid);
    if forked.is_child() {
        let status = catch_unwind(AssertUnwindSafe(child)).unwrap_or(101);
        // SAFETY: it only ends the process, and runs none of the parent's destructors.
        unsafe { libc::_exit(status.into()) }
    }
    Ok(pid)
}

/// Sets the name that `ps`, `pkill` and `killall` know this process by.
pub fn rename(name: &CStr) {
    let _ = prctl::set_name(name);
}

/// Makes orphaned descendants our children, so that none drops out of sight.
pub fn adopt_orphans() {
    let _ = prctl::set_child_subreaper(true);
}

/// Has this process killed when `parent` dies. False if that has already happened.
pub fn die_with(parent: Pid) -> bool {
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    Pid::parent() == parent
}

pub fn signal_process(pid: Pid, signal: Signal) {
    let _ = kill(pid, signal);
}

/// Group 0 is our own.
pub fn signal_group(group: Pid, signal: Signal) {
    let _ = killpg(group, signal);
}

pub fn group_exists(group: Pid) -> bool {
    killpg(group, None) != Err(Errno::ESRCH)
}

pub fn is_this_host(host: &str) -> bool {
    unistd::gethostname().is_ok_and(|ours| ours.to_string_lossy() == host)
}

pub fn shares_session(pid: u32) -> bool {
    unistd::getsid(Some(Pid::from_raw(pid as i32))) == unistd::getsid(None)
}

/// A child that has ended or stopped, if there is one.
pub fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: it writes only `status`. nix's version loses a death by a real-time signal.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG | libc::WUNTRACED) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}

pub fn wait_for(child: Pid) {
    let _ = nix::sys::wait::waitpid(child, None);
}

pub fn has_children() -> bool {
    use nix::sys::wait::{Id, WaitPidFlag as Flag, waitid};
    waitid(Id::All, Flag::WEXITED | Flag::WNOHANG | Flag::WNOWAIT) != Err(Errno::ECHILD)
}

pub struct Process {
    pub pid: Pid,
    pub group: Pid,
    parent: Pid,
    session: Pid,
    is_zombie: bool,
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The fields follow the program's name, which is in brackets and may hold anything.
        let fields = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
        let fields: Vec<_> = fields.split_whitespace().collect();
        let id = |at: usize| fields.get(at)?.parse().ok().map(Pid::from_raw);
        Some(Self {
            pid: Pid::from_raw(pid),
            parent: id(1)?,
            group: id(2)?,
            session: id(3)?,
            // A process whose first thread has ended shows as a zombie while the others run.
            is_zombie: fields[0] == "Z" && fields.get(17) == Some(&"1"),
        })
    }
}

/// Our living descendants that have not left the session. `None` if /proc cannot tell, as when it
/// belongs to another PID namespace.
pub fn descendants() -> Option<Vec<Process>> {
    if fs::read_link("/proc/self").ok()?.to_str()? != Pid::this().to_string() {
        return None;
    }
    let entries = fs::read_dir("/proc").ok()?.flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut others: Vec<_> = pids.filter_map(Process::read).collect();
    let (mut found, mut parents) = (Vec::new(), vec![Pid::this()]);
    while let Some(parent) = parents.pop() {
        for child in others.extract_if(.., |other| other.parent == parent) {
            parents.push(child.pid);
            found.push(child);
        }
    }
    let session = unistd::getsid(None).ok()?;
    found.retain(|process| process.session == session && !process.is_zombie);
    Some(found)
}
