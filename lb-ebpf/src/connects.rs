//! Watches how the TCP connects that the hooks have translated turn out.

use aya_ebpf::{
    bindings::{
        BPF_SOCK_OPS_RTO_CB, BPF_SOCK_OPS_RTO_CB_FLAG, BPF_SOCK_OPS_STATE_CB,
        BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_TCP_ESTABLISHED,
        BPF_TCP_SYN_SENT,
    },
    macros::sock_ops,
    programs::SockOpsContext,
};
use lb_common::Sign;

use crate::{
    kernel::{self, TcpEvent},
    streams, witness,
};

#[sock_ops]
pub fn connects(context: SockOpsContext) -> u32 {
    let event = TcpEvent(&context);
    match context.op() {
        BPF_SOCK_OPS_TCP_CONNECT_CB
            if streams::may_have_frontend(kernel::socket_cookie(&context)) =>
        {
            // Other tools' programs share these flags, so they are only ever added to.
            let flags = context.cb_flags() | BPF_SOCK_OPS_STATE_CB_FLAG | BPF_SOCK_OPS_RTO_CB_FLAG;
            let _ = context.set_cb_flags(flags as i32);
        }
        BPF_SOCK_OPS_STATE_CB if event.state() == BPF_TCP_SYN_SENT => {
            let backend = &event.peer();
            if event.new_state() == BPF_TCP_ESTABLISHED {
                witness::watch(backend);
                witness::answered_by(backend);
            } else {
                witness::failed(backend, Sign::REFUSED);
            }
        }
        BPF_SOCK_OPS_RTO_CB if event.state() == BPF_TCP_SYN_SENT => {
            witness::failed(&event.peer(), Sign::SILENT);
        }
        _ => {}
    }
    1
}
