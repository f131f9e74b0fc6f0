//! Child processes that cannot outlive the lab.

use std::{
    fs::{self, File},
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
};

use rustix::{
    process::{Pid, Signal, kill_process, set_parent_process_death_signal},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};

use crate::eventually_eq;

/// A child process that is killed when dropped. Its output goes to a file, which a failing test
/// prints.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let file = File::create(log).unwrap();
        let child = command.stdout(file.try_clone().unwrap()).stderr(file).spawn();
        let child = child.unwrap_or_else(|error| missing(command, &error));
        Self { child, log: log.into() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Whether the process is neither stopped nor dead.
    pub fn is_running(&self) -> bool {
        self.status().is_ok_and(|text| !text.contains("(stopped)") && !text.contains("(zombie)"))
    }

    fn status(&self) -> std::io::Result<String> {
        fs::read_to_string(format!("/proc/{}/status", self.pid()))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Stops the process, and waits until it has stopped. `Signal::CONT` lets it go on.
    #[track_caller]
    pub fn pause(&self) {
        self.signal(Signal::STOP);
        eventually_eq(|| self.status().unwrap().contains("(stopped)"), true);
    }

    pub fn terminate(mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let log = self.log();
        if std::thread::panicking() && !log.is_empty() {
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(15)..].join("\n");
            eprintln!("--- {}\n{tail}", self.log.display());
        }
    }
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| missing(command, &error));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|o| String::from_utf8_lossy(o));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into()
}

fn missing(command: &Command, error: &std::io::Error) -> ! {
    panic!("cannot run {:?}: {error}; `cargo xtask test` installs it", command.get_program())
}

/// Makes the command start in a cgroup and a network namespace, and die with this thread.
#[expect(unsafe_code, reason = "code between fork and exec")]
pub fn confine(command: &mut Command, cgroup: &Path, network: OwnedFd) {
    let members = File::options().write(true).open(cgroup.join("cgroup.procs")).unwrap();
    let enter = move || {
        rustix::io::write(&members, b"0")?;
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
        Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure makes system calls only, and neither allocates nor locks.
    unsafe { command.pre_exec(enter) };
}
