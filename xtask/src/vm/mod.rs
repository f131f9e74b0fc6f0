//! The test VM: QEMU with no network, which sees this machine's files read-only.

mod disk;
mod initramfs;
mod kernel;

use std::{
    fs::{self, File},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{bail, ensure};
use disk::Disk;
use kernel::Image;
pub use kernel::Kernel;

use crate::{
    shell::{command, step},
    tools,
};

const COMMAND_LINE: &str = "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off";
const TIME_LIMIT: Duration = Duration::from_secs(30 * 60);

pub struct Vm {
    image: Image,
    command_line: String,
    disk: Option<Disk>,
}

impl Vm {
    pub fn prepare(kernel: Option<Kernel>) -> anyhow::Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the test VM needs an x86-64 machine");
        tools::ensure(&[tools::QEMU, tools::BUSYBOX, tools::MODPROBE])?;
        Ok(Self { image: Image::obtain(kernel)?, command_line: COMMAND_LINE.into(), disk: None })
    }

    /// Adds to the kernel's command line, as in `ipv6.disable=1`.
    pub fn with_kernel_words(mut self, words: &[&str]) -> Self {
        self.command_line.extend(words.iter().flat_map(|word| [" ", word]));
        self
    }

    /// Gives it a `/var/lib` that starts empty and is kept from one run to the next.
    pub fn with_disk(mut self) -> anyhow::Result<Self> {
        self.disk = Some(Disk::format()?);
        Ok(self.with_kernel_words(&[disk::KERNEL_WORD]))
    }

    /// Boots, runs `job` as root, and cuts the power. Fails unless the job succeeds.
    pub fn run(&self, job: &Command, interactive: bool) -> anyhow::Result<()> {
        let folder = tempfile::tempdir()?;
        let (initramfs, status) = (folder.path().join("initramfs"), folder.path().join("status"));
        let modules = if self.disk.is_some() { disk::MODULES } else { &[] };
        initramfs::write(&self.image, modules, job, &initramfs)?;

        let mut qemu = command("qemu-system-x86_64");
        let how = if has_kvm() { "with KVM" } else { "under emulation, as there is no usable KVM" };
        step(&format!("Booting Linux {} {how}", self.image.release));
        if has_kvm() {
            qemu.args(["-accel", "kvm"]);
        }
        // With two emulated processors, both have been seen to lock up as runc starts a sandbox.
        let processors = if self.disk.is_some() && !has_kvm() { "1" } else { "2" };
        qemu.args(["-accel", "tcg", "-smp", processors, "-m", "2048"])
            .args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"])
            .args(["-append", &self.command_line])
            .arg("-kernel")
            .arg(self.image.path())
            .arg("-initrd")
            .arg(&initramfs)
            .arg("-virtfs")
            .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
            // With a shell, Ctrl-C is the guest's.
            .args([
                "-chardev",
                if interactive { "stdio,id=tty,signal=off" } else { "stdio,id=tty" },
            ])
            .args(["-serial", "chardev:tty", "-serial", &format!("file:{}", status.display())]);
        qemu.args(self.disk.iter().flat_map(Disk::qemu_arguments));
        if !interactive {
            qemu.stdin(Stdio::null());
        }

        let mut qemu = qemu.spawn()?;
        let deadline = Instant::now() + TIME_LIMIT;
        while qemu.try_wait()?.is_none() {
            if !interactive && Instant::now() > deadline {
                qemu.kill()?;
                qemu.wait()?;
                bail!("the VM did not finish in {} minutes", TIME_LIMIT.as_secs() / 60);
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

/// Some VMs have the device but not the processor feature behind it.
fn has_kvm() -> bool {
    let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    processor.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
