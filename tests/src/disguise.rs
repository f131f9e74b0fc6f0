//! Makes the kernel look like a different one to this thread and to the processes that it starts.
//!
//! A seccomp filter passes one system call to a thread that answers in the kernel's place. That
//! works for statically linked programs too. A thread can have only one such filter.
#![expect(unsafe_code, reason = "seccomp's raw system calls")]

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::FileExt,
    },
    path::Path,
    sync::mpsc,
    thread,
};

use rustix::event::{PollFd, PollFlags, poll};

use crate::bpf::{LINK_CREATE, TcHook};

/// Gives `uname` the strings of Raspberry Pi OS. Call it only inside a site.
pub fn pretend_to_be_raspberry_pi_os() {
    /// The size of each field of `utsname`.
    const FIELD: usize = 65;
    let release = "6.12.47+rpt-rpi-v8";
    let version = "#1 SMP PREEMPT Debian 1:6.12.47-1+rpt1 (2025-09-16)";
    let fields = ["Linux", "raspberrypi", release, version, "aarch64", "(none)"];
    let answer = fields.map(|field| format!("{field:\0<FIELD$}")).concat();
    // Only Ubuntu has this file, which programs read in preference to `uname`.
    if Path::new("/proc/version_signature").exists() {
        rustix::mount::mount_bind("/dev/null", "/proc/version_signature").unwrap();
    }
    intercept(libc::SYS_uname, None, move |memory, arguments| {
        memory.write_all_at(answer.as_bytes(), arguments[0]).ok().map(|()| 0)
    });
}

/// Refuses TCX links as a kernel before Linux 6.6 does.
pub fn pretend_to_lack_tcx() {
    intercept(libc::SYS_bpf, Some(LINK_CREATE), |memory, arguments| {
        let mut attach_type = [0; 4];
        memory.read_exact_at(&mut attach_type, arguments[1] + 8).ok()?;
        let of_tcx = [TcHook::Ingress, TcHook::Egress].map(|hook| hook as u32);
        of_tcx.contains(&u32::from_ne_bytes(attach_type)).then_some(libc::EINVAL)
    });
}

/// Refuses the `bpf` system call as a kernel without `CONFIG_BPF_SYSCALL` does.
pub fn pretend_to_lack_bpf() {
    intercept(libc::SYS_bpf, None, |_, _| Some(libc::ENOSYS));
}

/// `answer` gets the caller's memory and the arguments. It returns the error number, which is zero
/// for success, or `None` to let the kernel run the call.
fn intercept(
    call: libc::c_long,
    first_argument: Option<u32>,
    answer: impl Fn(&File, [u64; 6]) -> Option<i32> + Send + 'static,
) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    // The thread starts first, so that it is outside the filter and ends with the filter's last
    // user.
    let (sender, listener) = mpsc::channel();
    thread::spawn(move || serve(&listener.recv().unwrap(), answer));
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, args) as u32, 0),
        step(BPF_JMP | BPF_JEQ, first_argument.unwrap_or(0), first_argument.is_some().into()),
        step(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program outlives the call, which returns a new descriptor.
    let listener = unsafe {
        let number = libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program);
        assert!(number >= 0, "cannot install a seccomp filter: {}", io::Error::last_os_error());
        OwnedFd::from_raw_fd(number as i32)
    };
    sender.send(listener).unwrap();
}

fn serve(listener: &OwnedFd, answer: impl Fn(&File, [u64; 6]) -> Option<i32>) {
    loop {
        let mut waits = [PollFd::new(listener, PollFlags::IN)];
        if poll(&mut waits, None).is_err() {
            continue;
        }
        if waits[0].revents().contains(PollFlags::HUP) {
            return;
        }
        // SAFETY: zeros are a valid notification, and the kernel writes one to it.
        let request = unsafe {
            let mut request: libc::seccomp_notif = std::mem::zeroed();
            let command = libc::SECCOMP_IOCTL_NOTIF_RECV;
            (libc::ioctl(listener.as_raw_fd(), command, &raw mut request) == 0).then_some(request)
        };
        // The caller may be killed at any point, which makes each of these steps fail.
        let Some(libc::seccomp_notif { id, pid, data, .. }) = request else { continue };
        let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"));
        let (error, flags) = match memory.ok().and_then(|memory| answer(&memory, data.args)) {
            Some(error) => (-error, 0),
            None => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        };
        let mut response = libc::seccomp_notif_resp { id, val: 0, error, flags };
        // SAFETY: the kernel reads one response.
        unsafe {
            libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut response)
        };
    }
}
