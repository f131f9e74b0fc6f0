//! A sandbox image made from this machine's busybox, as the VM has no registry.

use std::{fs, path::PathBuf, process::Command};

use serde_json::json;

use crate::{output, sandbox::path};

pub const NAME: &str = "lab.test/pause:1";

/// An archive as `docker save` writes it.
pub fn build() -> PathBuf {
    let folder = path("image");
    fs::create_dir_all(&folder).unwrap();
    let run = |program, arguments: &[&str]| {
        output(Command::new(program).args(arguments).current_dir(&folder))
    };
    // With its libraries, if it is not the static build.
    let files = run(
        "sh",
        &["-c", r#"file=$(command -v busybox) && echo "$file" && { ldd "$file" || :; }"#],
    );
    let files: Vec<_> = files.split_whitespace().filter(|word| word.starts_with('/')).collect();
    run("tar", &[&["--dereference", "-cf", "layer.tar"], &files[..]].concat());
    let digest = run("sha256sum", &["layer.tar"]);
    let config = json!({
        "architecture": "amd64", "os": "linux",
        "config": { "Entrypoint": [files[0], "sleep", "1d"] },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])] },
    });
    let manifest =
        json!([{ "Config": "config.json", "RepoTags": [NAME], "Layers": ["layer.tar"] }]);
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("manifest.json"), manifest.to_string()).unwrap();
    run("tar", &["-cf", "image.tar", "manifest.json", "config.json", "layer.tar"]);
    folder.join("image.tar")
}
