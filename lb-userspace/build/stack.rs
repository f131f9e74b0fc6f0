//! Works out how much stack each kernel program needs, as the verifier of Linux 5.10 counts it.
//!
//! That verifier rounds each function's frame up to 32 bytes, and adds up the frames of the deepest
//! chain of calls (`check_max_stack_depth`). Later kernels are more lenient, so a program could
//! pass every test on a new kernel and still fail to load on 5.10.

use std::{
    collections::{BTreeMap, BTreeSet},
    error::Error,
};

use aya_obj::{
    Object,
    generated::{BPF_PSEUDO_CALL, bpf_insn},
};

const FRAME_POINTER: u8 = 10;
const FRAME_UNIT: u32 = 32;
const CALL: u8 = 0x85;
const MOVE_REGISTER: u8 = 0xbf;
const ADD_CONSTANT: u8 = 0x07;
/// These are instruction classes, which are the low three bits of an opcode.
const LOAD: u8 = 1;
const STORE_CONSTANT: u8 = 2;
const STORE: u8 = 3;

/// Returns, for each program, the frame sizes in bytes along its deepest chain of calls, outermost
/// first.
pub fn deepest_chains(object: &[u8]) -> Result<BTreeMap<String, Vec<u32>>, Box<dyn Error>> {
    let mut object = Object::parse(object)?;
    let sections = object.functions.keys().map(|&(section, _)| section).collect();
    object.relocate_calls(&sections)?;
    let chains = object.programs.iter().map(|(name, program)| {
        let code = &object.functions[&program.function_key()].instructions;
        let starts = (0..code.len()).filter_map(|index| callee(code, index)).collect();
        (name.clone(), deepest_chain(code, &starts, 0))
    });
    Ok(chains.collect())
}

fn deepest_chain(code: &[bpf_insn], starts: &BTreeSet<usize>, start: usize) -> Vec<u32> {
    let end = starts.range(start + 1..).next().copied().unwrap_or(code.len());
    let callees = BTreeSet::from_iter((start..end).filter_map(|index| callee(code, index)));
    let chains = callees.into_iter().map(|callee| deepest_chain(code, starts, callee));
    let mut chain = chains.max_by_key(|chain| chain.iter().sum::<u32>()).unwrap_or_default();
    chain.insert(0, frame(&code[start..end]).max(1).next_multiple_of(FRAME_UNIT));
    chain
}

fn callee(code: &[bpf_insn], index: usize) -> Option<usize> {
    let call = &code[index];
    let is_call = call.code == CALL && u32::from(call.src_reg()) == BPF_PSEUDO_CALL;
    index.checked_add_signed(call.imm as isize + 1).filter(|_| is_call)
}

/// Returns the size of a function's frame, which is given by the lowest stack address that the
/// function accesses or points at.
fn frame(function: &[bpf_insn]) -> u32 {
    let mut is_frame_pointer = [false; 16];
    is_frame_pointer[usize::from(FRAME_POINTER)] = true;
    let offsets = function.iter().map(|instruction| {
        let (to, from) = (usize::from(instruction.dst_reg()), usize::from(instruction.src_reg()));
        let offset = match (instruction.code, instruction.code & 7) {
            (ADD_CONSTANT, _) if is_frame_pointer[to] => instruction.imm,
            (_, LOAD) if is_frame_pointer[from] => instruction.off.into(),
            (_, STORE | STORE_CONSTANT) if is_frame_pointer[to] => return instruction.off.into(),
            _ => 0,
        };
        if to != usize::from(FRAME_POINTER) {
            is_frame_pointer[to] = instruction.code == MOVE_REGISTER && is_frame_pointer[from];
        }
        offset
    });
    offsets.min().unwrap_or(0).min(0).unsigned_abs()
}
