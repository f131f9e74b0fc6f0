//! The lab's command-line program, which `cargo xtask` runs for the demo, the screenshot and the
//! benchmark. It is also each lab pod's process.

mod bench;
mod demo;
mod screenshot;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Act as a pod's process, which makes sockets for the lab
    PodProcess,
    /// Run a site from the manifests in a folder, and show traffic move between tiers
    Demo {
        example: PathBuf,
        /// Leave the site running and start a shell
        #[arg(long)]
        shell: bool,
    },
    /// Run the same site through a failover, and save a picture of `nearside ui`
    Screenshot { example: PathBuf, picture: PathBuf },
    /// Measure nearside beside kube-proxy
    Bench(bench::Options),
}

fn main() {
    match Command::parse() {
        Command::PodProcess => nearside_lab::pod_process::serve(),
        Command::Demo { example, shell } => demo::run(&example, shell),
        Command::Screenshot { example, picture } => screenshot::run(&example, &picture),
        Command::Bench(options) => bench::run(&options),
    }
}
