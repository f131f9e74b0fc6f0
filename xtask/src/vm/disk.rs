//! A disk that outlasts a boot, for what a node keeps in `/var/lib`.

use tempfile::NamedTempFile;

use crate::{
    shell::{Run, command},
    tools,
};

/// This kernel parameter tells `init.sh` to mount the disk, and tells the lab that it may run
/// containerd.
pub const KERNEL_PARAMETER: &str = "nearside.disk";
/// overlayfs is included because containerd stacks its images on the disk with it.
pub const MODULES: &[&str] = &["virtio_blk", "ext4", "overlay"];
const SIZE: u64 = 2 << 30;

pub struct Disk(NamedTempFile);

impl Disk {
    pub fn format() -> anyhow::Result<Self> {
        tools::ensure(&[tools::MKFS_EXT4])?;
        let file = NamedTempFile::new()?;
        file.as_file().set_len(SIZE)?;
        command("mkfs.ext4").arg("-q").arg(file.path()).run()?;
        Ok(Self(file))
    }

    pub fn qemu_arguments(&self) -> [String; 2] {
        // Only the guest loses power, so this machine need not flush.
        let options = "if=virtio,format=raw,cache=unsafe";
        ["-drive".into(), format!("{options},file={}", self.0.path().display())]
    }
}
