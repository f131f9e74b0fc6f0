//! Values of a flow's `roles`: three bits for the stage at ingress, and three for that at egress.

pub const NEW_DESTINATION: u32 = 0b000_111;
pub const NEW_SOURCE: u32 = 0b111_000;
pub const BOTH_STAGES: u32 = 0b111_111;
/// Both stages, while no packet has needed the stack and so the keys between them.
pub const DIRECT: u32 = 0b110_001;
