//! Builds, tests, demonstrates and measures nearside, installing whatever that needs.

mod arch;
#[path = "../../tests/src/bin/lab/bench/options.rs"]
mod bench_options;
mod build;
mod check;
mod deploy;
mod dist;
mod fuzz;
mod page;
mod reboot;
mod released;
mod scenarios;
mod shell;
mod shipped;
mod suites;
mod test;
mod toolchain;
mod tools;
mod vm;

use std::{env, process::ExitCode};

use arch::Arch;
use clap::{Parser, ValueEnum};
use shell::{Run, as_root, step, workspace};
use vm::{Kernel, Vm};

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Build target/release/nearside
    Build,
    /// Put the archives, the image, the chart, the manifests and their checksums in target/dist
    Dist {
        /// Build only for this architecture
        #[arg(long)]
        arch: Option<Arch>,
    },
    /// Boot a test VM and show a site of two pools
    Run {
        /// Stay in the VM, with the site running
        #[arg(long)]
        shell: bool,
        /// The kernel to boot [default: 6.1 on Debian, else host]
        #[arg(long)]
        kernel: Option<Kernel>,
    },
    /// Draw docs/ui.png, the picture of `nearside ui`, from the demo's site
    Screenshot,
    /// Run the lints and the unit tests, with no release build
    Check,
    /// Run all that CI runs, or only the scenarios that the filters or flags select
    Test(test::Selection),
    /// Fuzz the parsers, which CI does not do
    Fuzz(fuzz::Options),
    /// Measure nearside beside kube-proxy
    Bench(bench_options::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Build => build::nearside().map(|binary| println!("{}", binary.display())),
        Task::Dist { arch } => dist(arch),
        Task::Run { shell, kernel } => run(shell, kernel),
        Task::Screenshot => page::screenshot(),
        Task::Check => check::run(),
        Task::Test(selection) => test::run(&selection),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Bench(_) => bench(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn dist(arch: Option<Arch>) -> anyhow::Result<()> {
    let architectures = arch.map_or(Arch::value_variants().into(), |arch| vec![arch]);
    dist::build(&architectures).map(|folder| println!("{}", folder.display()))
}

fn run(shell: bool, kernel: Option<Kernel>) -> anyhow::Result<()> {
    tools::ensure(&[tools::IP, tools::BPFTOOL])?;
    let vm = Vm::prepare(kernel)?;
    let mut demo = build::lab(&build::nearside_under_test()?, "dev")?;
    demo.arg("demo").arg(workspace().join("examples/two-pools"));
    if shell {
        tools::ensure(&[tools::CURL, tools::NSENTER])?;
        demo.arg("--shell");
    }
    vm.run(&demo, shell)
}

fn bench() -> anyhow::Result<()> {
    tools::ensure(&[tools::IP, tools::ETCD, tools::KUBE_APISERVER, tools::KUBE_PROXY])?;
    tools::ensure(&[tools::BPFTOOL, tools::NFT, tools::IPTABLES, tools::NGINX, tools::COREDNS])?;
    let mut bench = build::lab(&build::nearside_under_test()?, "lab")?;
    step("Measuring, in namespaces on this kernel");
    // The lab parses the same options, so it gets `bench` and what follows as they were typed.
    bench.args(env::args_os().skip(1));
    as_root(&bench)?.run()
}
