//! `cargo xtask fuzz`: runs the parsers under libFuzzer, on the stable toolchain.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Child,
};

use anyhow::ensure;
use clap::{Args, builder::PossibleValuesParser};

use crate::{
    build,
    shell::{cargo, command, step, workspace},
    toolchain, tools,
};

const TARGETS: [&str; 5] = ["protobuf", "grpc", "peers", "arp-ndp", "snapshot"];
/// An input that needs more memory or time than this counts as a failure.
const LIMITS: [&str; 2] = ["-rss_limit_mb=512", "-timeout=60"];

#[derive(Args)]
pub struct Options {
    /// The parser to fuzz [default: all of them at once]
    #[arg(value_parser = PossibleValuesParser::new(TARGETS))]
    target: Option<String>,
    /// How long to run
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(Options { target, seconds }: &Options) -> anyhow::Result<()> {
    let binary = build()?;
    let targets = target.as_deref().map_or(TARGETS.into(), |target| vec![target]);
    step(&format!("Fuzzing {} for {seconds} s", targets.join(", ")));
    let folder = |target| workspace().join("target/fuzz").join(target);
    let running = targets.iter().map(|target| start(&binary, target, &folder(target), *seconds));
    let mut failures = 0;
    for (target, child) in targets.iter().zip(Vec::from_iter(running)) {
        let (status, log) = (child?.wait()?, folder(target).join("log"));
        let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        let runs = text.lines().find_map(|l| l.strip_prefix("stat::number_of_executed_units:"));
        match runs.filter(|_| status.success()) {
            Some(runs) => println!("{target}: no failure in {} runs", runs.trim()),
            None => {
                println!("{target}: FAILED; see {}", log.display());
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} targets failed", targets.len());
    Ok(())
}

fn build() -> anyhow::Result<PathBuf> {
    toolchain::ensure_bpf_target()?;
    tools::ensure(&[tools::CXX])?;
    step("Building the fuzz targets");
    let mut cargo = cargo();
    cargo.args(["build", "--bin=fuzz", "--features=nearside-fuzz/libfuzzer"]);
    // These arguments give the dependencies the features that they have in the unit tests, so that
    // most of them need no second build.
    cargo.args(["--package=nearside-fuzz", "--package=lb-userspace", "--examples"]);
    cargo.arg("--config=profile.dev.package.libfuzzer-sys.opt-level=2");
    cargo.env("RUSTC_WORKSPACE_WRAPPER", workspace().join("fuzz/instrument.sh"));
    build::built_by(cargo.env("CARGO_INCREMENTAL", "0"), "fuzz")
}

/// Starts one target. Its corpus, its log and any input that fails are kept in `folder`.
fn start(binary: &Path, target: &str, folder: &Path, seconds: u32) -> anyhow::Result<Child> {
    let corpus = folder.join("corpus");
    fs::create_dir_all(&corpus)?;
    let mut fuzzer = command(binary);
    fuzzer.current_dir(folder).env("FUZZ_TARGET", target).env("FUZZ_CORPUS", &corpus);
    fuzzer.args(LIMITS).arg(format!("-max_total_time={seconds}")).arg("-print_final_stats=1");
    Ok(fuzzer.arg(corpus).stderr(File::create(folder.join("log"))?).spawn()?)
}
