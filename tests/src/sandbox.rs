//! The namespaces and cgroup that isolate a lab from the machine and from other labs.

use std::{
    cell::Cell,
    fs::{self, File},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{
        LazyLock, Once,
        atomic::{AtomicU32, Ordering},
    },
};

use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_change},
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{UnshareFlags, unshare_unsafe},
};

const CGROUP_PREFIX: &str = "nearside-lab-";

/// The path of the `lab` binary. It is beside the running program, or one folder up if that is a
/// test in `deps`.
pub static LAB_BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let this = std::env::current_exe().unwrap();
    let candidates = this.ancestors().skip(1).take(2).map(|folder| folder.join("lab"));
    candidates.into_iter().find(|path| path.exists()).expect("the lab binary is not built")
});

/// Returns the path of one of the lab's files. Each lab has its own `/run`, which vanishes with its
/// last process.
pub fn path(name: impl AsRef<Path>) -> PathBuf {
    Path::new("/run/lab").join(name)
}

/// Guards code that writes to `/var/lib`, changes the kernel's settings or attaches to the root
/// cgroup.
pub fn must_be_in_a_vm_with_a_disk() {
    must_be_in_a_vm_with("nearside.disk");
}

/// Panics unless the kernel's command line has this parameter, which only `cargo xtask` passes.
pub fn must_be_in_a_vm_with(parameter: &str) {
    let parameters = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(
        parameters.split_whitespace().any(|word| word == parameter),
        "this would change the machine, so it runs only in the VM that `cargo xtask test` boots"
    );
}

pub struct Sandbox {
    pub cgroup: PathBuf,
}

impl Sandbox {
    /// Moves this thread, and what it starts from now on, into new mount and network namespaces.
    pub fn enter() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        static HOOK: Once = Once::new();
        HOOK.call_once(remember_panics);
        // Resolve the path now, because in the VM's chroot a new mount namespace changes what /proc
        // reports.
        LazyLock::force(&LAB_BINARY);
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWNET);
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        for (kind, folder) in [("tmpfs", "/run".into()), ("bpf", path("bpf"))] {
            fs::create_dir_all(&folder).unwrap();
            mount(kind, &folder, kind, MountFlags::empty(), None).unwrap();
        }
        if std::env::var_os("LAB_HIDE_BTF").is_some() {
            mount("tmpfs", "/sys/kernel/btf", "tmpfs", MountFlags::empty(), None).unwrap();
        }
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();

        let root = cgroup_root();
        remove_abandoned_cgroups(&root);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let cgroup = root.join(format!("{CGROUP_PREFIX}{}-{number}", std::process::id()));
        fs::create_dir(&cgroup).unwrap();
        Self { cgroup }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        remove_cgroup(&self.cgroup);
        if let Some(message) = LAST_PANIC.take() {
            eprintln!("--- the failure again, after the logs\n{message}");
        }
    }
}

thread_local! {
    static LAST_PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// Records each panic's message to print it again last, because a failed scenario's logs can push
/// it out of the output that CI keeps.
fn remember_panics() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        LAST_PANIC.set(Some(panic.to_string()));
        usual(panic);
    }));
}

pub fn new_network() -> OwnedFd {
    let create = || {
        unshare(UnshareFlags::NEWNET);
        current_network()
    };
    std::thread::spawn(create).join().unwrap()
}

pub fn current_network() -> OwnedFd {
    File::open("/proc/thread-self/ns/net").unwrap().into()
}

#[expect(unsafe_code, reason = "unsharing the descriptor table would be unsound")]
fn unshare(flags: UnshareFlags) {
    // SAFETY: callers unshare namespaces only, never the descriptor table.
    unsafe { unshare_unsafe(flags) }.expect("the lab needs root; run it with `cargo xtask`");
}

fn cgroup_root() -> PathBuf {
    let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
    let mut mounts = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    mounts.find(|fields| fields[2] == "cgroup2").expect("the lab needs cgroup v2")[1].into()
}

/// Removes the empty cgroups of labs that were killed, which are all that such a lab leaves behind.
fn remove_abandoned_cgroups(root: &Path) {
    for entry in fs::read_dir(root).unwrap().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|n| n.strip_prefix(CGROUP_PREFIX)?.split('-').next());
        if owner.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
            remove_cgroup(&entry.path());
        }
    }
}

fn remove_cgroup(cgroup: &Path) {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir()).for_each(|p| remove_cgroup(&p));
    let _ = fs::remove_dir(cgroup);
}
