//! Writes the container image as an OCI archive, with one layer per architecture.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::tar;
use crate::{
    arch::Arch,
    build::VERSION,
    shell::{Run, command},
};

pub const PATH: &str = "/usr/local/bin";
/// The chart's default repository. containerd needs a host in the name, and `localhost` cannot be
/// pulled from a stranger's registry.
const REPOSITORY: &str = "localhost/nearside";

pub fn write(roots: &[(Arch, PathBuf)], archive: &Path) -> anyhow::Result<()> {
    let layout = tempfile::tempdir()?;
    let blobs = Blobs(layout.path().join("blobs/sha256"));
    fs::create_dir_all(&blobs.0)?;
    let manifests = roots.iter().map(|(arch, root)| add_manifest(&blobs, *arch, root));
    let mut image = blobs.add_json("index", &index(manifests.collect::<Result<_, _>>()?))?;
    image["annotations"] = json!({
        "io.containerd.image.name": format!("{REPOSITORY}:{VERSION}"),
        "org.opencontainers.image.ref.name": VERSION,
    });
    fs::write(layout.path().join("index.json"), index(vec![image]).to_string())?;
    fs::write(layout.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    tar::pack(layout.path(), archive)
}

fn add_manifest(blobs: &Blobs, arch: Arch, root: &Path) -> anyhow::Result<Value> {
    // The configuration names the layer by its digest before compression.
    tar::pack(root, &blobs.draft())?;
    let content = format!("sha256:{}", sha256(&blobs.draft())?);
    tar::pack_compressed(root, &blobs.draft())?;
    let layer = blobs.add_draft("layer.v1.tar+gzip")?;
    let platform = match arch {
        Arch::Armv7 => json!({ "architecture": "arm", "variant": "v7", "os": "linux" }),
        _ => json!({ "architecture": arch.name(), "os": "linux" }),
    };
    let mut config = platform.clone();
    config["config"] = json!({
        "Env": [format!("PATH={PATH}")],
        "Entrypoint": ["nearside"],
        "Cmd": ["run"],
        "Labels": {
            "org.opencontainers.image.title": "nearside",
            "org.opencontainers.image.version": VERSION,
        },
    });
    config["rootfs"] = json!({ "type": "layers", "diff_ids": [content] });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media_type("manifest.v1+json"),
        "config": blobs.add_json("config", &config)?,
        "layers": [layer],
    });
    let mut descriptor = blobs.add_json("manifest", &manifest)?;
    descriptor["platform"] = platform;
    Ok(descriptor)
}

fn index(manifests: Vec<Value>) -> Value {
    json!({ "schemaVersion": 2, "mediaType": media_type("index.v1+json"), "manifests": manifests })
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

/// A folder of files that are named by their digests. Adding a file returns its OCI descriptor.
struct Blobs(PathBuf);

impl Blobs {
    fn draft(&self) -> PathBuf {
        self.0.join("draft")
    }

    fn add_draft(&self, kind: &str) -> anyhow::Result<Value> {
        let (digest, size) = (sha256(&self.draft())?, fs::metadata(self.draft())?.len());
        fs::rename(self.draft(), self.0.join(&digest))?;
        let digest = format!("sha256:{digest}");
        Ok(json!({ "mediaType": media_type(kind), "digest": digest, "size": size }))
    }

    fn add_json(&self, kind: &str, content: &Value) -> anyhow::Result<Value> {
        fs::write(self.draft(), content.to_string())?;
        self.add_draft(&format!("{kind}.v1+json"))
    }
}

fn sha256(file: &Path) -> anyhow::Result<String> {
    Ok(command("sha256sum").stdin(fs::File::open(file)?).read()?.chars().take(64).collect())
}
