//! Takes over what release 0.1.0 has left in the kernel. `services` reads its Service maps, and
//! `flows` moves its open flows into conntrack.

mod flows;
mod services;

pub use flows::{MAPS, Migration};
pub use services::{OldFrontend, old_frontends};
