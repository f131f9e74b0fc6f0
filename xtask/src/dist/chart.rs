//! Packs the chart, and wraps it in the manifest by which k3s installs it.

use std::{fs, path::Path};

use super::tar;
use crate::{
    deploy,
    shell::{Run, command, workspace},
};

pub const ARCHIVE: &str = "nearside-chart.tgz";
pub const K3S_MANIFEST: &str = "nearside-k3s.yaml";

/// Writes both files to `folder`.
pub fn write(folder: &Path) -> anyhow::Result<()> {
    // `helm package` makes the same archive, but stamps it with today's date.
    let stage = tempfile::tempdir()?;
    command("cp").args(["-R", deploy::CHART]).arg(stage.path().join("nearside")).run()?;
    tar::pack_compressed(stage.path(), &folder.join(ARCHIVE))?;

    let content = command("base64").arg("--wrap=0").arg(folder.join(ARCHIVE)).read()?;
    let manifest = fs::read_to_string(workspace().join("deploy").join(K3S_MANIFEST))?;
    Ok(fs::write(folder.join(K3S_MANIFEST), manifest.replace("CHART_IN_BASE64", &content))?)
}
