//! Helpers for running other programs and reporting their failures.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};

/// An error message shows at most this much of the command that failed.
const MAX_SHOWN_CHARACTERS: usize = 400;

pub fn step(what: &str) {
    eprintln!("\n==> {what}");
}

pub fn workspace() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_else(|| workspace().join("target"))
}

/// Returns the folder for downloads, which is outside the checkout so that every clone shares it.
pub fn cache() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .map_or_else(|| home().join(".cache"), PathBuf::from)
        .join("nearside")
}

pub fn conda_prefix() -> PathBuf {
    cache().join("conda")
}

pub fn cargo_home() -> PathBuf {
    env::var_os("CARGO_HOME").map_or_else(|| home().join(".cargo"), PathBuf::from)
}

/// Creates the folder, removing anything that it held.
pub fn empty_folder(folder: PathBuf) -> anyhow::Result<PathBuf> {
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Returns the folders of `PATH`, followed by those that tools are installed into.
fn search_path() -> Vec<PathBuf> {
    let installed = [cargo_home(), conda_prefix(), cache()].map(|prefix| prefix.join("bin"));
    let more = ["/usr/sbin".into(), "/sbin".into()].into_iter().chain(installed);
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).chain(more).collect()
}

pub fn find(program: &str) -> Option<PathBuf> {
    search_path().into_iter().map(|folder| folder.join(program)).find(|path| path.is_file())
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .current_dir(workspace())
        .env("PATH", env::join_paths(search_path()).unwrap_or_default());
    // `cargo run` sets these variables to describe xtask. ring's build script watches them, so a
    // cargo that inherited them would rebuild ring and its dependents after every plain
    // `cargo build`.
    for (name, _) in env::vars_os() {
        let starts_with = |start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
        if starts_with("CARGO_PKG_") || starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// Returns a cargo command whose builds all share one build of the kernel programs, whatever their
/// profile.
pub fn cargo() -> Command {
    let mut cargo = command("cargo");
    cargo.env("EBPF_TARGET_DIR", workspace().join("target/kernel-programs"));
    cargo
}

/// Returns the command as arguments for `env`, which carries its variables through `sudo` or into
/// the VM.
pub fn words(command: &Command) -> Vec<OsString> {
    let assignments =
        command.get_envs().filter_map(|(key, value)| Some([key, value?].join("=".as_ref())));
    let call = [command.get_program()].into_iter().chain(command.get_args());
    assignments.chain(call.map(OsString::from)).collect()
}

pub fn as_root(inner: &Command) -> anyhow::Result<Command> {
    let mut outer = command("env");
    if !rustix::process::geteuid().is_root() {
        let program = inner.get_program().display();
        ensure!(find("sudo").is_some(), "{program} needs root, and there is no sudo");
        eprintln!("{program} needs root, so this uses sudo");
        outer = command("sudo");
        // sudo would drop the variables that the user has set for the lab.
        let for_the_lab =
            env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"LAB_"));
        outer.arg("env").args(for_the_lab.map(|(name, value)| [name, value].join("=".as_ref())));
    }
    outer.args(words(inner));
    Ok(outer)
}

pub trait Run {
    /// Runs the command with its output shown, and fails if the command fails.
    fn run(&mut self) -> anyhow::Result<()>;
    /// Like `run`, but captures and returns the standard output.
    fn read(&mut self) -> anyhow::Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> anyhow::Result<()> {
        finish(self.stdout(Stdio::inherit())).map(drop)
    }

    fn read(&mut self) -> anyhow::Result<String> {
        finish(self.stdout(Stdio::piped()))
    }
}

fn finish(command: &mut Command) -> anyhow::Result<String> {
    let call = [command.get_program()].into_iter().chain(command.get_args());
    let shown = call.map(OsStr::to_string_lossy).filter(|word| !word.starts_with("PATH="));
    let mut shown = shown.collect::<Vec<_>>().join(" ");
    // Hundreds of scenario names would push the failure itself off the screen.
    if let Some((end, _)) = shown.char_indices().nth(MAX_SHOWN_CHARACTERS) {
        shown.replace_range(end.., " …");
    }
    let child = command.spawn().with_context(|| format!("cannot start `{shown}`"))?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "`{shown}` failed: {}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
