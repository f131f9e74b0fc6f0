//! Tells passive health how TCP handshakes end, on a node whose pod devices have no TC program.
//!
//! The kernel calls this hook about ten times for every connection on the node, so the agent
//! attaches it only where TC cannot see the handshakes.

use aya_ebpf::{
    bindings::{
        BPF_SOCK_OPS_RTO_CB, BPF_SOCK_OPS_RTO_CB_FLAG, BPF_SOCK_OPS_STATE_CB,
        BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_TCP_ESTABLISHED,
        BPF_TCP_SYN_SENT,
    },
    macros::sock_ops,
    programs::SockOpsContext,
};
use lb_common::{BYPASS_PRIORITY, HealthEventKind};

use crate::{kernel::TcpEvent, shared::passive_health};

#[sock_ops]
pub fn connects(context: SockOpsContext) -> u32 {
    let event = TcpEvent(&context);
    match context.op() {
        BPF_SOCK_OPS_TCP_CONNECT_CB
            if passive_health::is_watched(&event.peer()) && event.priority() != BYPASS_PRIORITY =>
        {
            // Other tools' programs share these flags, so this program only ever adds to them.
            let flags = context.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG | BPF_SOCK_OPS_RTO_CB_FLAG;
            let _ = context.set_cb_flags(flags as i32);
        }
        BPF_SOCK_OPS_STATE_CB if event.state() == BPF_TCP_SYN_SENT => {
            let backend = &event.peer();
            if event.new_state() == BPF_TCP_ESTABLISHED {
                passive_health::on_reply_from(backend);
            } else {
                passive_health::on_failure(backend, HealthEventKind::Refused);
            }
        }
        BPF_SOCK_OPS_RTO_CB if event.state() == BPF_TCP_SYN_SENT => {
            passive_health::on_failure(&event.peer(), HealthEventKind::Silent);
        }
        _ => {}
    }
    1
}
