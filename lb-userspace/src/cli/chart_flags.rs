//! Keeps `deploy/chart/flags.yaml`, with which the chart refuses a misspelt flag, equal to the
//! flags of `nearside run`.

use std::{collections::BTreeMap, env, fs};

use clap::{Arg, CommandFactory};

use super::flags::Command;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart/flags.yaml");
const HEADER: &str = "\
# The flags of `nearside run`, each with its choices if it has a fixed set of them.
# Written by `UPDATE_GOLDEN=1 cargo test chart_flags`.
";

fn choices(flag: &Arg) -> Vec<String> {
    flag.get_possible_values().iter().map(|value| value.get_name().into()).collect()
}

#[test]
fn the_chart_lists_exactly_the_flags_of_run() {
    let command = Command::command();
    let flags = command.find_subcommand("run").unwrap().get_arguments();
    let flags = BTreeMap::from_iter(flags.map(|flag| (flag.get_long().unwrap(), choices(flag))));
    let lines = flags.iter().map(|(name, choices)| format!("{name}: {choices:?}\n"));
    let wanted = lines.fold(HEADER.to_string(), |text, line| text + &line);
    if env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(FILE, &wanted).unwrap();
    }
    let advice = "run `UPDATE_GOLDEN=1 cargo test chart_flags`";
    assert_eq!(fs::read_to_string(FILE).unwrap(), wanted, "{advice}");
}
