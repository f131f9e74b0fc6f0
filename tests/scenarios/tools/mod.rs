//! The commands and metrics by which an operator sees what a node does.

mod check;
mod cleanup_script;
mod counts;
mod disabling;
mod explain;
mod fleet;
mod lists;
pub mod metrics;
mod privacy;
mod trace;

use nearside_lab::{Node, output};
use serde_json::Value;

#[track_caller]
pub fn json(node: &Node, words: &str) -> Value {
    serde_json::from_str(&run(node, &format!("{words} -o json")).1).unwrap()
}

/// Runs a nearside command, and returns its output's rows with one space between the cells.
#[track_caller]
pub fn table(node: &Node, words: &str) -> Vec<String> {
    let (command, rest) = words.split_once(' ').unwrap_or((words, ""));
    let text = output(node.nearside(command).args(rest.split_whitespace()));
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// Runs a nearside command, and returns its exit code, standard output and standard error.
fn run(node: &Node, words: &str) -> (i32, String, String) {
    let (command, rest) = words.split_once(' ').unwrap_or((words, ""));
    let output = node.nearside(command).args(rest.split_whitespace()).output().unwrap();
    let [out, error] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), out, error)
}

#[track_caller]
pub fn has_row(rows: &[String], wanted: &str) {
    assert!(rows.iter().any(|row| row.contains(wanted)), "no {wanted:?} in {rows:#?}");
}
