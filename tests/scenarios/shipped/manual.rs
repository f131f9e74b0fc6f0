//! Runs the `sh` code blocks of the pages in `docs/`.

use std::{env, fs, process::Command};

pub const INSTALL: &str = "install.md";
pub const MOVING: &str = "kube-proxy.md";

/// Runs the commands under a heading of the manual with `sh`, in the folder of the release's files.
#[track_caller]
pub fn follow(sh: &mut Command, page: &str, heading: &str) {
    println!("== {page}: {heading}");
    sh.args(["-eux", "-c", &commands(page, heading)]);
    let status = sh.current_dir(env::var_os("LAB_DIST").unwrap()).status().unwrap();
    assert!(status.success(), "{page}: {heading}: {status}");
}

pub fn commands(page: &str, heading: &str) -> String {
    let text =
        fs::read_to_string(format!("{}/../docs/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let is_ours = |section: &&str| {
        section.lines().next().is_some_and(|line| line.trim_start_matches(['#', ' ']) == heading)
    };
    let section = text.split("\n#").find(is_ours).expect(heading);
    let blocks = section.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    let commands: String = blocks.collect();
    assert!(!commands.is_empty(), "{page} has no commands under {heading:?}");
    commands
}
