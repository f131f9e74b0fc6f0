//! Scenarios that need kernel modules or machine-wide settings, and so run only in the test VM.

mod bandwidth;
mod conntrack_limits;
mod firewalld;
mod ipsec;
mod policy;
mod sctp;
