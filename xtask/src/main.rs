//! Builds, tests, demonstrates and measures nearside, installing whatever that needs.

mod arch;
mod build;
mod checks;
mod deploy;
mod dist;
mod reboot;
mod released;
mod shell;
mod shipped;
mod toolchain;
mod tools;
mod vm;

use std::process::ExitCode;

use arch::Arch;
use checks::Selection;
use clap::Parser;
use shell::{Run, as_root, step, workspace};
use vm::{Kernel, Vm};

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Build target/release/nearside
    Build,
    /// Put the archives, the image, the chart and their checksums in target/dist
    Dist {
        /// Build only for this processor
        #[arg(long)]
        arch: Option<Arch>,
    },
    /// Boot a test VM and show a site of two pools
    Run {
        /// Stay in the VM, with the site running
        #[arg(long)]
        shell: bool,
        /// [default: 6.1 on Debian, else host]
        #[arg(long)]
        kernel: Option<Kernel>,
    },
    /// Run the lints, the unit tests, and the scenarios on this kernel and the core ones on 5.10
    Test(Selection),
    /// Measure nearside beside kube-proxy
    Bench(Bench),
}

#[derive(clap::Args)]
struct Bench {
    /// Run only these parts
    #[arg(value_parser = ["small", "board", "packets", "extremes", "medium", "large", "autonomy", "peers"])]
    parts: Vec<String>,
    /// Take fewer samples, stop at 1,000 Services, and leave out autonomy and peers
    #[arg(long)]
    quick: bool,
    /// Leave kube-proxy out
    #[arg(long)]
    alone: bool,
    /// Write the tables into docs/performance.md, and draw its chart
    #[arg(long, exclusive = true)]
    publish: bool,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Build => build::nearside().map(|binary| println!("{}", binary.display())),
        Task::Dist { arch } => dist(arch),
        Task::Run { shell, kernel } => run(shell, kernel),
        Task::Test(selection) if selection == Selection::default() => checks::all(),
        Task::Test(selection) => checks::selected(&selection),
        Task::Bench(options) => bench(options),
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
    let architectures = arch.map_or(vec![Arch::Amd64, Arch::Arm64], |arch| vec![arch]);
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

fn bench(Bench { parts, quick, alone, publish }: Bench) -> anyhow::Result<()> {
    tools::ensure(&[tools::IP, tools::ETCD, tools::KUBE_APISERVER, tools::KUBE_PROXY])?;
    tools::ensure(&[tools::BPFTOOL, tools::NFT, tools::IPTABLES])?;
    let mut bench = build::lab(&build::nearside_under_test()?, "lab")?;
    step("Measuring, in namespaces on this kernel");
    bench.arg("bench").args(parts);
    bench.args(quick.then_some("--quick")).args(alone.then_some("--alone"));
    if publish {
        bench.arg("--publish").arg(workspace().join("docs/performance.md"));
    }
    as_root(&bench)?.run()
}
