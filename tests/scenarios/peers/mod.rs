//! Scenarios for a pool whose agents are peers. `cargo xtask bench peers` measures their timings.

mod addresses;
mod by_default;
mod firewalls;
mod healing;
mod holding;
mod key_job;
mod overview;
mod trust;

use nearside_lab::Pool;

const SHOP: [(&str, &str); 1] = [("nearside/pool", "shop")];

/// Waits until every Service answers from every node.
#[track_caller]
fn serves_all(pool: &Pool) {
    for member in &pool.members {
        pool.services().iter().for_each(|(frontend, uid)| member.node.reaches(*frontend, &[uid]));
    }
}
