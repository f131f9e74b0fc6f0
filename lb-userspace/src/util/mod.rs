//! Small helpers that know nothing about Services.

pub mod disk;
pub mod memory;
pub mod names;
pub mod resolver;
pub mod stop;
pub mod text;
