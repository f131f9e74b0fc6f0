//! The result of one check. The field and variant names appear in the JSON of `nearside check`.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// The agent can run, but some feature will not work.
    Warn,
    /// The agent cannot run with its default flags.
    Fail,
    /// The check was not run, because it depends on one that failed.
    Skipped,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub result: Verdict,
    pub detail: String,
}

impl Check {
    /// Builds a result from `outcome`, which says either what was found, or what is wrong and how
    /// to fix it.
    pub fn new(name: &'static str, on_failure: Verdict, outcome: Result<String, String>) -> Self {
        let result = if outcome.is_ok() { Verdict::Ok } else { on_failure };
        Self { name, result, detail: outcome.unwrap_or_else(|fix| fix) }
    }

    pub fn skipped(name: &'static str) -> Self {
        Self::new(name, Verdict::Skipped, Err("it depends on a check that failed above".into()))
    }
}

pub fn ok_if(is_ok: bool, found: &str, fix: &str) -> Result<String, String> {
    if is_ok { Ok(found.into()) } else { Err(fix.into()) }
}
