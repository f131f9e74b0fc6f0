//! Small helpers that the other modules share. They are independent of the agent's stages and know
//! nothing about Services.

pub mod cgroups;
pub mod disk;
pub mod ip;
pub mod memory;
pub mod names;
pub mod resolver;
pub mod stop;
pub mod text;
pub mod throttle;
pub mod watcher;
