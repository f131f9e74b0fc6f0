//! The code that both the socket hooks and the TC programs use.
//!
//! `picker` chooses a backend by reading the maps that `maps` declares, and `shares` reads a share
//! table for it. `passive_health` notices backends that refuse or ignore requests, and `reports`
//! keeps the counters and feeds `nearside trace`.

pub mod maps;
pub mod passive_health;
pub mod picker;
pub mod reports;
mod shares;
