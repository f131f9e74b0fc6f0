//! The tasks for the page of `nearside ui`: its lints, and its picture in the manual.

use crate::{
    build,
    shell::{Run, as_root, command, conda_prefix, step, workspace},
    tools,
};

pub fn lint() -> anyhow::Result<()> {
    step("Biome and tsc, on the page");
    let folder = workspace().join("lb-userspace/src/cli/ui/page");
    command("biome").args(["ci", "--error-on-warnings"]).current_dir(&folder).run()?;
    // conda-forge's `tsc` is a script that finds the compiler by this variable.
    command("tsc").env("CONDA_PREFIX", conda_prefix()).arg("--project").arg(folder).run()
}

pub fn screenshot() -> anyhow::Result<()> {
    tools::ensure(&tools::FOR_ANY_SCENARIO)?;
    tools::ensure(&tools::CHROMIUM)?;
    tools::ensure(&[tools::PNGQUANT])?;
    let mut lab = build::lab(&build::dev_nearside_under_test()?, "dev")?;
    lab.arg("screenshot");
    lab.args(["examples/two-pools", "docs/ui.png"].map(|path| workspace().join(path)));
    step("Drawing docs/ui.png, in namespaces on this kernel");
    as_root(&lab)?.run()?;
    // A palette makes the file a third of the size.
    command("pngquant").args(["--force", "--nofs", "--ext=.png", "docs/ui.png"]).run()
}
