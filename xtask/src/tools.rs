//! Finds the programs that the tasks need on `PATH`, or installs them with apt or micromamba.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Once,
};

use anyhow::{Context, ensure};

use crate::shell::{Run, as_root, cache, command, conda_prefix, find, step};

#[derive(Clone, Copy)]
pub struct Tool {
    pub program: &'static str,
    debian: Option<&'static str>,
    conda: Option<&'static str>,
}

const fn debian(program: &'static str, package: &'static str) -> Tool {
    Tool { program, debian: Some(package), conda: None }
}

const fn conda(program: &'static str, package: &'static str) -> Tool {
    Tool { program, debian: None, conda: Some(package) }
}

pub const ACTIONLINT: Tool = conda("actionlint", "actionlint");
pub const BIOME: Tool = conda("biome", "biome=2.4.10");
pub const BPFTOOL: Tool = debian("bpftool", "bpftool");
pub const BUSYBOX: Tool = debian("busybox", "busybox-static");
pub const CARGO_DENY: Tool = conda("cargo-deny", "cargo-deny=0.19.0");
pub const CC: Tool = debian("cc", "build-essential");
/// The package brings no font unless its recommendations are installed.
pub const CHROMIUM: [Tool; 2] = [
    debian("chromium", "chromium"),
    debian("/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf", "fonts-dejavu-core"),
];
pub const CNI_PLUGINS: Tool = debian("/usr/lib/cni/ptp", "containernetworking-plugins");
pub const COREDNS: Tool = conda("coredns", "coredns");
pub const CROSS_AMD64: [Tool; 2] = [
    debian("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu"),
    debian("/usr/x86_64-linux-gnu/lib/libc.a", "libc6-dev-amd64-cross"),
];
pub const CROSS_ARM64: [Tool; 2] = [
    debian("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
    debian("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
];
pub const CROSS_ARMV7: [Tool; 2] = [
    debian("arm-linux-gnueabihf-gcc", "gcc-arm-linux-gnueabihf"),
    debian("/usr/arm-linux-gnueabihf/lib/libc.a", "libc6-dev-armhf-cross"),
];
pub const CURL: Tool = debian("curl", "curl");
pub const CXX: Tool = debian("c++", "build-essential");
pub const DIG: Tool = debian("dig", "bind9-dnsutils");
pub const ETCD: Tool = conda("etcd", "etcd");
pub const ETHTOOL: Tool = debian("ethtool", "ethtool");
pub const HELM: Tool = conda("helm", "kubernetes-helm=4.2.0");
pub const IP: Tool = debian("ip", "iproute2");
pub const IPTABLES: Tool = debian("iptables", "iptables");
pub const KUBE_PROXY: Tool = conda("kube-proxy", "kubernetes-node=1.34.3");
pub const KUBE_APISERVER: Tool = conda("kube-apiserver", "kubernetes-server=1.34.3");
pub const KUBECTL: Tool = conda("kubectl", "kubernetes-client=1.34.3");
pub const KUBELET: Tool = conda("kubelet", "kubernetes-node=1.34.3");
pub const MKFS_EXT4: Tool = debian("mkfs.ext4", "e2fsprogs");
pub const MODPROBE: Tool = debian("modprobe", "kmod");
pub const MOSQUITTO: Tool = debian("mosquitto", "mosquitto");
pub const MUSL: Tool = debian("musl-gcc", "musl-tools");
pub const NFT: Tool = debian("nft", "nftables");
pub const NGINX: Tool = debian("nginx", "nginx-light");
pub const NSENTER: Tool = debian("nsenter", "util-linux");
pub const PING: Tool = debian("ping", "iputils-ping");
pub const PNGQUANT: Tool = debian("pngquant", "pngquant");
pub const QEMU: Tool = debian("qemu-system-x86_64", "qemu-system-x86");
pub const QEMU_ARM: Tool = debian("qemu-system-aarch64", "qemu-system-arm");
pub const RUNC: Tool = debian("runc", "runc");
pub const SHELLCHECK: Tool =
    Tool { conda: Some("shellcheck"), ..debian("shellcheck", "shellcheck") };
pub const SOCAT: Tool = debian("socat", "socat");
pub const TSC: Tool = conda("tsc", "typescript=5.9.3");
pub const WG: Tool = debian("wg", "wireguard-tools");
pub const ZSTD: Tool = debian("zstd", "zstd");

pub const FOR_ANY_SCENARIO: [Tool; 7] = [IP, BPFTOOL, NSENTER, ETHTOOL, SOCAT, NFT, CNI_PLUGINS];

pub fn ensure(tools: &[Tool]) -> anyhow::Result<()> {
    let missing = || tools.iter().filter(|tool| find(tool.program).is_none());
    // Packages are installed one at a time, because one that this distribution lacks would fail
    // them all.
    for package in missing().filter_map(|tool| tool.debian).filter(|_| find("apt-get").is_some()) {
        install_with_apt(package).unwrap_or_else(|error| eprintln!("warning: {error:#}"));
    }
    let packages: Vec<_> = missing().filter_map(|tool| tool.conda).collect();
    if !packages.is_empty() && find("micromamba").is_some() {
        install_with_micromamba(&conda_prefix(), &packages)
            .unwrap_or_else(|error| eprintln!("warning: {error:#}"));
    }
    let advice: String = missing().map(Tool::advice).collect();
    ensure!(advice.is_empty(), "put these programs on PATH and run this again:{advice}");
    Ok(())
}

impl Tool {
    fn advice(&self) -> String {
        let debian = self.debian.map(|package| format!("Debian's package {package}"));
        let conda = self.conda.map(|package| {
            format!("conda-forge's package {package} (installed for you if micromamba is on PATH)")
        });
        let sources: Vec<_> = debian.into_iter().chain(conda).collect();
        format!("\n  {}: {}", self.program, sources.join(", or "))
    }
}

/// Returns the folder with containerd, its shim and `ctr`. Installing the package would start a
/// service on this machine, so the package is only unpacked.
pub fn containerd() -> anyhow::Result<PathBuf> {
    if let Some(folder) = find("containerd").as_deref().and_then(Path::parent) {
        return Ok(folder.into());
    }
    let root = cache().join("containerd");
    if !root.exists() {
        unpack_with_apt("containerd", &root)
            .context("put containerd on PATH and run this again")?;
    }
    Ok(root.join("usr/bin"))
}

/// Returns the root of firewalld's files, which are only unpacked so that no service starts. Its
/// dependencies have no services, so they are installed.
pub fn firewalld() -> anyhow::Result<PathBuf> {
    ensure(&[
        debian("dbus-daemon", "dbus-daemon"),
        debian("/usr/lib/python3/dist-packages/firewall/__init__.py", "python3-firewall"),
        debian("/usr/lib/python3/dist-packages/nftables/__init__.py", "python3-nftables"),
    ])?;
    let root = cache().join("firewalld");
    if !root.exists() {
        unpack_with_apt("firewalld", &root).context("this needs Debian's package firewalld")?;
    }
    Ok(root)
}

/// Unpacks Prometheus and `promtool` from Debian's package, which would start a service if it were
/// installed.
pub fn ensure_prometheus() -> anyhow::Result<()> {
    const PROGRAMS: [&str; 2] = ["prometheus", "promtool"];
    if PROGRAMS.iter().any(|program| find(program).is_none()) {
        let (root, bin) = (cache().join("prometheus"), cache().join("bin"));
        unpack_with_apt("prometheus", &root)
            .context("put prometheus and promtool on PATH and run this again")?;
        fs::create_dir_all(&bin)?;
        for program in PROGRAMS {
            fs::rename(root.join("usr/bin").join(program), bin.join(program))?;
        }
        fs::remove_dir_all(root)?;
    }
    Ok(())
}

fn unpack_with_apt(package: &str, root: &Path) -> anyhow::Result<()> {
    step(&format!("Unpacking {package} into {}", root.display()));
    update_apt();
    fs::create_dir_all(cache())?;
    let work = tempfile::tempdir_in(cache())?;
    let mut download = command("apt-get");
    download.args(["-o", "APT::Sandbox::User=root", "download", package]);
    download.current_dir(&work).run()?;
    let archive = fs::read_dir(&work)?.next().context("apt got nothing")??.path();
    let unpacked = work.path().join("unpacked");
    command("dpkg-deb").arg("-x").arg(archive).arg(&unpacked).run()?;
    Ok(fs::rename(unpacked, root)?)
}

/// Updates apt's lists once per run. A failure is only a warning, because the other sources may be
/// enough.
pub fn update_apt() {
    static UPDATE: Once = Once::new();
    UPDATE.call_once(|| {
        let update = as_root(command("apt-get").args(["update", "-qq"]));
        update.and_then(|mut update| update.run()).unwrap_or_else(|e| eprintln!("warning: {e:#}"));
    });
}

fn install_with_apt(package: &str) -> anyhow::Result<()> {
    step(&format!("Installing {package} with apt"));
    update_apt();
    let mut install = command("apt-get");
    install.env("DEBIAN_FRONTEND", "noninteractive");
    as_root(install.args(["install", "-y", "--no-install-recommends", package]))?.run()
}

pub fn install_with_micromamba(prefix: &Path, packages: &[&str]) -> anyhow::Result<()> {
    step(&format!("Installing {} into {}", packages.join(", "), prefix.display()));
    find("micromamba").context("micromamba is not on PATH")?;
    let action = if prefix.join("conda-meta").exists() { "install" } else { "create" };
    let mut install = command("micromamba");
    install.args([action, "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    install.arg(prefix).args(packages).run()
}
