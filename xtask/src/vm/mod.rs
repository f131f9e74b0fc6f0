//! The test VM: QEMU with no network, which sees this machine's files read-only.

mod apt;
mod disk;
mod initramfs;
mod kernel;
mod modules;
mod userland;

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use disk::Disk;
use kernel::Image;
pub use kernel::Kernel;

use crate::{
    arch::Arch,
    shell::{command, find, step},
    tools,
};

/// The parameter `nearside.vm` tells the lab that it is in the VM.
const COMMAND_LINE: &str = "quiet loglevel=3 panic=-1 mitigations=off nearside.vm";
/// The `virt` board for ARM has only one serial port of its own.
const SECOND_SERIAL_PORT: &str = "pci-serial,chardev=status";
/// Under emulation, the core scenarios take about half an hour. A longer run needs `--shard`.
const TIMEOUT: Duration = Duration::from_secs(60 * 60);

pub struct Vm {
    arch: Arch,
    image: Image,
    busybox: PathBuf,
    command_line: String,
    modules: Vec<&'static str>,
    megabytes: u32,
    disk: Option<Disk>,
}

impl Vm {
    pub fn prepare(kernel: Option<Kernel>) -> anyhow::Result<Self> {
        Self::prepare_for(Arch::Amd64, kernel)
    }

    pub fn prepare_for(arch: Arch, kernel: Option<Kernel>) -> anyhow::Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the test VM needs an x86-64 machine");
        tools::ensure(&[tools::BUSYBOX, tools::MODPROBE])?;
        // The kernel passes the parameters that it does not know to `init.sh`, as environment
        // variables.
        let (busybox, parameters) = match arch {
            Arch::Amd64 => {
                tools::ensure(&[tools::QEMU])?;
                let busybox = find("busybox").context("busybox is not on PATH")?;
                (busybox, "console=ttyS0 SHELL_TTY=ttyS0 STATUS_TTY=ttyS1".into())
            }
            Arch::Arm64 | Arch::Armv7 => {
                tools::ensure(&[tools::QEMU_ARM])?;
                let usr = userland::obtain(arch)?;
                let ttys = "console=ttyAMA0 SHELL_TTY=ttyAMA0 STATUS_TTY=ttyS0";
                (usr.join("bin/busybox"), format!("{ttys} OTHER_USR=\"{}\"", usr.display()))
            }
        };
        Ok(Self {
            arch,
            image: Image::obtain(kernel, arch)?,
            busybox,
            command_line: format!("{COMMAND_LINE} {parameters}"),
            modules: Vec::new(),
            megabytes: 2048,
            disk: None,
        })
    }

    /// Adds parameters such as `ipv6.disable=1` to the kernel's command line.
    pub fn with_kernel_parameters(mut self, parameters: &[&str]) -> Self {
        self.command_line.extend(parameters.iter().flat_map(|parameter| [" ", parameter]));
        self
    }

    /// Gives the VM a `/var/lib` that starts empty and is kept from one boot to the next.
    pub fn with_disk(mut self) -> anyhow::Result<Self> {
        self.disk = Some(Disk::format()?);
        self.modules.extend(disk::MODULES);
        Ok(self.with_kernel_parameters(&[disk::KERNEL_PARAMETER]))
    }

    /// Gives the VM the modules and the memory that a control plane and a kubelet need.
    pub fn for_a_cluster(mut self) -> Self {
        self.modules.extend(modules::FOR_A_CLUSTER);
        Self { megabytes: 6144, ..self }
    }

    /// Boots, runs `job` as root, and cuts the power. Fails unless the job succeeds.
    pub fn run(&self, job: &Command, interactive: bool) -> anyhow::Result<()> {
        let folder = tempfile::tempdir()?;
        let (initramfs, status) = (folder.path().join("initramfs"), folder.path().join("status"));
        initramfs::write(&self.image, &self.busybox, &self.modules, job, &initramfs)?;

        let mut qemu = command(format!("qemu-system-{}", self.arch.processor()));
        let has_kvm = self.arch.is_native() && has_kvm();
        let how = if has_kvm { "with KVM" } else { "under emulation, as there is no usable KVM" };
        step(&format!("Booting Linux {} {how}", self.image.release));
        if has_kvm {
            qemu.args(["-accel", "kvm"]);
        }
        // Two emulated processors can lock up when runc starts a sandbox.
        let processors = if self.disk.is_some() && !has_kvm { "1" } else { "2" };
        qemu.args(["-accel", "tcg", "-smp", processors, "-m", &self.megabytes.to_string()])
            .args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"])
            .args(["-append", &self.command_line])
            .arg("-kernel")
            .arg(self.image.path())
            .arg("-initrd")
            .arg(&initramfs)
            .arg("-virtfs")
            .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
            // With a shell, Ctrl-C goes to the guest instead of ending QEMU.
            .args([
                "-chardev",
                if interactive { "stdio,id=tty,signal=off" } else { "stdio,id=tty" },
            ])
            .args(["-serial", "chardev:tty", "-chardev"])
            .arg(format!("file,id=status,path={}", status.display()));
        qemu.args::<&[&str], _>(match self.arch {
            Arch::Amd64 => &["-serial", "chardev:status"],
            // This is a Raspberry Pi 4's processor.
            Arch::Arm64 => &["-M", "virt", "-cpu", "cortex-a72", "-device", SECOND_SERIAL_PORT],
            // This is a Raspberry Pi 2's processor. Its kernel cannot reach devices above 4 GiB.
            Arch::Armv7 => {
                &["-M", "virt,highmem=off", "-cpu", "cortex-a7", "-device", SECOND_SERIAL_PORT]
            }
        });
        qemu.args(self.disk.iter().flat_map(Disk::qemu_arguments));
        if !interactive {
            qemu.stdin(Stdio::null());
        }

        let mut qemu = qemu.spawn()?;
        let deadline = Instant::now() + TIMEOUT;
        while qemu.try_wait()?.is_none() {
            if !interactive && Instant::now() > deadline {
                qemu.kill()?;
                qemu.wait()?;
                bail!("the VM did not finish in {} minutes", TIMEOUT.as_secs() / 60);
            }
            thread::sleep(Duration::from_millis(100));
        }
        match fs::read_to_string(status).unwrap_or_default().trim() {
            "0" => Ok(()),
            "" => bail!("the VM stopped before its job did"),
            code => bail!("the job in the VM failed with status {code}"),
        }
    }
}

/// Checks the CPU flags as well as `/dev/kvm`, because some VMs have the device without the
/// feature.
fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
