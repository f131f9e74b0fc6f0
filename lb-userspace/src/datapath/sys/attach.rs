//! The `bpf` commands that attach programs, and that tell what is attached.
//!
//! aya is not used for this, because it chooses how to attach by the kernel's version string. It
//! misreads that string on Raspberry Pi OS, whose package version starts with the epoch `1:`.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{BPF_F_ALLOW_MULTI, BPF_F_BEFORE, bpf_attach_type, bpf_cmd};

use super::bpf;

/// The most programs that the kernel allows on one hook, of a cgroup or of TCX.
const MAX_PROGRAMS: usize = 64;

/// A place at which programs can be attached.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Cgroup(BorrowedFd<'a>, bpf_attach_type),
    /// One direction of the device with this interface index.
    Tcx(u32, bpf_attach_type),
}

/// The programs at a [`Target`], without those that a cgroup inherits.
pub struct Attached {
    pub program_ids: Vec<u32>,
    /// The link of each program. The kernel reports these only for TCX.
    pub link_ids: Vec<u32>,
    /// Whether a program has a cgroup's hook to itself, so that no link can be added.
    pub is_exclusive: bool,
}

impl Target<'_> {
    fn words(self) -> [u32; 2] {
        match self {
            Self::Cgroup(cgroup, kind) => [number(cgroup), kind as u32],
            Self::Tcx(index, kind) => [index, kind as u32],
        }
    }

    pub fn query(self) -> io::Result<Attached> {
        /// The whole attribute is given, because newer kernels write `revision` even if the given
        /// size leaves that field out.
        #[derive(Default)]
        #[repr(C)]
        struct Attribute {
            target: [u32; 2],
            query_flags: u32,
            attach_flags: u32,
            program_ids: u64,
            count: u32,
            padding: u32,
            program_flags: u64,
            link_ids: u64,
            link_flags: u64,
            revision: u64,
        }
        let is_tcx = matches!(self, Self::Tcx(..));
        let (mut programs, mut links) = ([0_u32; MAX_PROGRAMS], [0_u32; MAX_PROGRAMS]);
        let mut attribute = Attribute {
            target: self.words(),
            program_ids: programs.as_mut_ptr() as u64,
            count: MAX_PROGRAMS as u32,
            link_ids: if is_tcx { links.as_mut_ptr() as u64 } else { 0 },
            ..Attribute::default()
        };
        // SAFETY: the kernel writes at most `count` ids to each array.
        unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut attribute) }?;
        let count = MAX_PROGRAMS.min(attribute.count as usize);
        Ok(Attached {
            program_ids: programs[..count].into(),
            link_ids: links[..count].into(),
            is_exclusive: !is_tcx && count > 0 && attribute.attach_flags & BPF_F_ALLOW_MULTI == 0,
        })
    }

    /// Detaches a program that was attached without a link.
    pub fn detach(self, program: BorrowedFd) -> io::Result<()> {
        let [target, kind] = self.words();
        // SAFETY: the attribute holds no pointer.
        unsafe { bpf(bpf_cmd::BPF_PROG_DETACH, &mut [target, number(program), kind]) }.map(drop)
    }
}

/// A link keeps its program attached for as long as the link is open or pinned.
pub struct Link(OwnedFd);

#[derive(Clone, Copy, PartialEq)]
pub struct LinkInfo {
    pub program_id: u32,
    /// For a cgroup's link, this is zero once the link is detached or the cgroup is gone.
    pub cgroup_id: u64,
}

impl Link {
    /// Attaches a program beside other tools' programs. On a device it runs before them.
    pub fn create(program: BorrowedFd, target: Target) -> io::Result<Self> {
        let flags = if matches!(target, Target::Tcx(..)) { BPF_F_BEFORE } else { 0 };
        let [target, kind] = target.words();
        // SAFETY: the attribute holds no pointer, and the command returns a descriptor.
        unsafe { open(bpf_cmd::BPF_LINK_CREATE, &mut [number(program), target, kind, flags]) }
            .map(Self)
    }

    pub fn open(pin: &Path) -> io::Result<Self> {
        let path = CString::new(pin.as_os_str().as_bytes())?;
        // SAFETY: the attribute holds a pointer to the path, which outlives the call, and zero
        // flags. The command returns a descriptor.
        unsafe { open(bpf_cmd::BPF_OBJ_GET, &mut [path.as_ptr() as u64, 0]) }.map(Self)
    }

    pub fn with_id(id: u32) -> io::Result<Self> {
        open_by_id(bpf_cmd::BPF_LINK_GET_FD_BY_ID, id).map(Self)
    }

    pub fn pin(&self, pin: &Path) -> io::Result<()> {
        #[repr(C)]
        struct Attribute {
            path: u64,
            fd: u32,
            flags: u32,
        }
        let path = CString::new(pin.as_os_str().as_bytes())?;
        let mut attribute = Attribute { path: path.as_ptr() as u64, fd: number(&self.0), flags: 0 };
        // SAFETY: the path outlives the call.
        unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut attribute) }.map(drop)
    }

    pub fn info(&self) -> io::Result<LinkInfo> {
        /// The start of `bpf_link_info`.
        #[derive(Default)]
        #[repr(C)]
        struct Info {
            type_and_id: [u32; 2],
            program_id: u32,
            padding: u32,
            cgroup_id: u64,
        }
        let mut info = Info::default();
        // SAFETY: the links that nearside makes have no pointer in this part of their information.
        unsafe { read_info(&self.0, &mut info) }?;
        Ok(LinkInfo { program_id: info.program_id, cgroup_id: info.cgroup_id })
    }

    pub fn update(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: the attribute is two open descriptors, and holds no pointer.
        unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut [number(&self.0), number(program)]) }.map(drop)
    }

    pub fn detach(&self) -> io::Result<()> {
        // SAFETY: the attribute is one open descriptor, and holds no pointer.
        unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut number(&self.0)) }.map(drop)
    }
}

pub fn open_program(id: u32) -> io::Result<OwnedFd> {
    open_by_id(bpf_cmd::BPF_PROG_GET_FD_BY_ID, id)
}

/// Returns the BTF that a program was loaded with, as it was given to the kernel.
pub fn read_btf(id: u32) -> io::Result<Vec<u8>> {
    /// The start of `bpf_btf_info`.
    #[derive(Default)]
    #[repr(C)]
    struct Info {
        bytes: u64,
        size: u32,
        id: u32,
    }
    let (btf, mut info) = (open_by_id(bpf_cmd::BPF_BTF_GET_FD_BY_ID, id)?, Info::default());
    // SAFETY: with a size of zero, the kernel only reports the size.
    unsafe { read_info(&btf, &mut info) }?;
    let mut bytes = vec![0; info.size as usize];
    info.bytes = bytes.as_mut_ptr() as u64;
    // SAFETY: the kernel writes at most `size` bytes to `bytes`.
    unsafe { read_info(&btf, &mut info) }?;
    Ok(bytes)
}

fn number(descriptor: impl AsFd) -> u32 {
    descriptor.as_fd().as_raw_fd() as u32
}

fn open_by_id(command: bpf_cmd, mut id: u32) -> io::Result<OwnedFd> {
    // SAFETY: the callers' commands take only an id, and return a descriptor.
    unsafe { open(command, &mut id) }
}

/// # Safety
/// The attribute must be valid as for [`bpf`], and the command must return a new descriptor.
unsafe fn open<T>(command: bpf_cmd, attribute: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees a valid attribute, and that the result is a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attribute)?)) }
}

/// # Safety
/// `info` must be laid out as the start of the object's information, and any pointers in it must be
/// valid.
unsafe fn read_info<T>(object: &OwnedFd, info: &mut T) -> io::Result<()> {
    #[repr(C)]
    struct Attribute {
        fd: u32,
        length: u32,
        info: u64,
    }
    let (length, info) = (size_of::<T>() as u32, std::ptr::from_mut(info) as u64);
    let mut attribute = Attribute { fd: number(object), length, info };
    // SAFETY: the kernel writes at most `length` bytes to `info`.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attribute) }.map(drop)
}
