//! The fuzz targets, for the `fuzz` crate. Each lives beside the parser that it tests, in a module
//! named `fuzz` that only the feature `fuzzing` compiles.

use crate::{
    peers, snapshot,
    source::{api, cri},
};

pub struct Target {
    /// Parses one input, and returns whether it was accepted. It panics if it finds a fault.
    pub run: fn(&[u8]) -> bool,
    /// Returns valid inputs, from which the fuzzer starts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "protobuf" => Self {
                run: |input| api::fuzz::run(input) | cri::fuzz::decode_messages(input),
                seeds: || [api::fuzz::seeds(), cri::fuzz::messages()].concat(),
            },
            "grpc" => Self { run: cri::fuzz::run, seeds: cri::fuzz::seeds },
            "peers" => Self { run: peers::fuzz::run, seeds: peers::fuzz::seeds },
            "arp-ndp" => Self { run: peers::fuzz_frames::run, seeds: peers::fuzz_frames::seeds },
            "snapshot" => Self { run: snapshot::fuzz::run, seeds: snapshot::fuzz::seeds },
            _ => return None,
        })
    }
}
