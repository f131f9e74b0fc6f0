use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

/// Only ever spent by a failing run, so it allows for an emulated machine under load.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `probe` succeeds, or panics with its last error.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut probe: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match probe() {
            Ok(value) => return value,
            Err(last) => assert!(Instant::now() < deadline, "never saw {what}; last: {last:?}"),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn eventually_eq<T: PartialEq<U> + Debug, U: Debug>(mut probe: impl FnMut() -> T, wanted: U) {
    eventually(&format!("{wanted:?}"), || {
        let seen = probe();
        if seen == wanted { Ok(()) } else { Err(seen) }
    });
}
