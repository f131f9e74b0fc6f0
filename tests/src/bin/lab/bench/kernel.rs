//! Reads the kernel's statistics about an agent's BPF maps and programs.

use std::{
    collections::BTreeMap,
    fs,
    os::fd::{FromRawFd, OwnedFd},
    process::Command,
};

use nearside_lab::{Process, output};
use serde_json::Value;

use super::contender::number_after;

pub struct Program {
    pub verified_instructions: f64,
    pub runs: f64,
    pub nanoseconds: f64,
}

/// Returns the kernel memory of all of the agent's maps with their current entries, in MiB.
pub fn map_memory(agent: &Process) -> f64 {
    let maps = descriptions(agent, "map_id:");
    maps.values().map(|map| number_after(map, "memlock:")).sum::<f64>() / f64::from(1 << 20)
}

/// Returns the statistics of the agent's programs by name.
pub fn programs(agent: &Process) -> BTreeMap<String, Program> {
    let describe = |(id, text): (u32, String)| {
        let shown =
            output(Command::new("bpftool").args(["-j", "prog", "show", "id", &id.to_string()]));
        let name = serde_json::from_str::<Value>(&shown).unwrap()["name"].as_str().unwrap().into();
        let [verified_instructions, runs, nanoseconds] =
            ["verified_insns:", "run_cnt:", "run_time_ns:"].map(|field| number_after(&text, field));
        (name, Program { verified_instructions, runs, nanoseconds })
    };
    descriptions(agent, "prog_id:").into_iter().map(describe).collect()
}

/// Returns the fdinfo text of each descriptor of the process that has the field `id`, keyed by that
/// field.
fn descriptions(process: &Process, id: &str) -> BTreeMap<u32, String> {
    let files = fs::read_dir(format!("/proc/{}/fdinfo", process.pid())).unwrap().flatten();
    let texts = files.filter_map(|file| fs::read_to_string(file.path()).ok());
    let texts = texts.filter(|text| text.contains(id) && !text.contains("link_id:"));
    texts.map(|text| (number_after(&text, id) as u32, text)).collect()
}

/// The kernel times every program's runs until the result is dropped.
#[expect(unsafe_code, reason = "no library here has this system call")]
pub fn time_programs() -> OwnedFd {
    const BPF_ENABLE_STATS: libc::c_int = 32;
    let run_time = 0_u32;
    // SAFETY: the attribute is one integer. The result is a new descriptor that nothing else owns.
    unsafe {
        let fd =
            libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &raw const run_time, size_of::<u32>());
        assert!(fd >= 0, "cannot time programs: {}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(fd as i32)
    }
}
