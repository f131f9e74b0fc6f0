//! Runs the fuzz target that `FUZZ_TARGET` names. `cargo xtask fuzz` builds and starts this
//! program.
//!
//! Without the feature `libfuzzer`, it runs the target once on its standard input, which
//! reproduces a failure in an ordinary build.

#![cfg_attr(feature = "libfuzzer", no_main)]

use std::{env, fs, path::Path, sync::LazyLock};

use lb_userspace::fuzz::Target;

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").expect("FUZZ_TARGET must name a target");
    Target::named(&name).unwrap_or_else(|| panic!("there is no target {name:?}"))
});

/// Checks the seeds, and adds them to the folder `FUZZ_CORPUS` if that is set. A seed that its
/// parser refuses would leave the fuzzer stuck at the first check, with nothing to show for it.
fn prepare_seeds() {
    for (index, seed) in (TARGET.seeds)().iter().enumerate() {
        assert!((TARGET.run)(seed), "the parser refuses seed {index}");
        if let Some(corpus) = env::var_os("FUZZ_CORPUS") {
            let path = Path::new(&corpus).join(format!("seed-{index}"));
            fs::write(path, seed).expect("FUZZ_CORPUS must be a writable folder");
        }
    }
}

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(init: prepare_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});

#[cfg(not(feature = "libfuzzer"))]
fn main() -> std::io::Result<()> {
    prepare_seeds();
    let mut input = Vec::new();
    std::io::Read::read_to_end(&mut std::io::stdin(), &mut input)?;
    println!("{}", if (TARGET.run)(&input) { "accepted" } else { "refused" });
    Ok(())
}
