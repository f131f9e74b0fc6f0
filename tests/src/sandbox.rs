//! What keeps a lab apart from the machine, and from other labs.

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

/// A test binary lies in `deps`, one folder below the lab's own.
pub static LAB_BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let this = std::env::current_exe().unwrap();
    let candidates = this.ancestors().skip(1).take(2).map(|folder| folder.join("lab"));
    candidates.into_iter().find(|path| path.exists()).expect("the lab binary is not built")
});

/// The lab's files. Each lab has its own `/run`, which vanishes with its last process.
pub fn path(name: impl AsRef<Path>) -> PathBuf {
    Path::new("/run/lab").join(name)
}

/// For what writes to `/var/lib`, changes the kernel's settings or hooks the root cgroup.
pub fn must_be_in_a_vm_with_a_disk() {
    must_be_in_a_vm_with("nearside.disk");
}

/// Panics unless the kernel was booted with a word that only `cargo xtask` gives it.
pub fn must_be_in_a_vm_with(kernel_word: &str) {
    let kernel_words = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(
        kernel_words.split_whitespace().any(|word| word == kernel_word),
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
        // In the VM's chroot, a new mount namespace changes what /proc says our path is.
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

/// The logs of a failed scenario can push its message out of the part of the output that CI keeps.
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

/// A lab that was killed leaves empty cgroups, and nothing else.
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
