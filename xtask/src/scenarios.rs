//! Lists the scenarios, narrows them to a selection, and makes the command that runs exactly those.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{bail, ensure};

use crate::{
    build,
    shell::{Run, command},
    suites::{self, Suite},
};

#[derive(Clone)]
pub struct Scenarios {
    binary: PathBuf,
    all: Vec<String>,
    /// The scenarios that are marked `#[ignore]`.
    ignored: Vec<String>,
    selected: Vec<String>,
}

/// One of several equal parts of a selection, written `I/N` and counted from 1.
#[derive(Clone, Copy, PartialEq)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl Shard {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let numbers = text.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
        match numbers {
            Some((index @ 1.., count)) if index <= count => Ok(Self { index, count }),
            _ => Err("write I/N with I from 1 to N, such as 1/3"),
        }
    }
}

impl Scenarios {
    /// Builds the test binary and selects all of its scenarios. Fails if a suite names one that
    /// does not exist.
    pub fn build() -> anyhow::Result<Self> {
        let binary = build::scenarios()?;
        let (all, ignored) = (list(&binary, &[])?, list(&binary, &["--ignored"])?);
        suites::ALL.iter().try_for_each(|suite| check_entries(suite, &all))?;
        Ok(Self { binary, selected: all.clone(), all, ignored })
    }

    /// Swaps in a build of the same scenarios for another architecture, which cannot be listed
    /// here.
    pub fn with_binary(self, binary: PathBuf) -> Self {
        Self { binary, ..self }
    }

    /// Keeps the scenarios that are not marked `#[ignore]`.
    pub fn regular(&self) -> Self {
        self.keep(|name| !self.ignored.contains(name))
    }

    pub fn long(&self) -> Self {
        self.keep(|name| self.ignored.contains(name)).without(suites::WITH_THEIR_OWN_FLAG)
    }

    pub fn only(&self, suite: Suite) -> Self {
        self.keep(|name| suites::contains(suite, name))
    }

    pub fn without(&self, suite: Suite) -> Self {
        self.keep(|name| !suites::contains(suite, name))
    }

    /// Keeps the scenarios whose names contain one of `filters`, or all if there is no filter.
    /// Fails if any one filter selects nothing, so that a typo cannot pass.
    pub fn filtered(&self, filters: &[String]) -> anyhow::Result<Self> {
        for filter in filters {
            let matches = |name: &&String| name.contains(filter);
            match (self.selected.iter().find(matches), self.all.iter().find(matches)) {
                (Some(_), _) => {}
                (None, None) => bail!("no scenario's name contains {filter:?}"),
                (None, Some(name)) => bail!(
                    "{filter:?} matches only scenarios that these flags leave out, such as {name}. \
                     `cargo xtask test --help` lists the flags, such as --long and --kernel"
                ),
            }
        }
        Ok(self.keep(|name| filters.is_empty() || filters.iter().any(|f| name.contains(f))))
    }

    pub fn shard(&self, Shard { index, count }: Shard) -> Self {
        let selected = self.selected.iter().skip(index - 1).step_by(count).cloned().collect();
        Self { selected, ..self.clone() }
    }

    pub fn is_empty(&self) -> bool {
        self.selected.is_empty()
    }

    /// Returns the command that runs the selected scenarios against the binary `nearside`.
    pub fn command(&self, nearside: &Path) -> anyhow::Result<Command> {
        // Given no names, the test binary would run every scenario.
        ensure!(!self.is_empty(), "no scenario is selected");
        let mut command = command(&self.binary);
        command.env("LAB_NEARSIDE", nearside).args(["--include-ignored", "--exact"]);
        command.args(&self.selected);
        Ok(command)
    }

    fn keep(&self, is_kept: impl Fn(&String) -> bool) -> Self {
        let mut narrowed = self.clone();
        narrowed.selected.retain(is_kept);
        narrowed
    }
}

fn list(binary: &Path, flags: &[&str]) -> anyhow::Result<Vec<String>> {
    let listing = command(binary).arg("--list").args(flags).read()?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect())
}

fn check_entries(suite: Suite, scenarios: &[String]) -> anyhow::Result<()> {
    for entry in suite {
        let is_used = scenarios.iter().any(|name| entry.matches(name));
        ensure!(is_used, "{entry:?} in xtask/src/suites.rs matches no scenario");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suites::Entry;

    fn scenarios() -> Scenarios {
        let all = ["dns::tcp", "dns::udp", "nat::soak", "nat::udp"].map(String::from).to_vec();
        let ignored = vec!["nat::soak".into()];
        Scenarios { binary: "scenarios".into(), selected: all.clone(), all, ignored }
    }

    fn filter(filters: &[&str]) -> Result<Vec<String>, String> {
        let filters = Vec::from_iter(filters.iter().map(|&filter| filter.into()));
        let filtered = scenarios().regular().filtered(&filters);
        filtered.map(|scenarios| scenarios.selected).map_err(|error| error.to_string())
    }

    #[test]
    fn filters_select_the_union_of_their_matches() {
        assert_eq!(filter(&["tcp", "nat"]).unwrap(), ["dns::tcp", "nat::udp"]);
        assert_eq!(filter(&[]).unwrap().len(), 3);
    }

    #[test]
    fn a_filter_that_selects_nothing_fails_even_beside_one_that_matches() {
        assert!(filter(&["dns", "typo"]).unwrap_err().contains("contains \"typo\""));
        assert!(filter(&["dns", "soak"]).unwrap_err().contains("leave out, such as nat::soak"));
    }

    #[test]
    fn a_suite_entry_that_matches_no_scenario_fails() {
        assert!(check_entries(&[Entry::Path("dns")], &scenarios().all).is_ok());
        assert!(check_entries(&[Entry::Path("dns"), Entry::Path("dn")], &scenarios().all).is_err());
    }

    #[test]
    fn an_empty_selection_has_no_command() {
        assert!(scenarios().only(&[]).command(Path::new("nearside")).is_err());
    }

    #[test]
    fn shards_cover_every_scenario_once() {
        let shard = |text| scenarios().shard(Shard::parse(text).unwrap()).selected;
        let mut together = ["1/3", "2/3", "3/3"].map(shard).concat();
        together.sort();
        assert_eq!(together, scenarios().all);
        assert!(["0/3", "4/3", "1/0", "1"].iter().all(|text| Shard::parse(text).is_err()));
    }
}
