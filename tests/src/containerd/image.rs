//! Builds container images from this machine's programs, because the VM has no registry.

use std::{fs, path::PathBuf, process::Command};

use serde_json::json;

use crate::{output, sandbox::path};

/// The image for sandboxes, and for pods that need a shell.
pub const BUSYBOX: &str = "lab.test/busybox:1";

/// Builds an archive in the format of `docker save`. Its entrypoint works only if busybox is among
/// `programs`.
pub fn build(name: &str, programs: &[&str]) -> PathBuf {
    let folder = path("image");
    fs::create_dir_all(&folder).unwrap();
    let run = |program, arguments: &[&str]| {
        output(Command::new(program).args(arguments).current_dir(&folder))
    };
    // This script lists each program's file, and its libraries if the program is dynamically
    // linked.
    let list =
        r#"for name; do file=$(command -v "$name") || exit; echo "$file"; ldd "$file"; done; :"#;
    let files = run("sh", &[&["-c", list, "sh"], programs].concat());
    let files: Vec<_> = files.split_whitespace().filter(|word| word.starts_with('/')).collect();
    run(
        "tar",
        &[&["--dereference", "--hard-dereference", "-cf", "layer.tar"], &files[..]].concat(),
    );
    let digest = run("sha256sum", &["layer.tar"]);
    let config = json!({
        "architecture": "amd64", "os": "linux",
        "config": {
            "Entrypoint": ["busybox", "sleep", "1d"],
            "Env": [format!("PATH={}", std::env::var("PATH").unwrap())],
        },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])] },
    });
    let manifest =
        json!([{ "Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"] }]);
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("manifest.json"), manifest.to_string()).unwrap();
    run("tar", &["-cf", "image.tar", "manifest.json", "config.json", "layer.tar"]);
    folder.join("image.tar")
}
