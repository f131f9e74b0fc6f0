//! The suites of scenarios: which ones each flag of `cargo xtask test` runs or leaves out.

use Entry::{Includes, Module, Path};

pub type Suite = &'static [Entry];

/// Entries match whole path segments, so a scenario never joins a suite by a word in its name.
#[derive(Debug)]
pub enum Entry {
    /// The scenario with this full name, or every scenario in the module with this full path.
    Path(&'static str),
    /// Every scenario in any module with this name, wherever the module is.
    Module(&'static str),
    /// Every scenario of another suite.
    Includes(Suite),
}

impl Entry {
    pub fn matches(&self, scenario: &str) -> bool {
        match *self {
            Path(path) => scenario
                .strip_prefix(path)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with("::")),
            Module(name) => scenario.rsplit("::").skip(1).any(|module| module == name),
            Includes(suite) => contains(suite, scenario),
        }
    }
}

pub fn contains(suite: Suite, scenario: &str) -> bool {
    suite.iter().any(|entry| entry.matches(scenario))
}

/// Every run checks all of these, so that renaming a scenario cannot silently shrink a suite.
pub const ALL: &[Suite] = &[
    SMOKE,
    CORE,
    SOCKET_BEHAVIOUR,
    HOOKS_ONLY,
    ONLY_IN_THE_VM,
    NOT_IN_THE_VM,
    NOT_ON_ARM,
    IPV4_ONLY,
    CONNTRACK_LIMITS,
    FIREWALLD,
    FROM_0_1_0,
    WITH_THEIR_OWN_FLAG,
    FIRST_BOOT,
    SECOND_BOOT,
    UNDER_A_KUBELET,
    UNDER_SYSTEMD,
    INSTALLED,
];

/// The part of [`CORE`] that CI has time to run on the oldest kernel, under emulation. It passes
/// every program through the verifier and sends traffic over each path.
pub const SMOKE: Suite = &[
    Path("health::a_backend_that_refuses_is_ejected_and_restored_on_either_path"),
    Path("packet::external::every_client_reaches_every_kind_of_backend_at_every_kind_of_address"),
    Path("semantics::tcp_and_udp_on_one_port_are_two_frontends"),
    Path("stale_choice::connected_udp_sockets_follow_their_service_without_an_error"),
];

/// These scenarios together run every program, hook and way of attaching.
pub const CORE: Suite = &[
    Includes(SMOKE),
    Includes(ONLY_IN_THE_VM),
    Path("doubts"),
    Path("lifecycle::a_restart_replaces_the_program_of_each_hook_without_detaching_it"),
    Path("namespaces"),
    Path("packet::cache::guards"),
    Path("packet::devices::other_tools_programs_run_through_our_start_restart_and_cleanup"),
    Path("packet::kernel_tunnel"),
    Path("packet::table::nft_can_list_the_table_and_load_that_listing"),
    Path("semantics::hooks_only"),
    Path("spread::changes::connections_and_sessions_stay_when_their_nodes_share_changes"),
    Path("spread::packets"),
    Path("stale_choice::affinity_leaves_a_terminating_backend_and_open_connections_stay"),
    Path("tools::check::check_passes_a_suitable_machine_and_names_the_fix_for_what_is_missing"),
    Path("tools::cleanup_script::the_script_frees_a_node_whose_agent_has_gone_with_its_cluster"),
    Path("tools::lists::flows_shows_each_end_as_the_sockets_see_it"),
    Path("tools::trace::trace_counts_the_events_that_it_loses"),
    Path("upgrade::from_0_1_0::no_connection_is_lost_on_a_node_without_conntrack"),
    Path("upgrade::from_0_1_0::no_connection_is_lost_where_conntrack_has_clashing_entries"),
    Path("upgrade::open_flows_outlive_restarts_that_change_the_maps_and_the_cache"),
    Path("visible_rewrite"),
    Path("weights::a_client_gets_one_backend_on_either_path_at_every_port_and_from_every_node"),
];

/// What a pod's sockets observe, which must be the same on the socket path and the packet path.
pub const SOCKET_BEHAVIOUR: Suite =
    &[Path("semantics"), Path("stale_choice"), Path("visible_rewrite")];

/// These scenarios test the socket hooks themselves, so they cannot pass on the packet path.
pub const HOOKS_ONLY: Suite = &[Module("hooks_only")];

/// These scenarios need kernel modules that this machine may lack, or change the whole kernel.
pub const ONLY_IN_THE_VM: Suite = &[Module("in_vm"), Includes(IPV4_ONLY)];

/// These scenarios would take too long under emulation.
pub const NOT_IN_THE_VM: Suite = &[
    Module("on_the_host"),
    Path("cluster"),
    Path("files"),
    Path("host_names"),
    Path("packet::networks"),
    Path("peers"),
    Path("tools::fleet"),
    // This one runs kube-proxy in nftables mode, which also needs Linux 5.13.
    Path("tools::disabling::the_disable_file_hands_the_node_to_kube_proxy_offline_and_for_good"),
];

/// The ARM VMs lack release 0.1.0, firewalld and the CNI plugins, and are booted only once.
pub const NOT_ON_ARM: Suite = &[
    Includes(NOT_IN_THE_VM),
    Includes(WITH_THEIR_OWN_VM),
    Includes(FROM_0_1_0),
    Includes(FIREWALLD),
    Path("namespaces::bypassing_the_node"),
    Path("packet::in_vm::bandwidth"),
    Path("packet::in_vm::policy"),
];

/// These suites affect the whole kernel, so each gets a VM that is booted with its parameter.
pub const KERNEL_PARAMETERS: [(Suite, &str); 2] =
    [(IPV4_ONLY, "ipv6.disable=1"), (CONNTRACK_LIMITS, "nearside.conntrack")];
pub const WITH_THEIR_OWN_VM: Suite = &[Includes(IPV4_ONLY), Includes(CONNTRACK_LIMITS)];
const IPV4_ONLY: Suite = &[Path("packet::ipv4_only")];
const CONNTRACK_LIMITS: Suite = &[Path("packet::in_vm::conntrack_limits")];

/// These scenarios need firewalld to be unpacked.
pub const FIREWALLD: Suite = &[Path("packet::in_vm::firewalld")];

/// These scenarios need a build of release 0.1.0.
pub const FROM_0_1_0: Suite = &[Module("from_0_1_0")];

/// These scenarios are marked `#[ignore]` like the long ones, but `--long` does not run them.
pub const WITH_THEIR_OWN_FLAG: Suite = &[Path("reboot"), Path("shipped")];
pub const FIRST_BOOT: Suite = &[Path("reboot::first_boot_follows_pods_that_move_while_offline")];
pub const SECOND_BOOT: Suite = &[Path("reboot::second_boot_sends_nothing_to_stale_pod_addresses")];
pub const UNDER_A_KUBELET: Suite = &[Path("shipped::cluster")];
pub const UNDER_SYSTEMD: Suite = &[Path("shipped::systemd")];

/// These scenarios show that a binary works outside the checkout, and can resolve host names.
pub const INSTALLED: Suite = &[
    Path("host_names::the_api_server_is_found_by_name"),
    Path("semantics::tcp_and_udp_on_one_port_are_two_frontends"),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_matches_whole_segments_from_the_start_of_a_name() {
        for (scenario, matches) in [
            ("cluster", true),
            ("cluster::dns::works", true),
            ("clusters::works", false),
            ("shipped::cluster::works", false),
        ] {
            assert_eq!(Path("cluster").matches(scenario), matches, "{scenario}");
        }
    }

    #[test]
    fn a_module_matches_at_any_depth_but_never_a_function() {
        for (scenario, matches) in [
            ("in_vm::works", true),
            ("packet::in_vm::sctp::works", true),
            ("packet::sctp_in_vm::works", false),
            ("packet::in_vm", false),
        ] {
            assert_eq!(Module("in_vm").matches(scenario), matches, "{scenario}");
        }
    }
}
