//! Tries what the agent needs of a machine, and changes nothing that traffic meets.

mod kernel;
mod kube_proxy;
mod node;

use std::path::PathBuf;

use serde::Serialize;

pub struct Places {
    pub cgroup: Option<PathBuf>,
    pub runtime_socket: Option<PathBuf>,
    pub pin_dir: PathBuf,
    pub state_dir: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Ok,
    /// The agent runs, with less than it could do.
    Warn,
    Fail,
    /// It needs what has failed above.
    Skipped,
}

#[derive(Serialize)]
pub struct Outcome {
    pub name: &'static str,
    pub result: Grade,
    pub detail: String,
}

impl Outcome {
    /// `outcome` says what was found, or what is wrong and how to mend it.
    fn new(name: &'static str, if_lacking: Grade, outcome: Result<String, String>) -> Self {
        let result = if outcome.is_ok() { Grade::Ok } else { if_lacking };
        Self { name, result, detail: outcome.unwrap_or_else(|fix| fix) }
    }
}

fn either(is_well: bool, found: &str, fix: &str) -> Result<String, String> {
    if is_well { Ok(found.into()) } else { Err(fix.into()) }
}

pub async fn all(places: Places) -> Vec<Outcome> {
    let privileges = node::privileges();
    let kernel = kernel::features(privileges.result == Grade::Ok);
    let mut outcomes: Vec<_> = [privileges].into_iter().chain(kernel).collect();
    outcomes.extend(node::setup(places).await);
    outcomes.extend(kube_proxy::traces());
    outcomes
}
