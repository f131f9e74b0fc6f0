//! The command line.
//!
//! `flags`, `input` and `values` parse the arguments, `help` adds headings and examples to
//! `--help`, and `output` prints tables and JSON. Each command has a module of its own name, except
//! that `nearside check` is `preflight`, `create-peer-key` is `peer_key`, `status --pool` is
//! `pool_status`, and `completions` needs none. `disabled` is what `nearside run` does on a node
//! where nearside is turned off.

#[cfg(test)]
mod chart_flags;
mod cleanup;
mod controller;
mod disabled;
mod explain;
mod flags;
mod flows;
mod help;
mod input;
mod output;
mod peer_key;
mod plan;
mod pool_status;
mod preflight;
mod retire;
mod run;
mod services;
mod status;
mod trace;
mod ui;
mod values;

use std::process::ExitCode;

use clap::FromArgMatches;
use flags::Command;

use crate::util::text::Printable;

/// Runs the `nearside` command with the process's arguments.
pub fn main() -> ExitCode {
    crate::util::resolver::use_built_in_sources();
    let command = Command::from_arg_matches(&help::command().get_matches());
    match execute(command.unwrap_or_else(|error| error.exit())) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        // It is not an error if a reader such as `head` closes the pipe early.
        Err(error) if error.is::<output::StdoutClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            let text = format!("error: {error:#}");
            // Each line is escaped separately, so that the BPF verifier's log keeps its line
            // breaks.
            text.lines().for_each(|line| eprintln!("{}", Printable(line)));
            ExitCode::FAILURE
        }
    }
}

/// Runs a command. Returns false if the command has printed a result that must make the process
/// exit with a failure, such as a failed check.
fn execute(command: Command) -> anyhow::Result<bool> {
    match command {
        Command::Plan(flags) => return block_on(plan::print(*flags)),
        Command::Status(flags) => return status::print(&flags),
        Command::Check(flags) => return block_on(preflight::print(flags)),
        Command::Run(flags) => block_on(run::run(*flags))?,
        Command::Controller(flags) => block_on(controller::run(*flags))?,
        Command::Services(flags) => services::print(&flags)?,
        Command::Explain(flags) => explain::print(flags)?,
        Command::Flows(flags) => flows::print(&flags)?,
        Command::Trace(flags) => trace::print(&flags)?,
        Command::Ui(flags) => block_on(ui::run(flags))?,
        Command::Retire(flags) => block_on(retire::run(flags))?,
        Command::CreatePeerKey(flags) => block_on(peer_key::run(flags))?,
        Command::Cleanup(flags) => cleanup::run(flags)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::command(), "nearside", &mut script);
            output::write(&script)?;
        }
    }
    Ok(true)
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // Blocking tasks are not awaited, so that a DNS lookup over a dead link cannot delay the exit.
    runtime.shutdown_background();
    outcome
}
