#!/bin/sh
# Removes nearside from a node that has no nearside binary, as after k3s-uninstall.sh or
# `kubeadm reset`. It does what `nearside cleanup` does, and leaves other tools' filters, tables and
# pins alone. Run it as root. It is safe to run again.
set -eu

pin_dir=${NEARSIDE_PIN_DIR:-/sys/fs/bpf/nearside}
state_dir=${NEARSIDE_STATE_DIR:-/var/lib/nearside}
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "error: $1" >&2
    exit 1
}

# Each of nearside's filters has the handle 0x6e73, which is "ns".
remove_filters() {
    if ! filters=$(tc filter show dev "$1" "$2" 2>&1); then
        # A kernel that has no filters at all refuses to list them.
        case $filters in *"not supported"*) return 0 ;; esac
        # A pod's device can go at any moment.
        ip link show dev "$1" >/dev/null 2>&1 || return 0
        fail "cannot list the filters of $1: $filters"
    fi
    echo "$filters" | while read -r filter; do
        case $filter in *" bpf "*" handle 0x6e73 "*)
            priority=${filter#* pref }
            tc filter del dev "$1" "$2" pref "${priority%% *}" handle 0x6e73 bpf
            ;;
        esac
    done
}

[ "$(id -u)" = 0 ] || fail "run this as root"
for program in flock ip nft tc; do
    command -v "$program" >/dev/null ||
        fail "this needs the program $program; install it, or delete $state_dir and reboot"
done
# A running agent has this lock, and would put everything back.
if [ -d "$pin_dir" ]; then
    exec 9<"$pin_dir"
    flock -n 9 || fail "an agent is running on $pin_dir; stop it first"
fi

# Before Linux 6.6, the TC programs are filters, which stay without any pin.
devices=$(ip -oneline link show)
echo "$devices" | while read -r _ device _; do
    device=${device%:}
    remove_filters "${device%@*}" ingress
    remove_filters "${device%@*}" egress
done

# The kernel detaches the other programs a moment after their links lose their pins.
rm -rf "$pin_dir/links" "$pin_dir/exporters" "$pin_dir"/v[0-9] "$pin_dir"/v[0-9][0-9]

for table in "inet nearside" "inet nearside_upgrade" "ip nearside" "ip6 nearside"; do
    if nft --terse "list table $table" >/dev/null 2>&1; then
        nft "delete table $table"
    fi
done

# These entries keep the node in the multicast groups of its pool's IPv6 addresses.
proxies=$(ip -Numeric -6 neighbour show proxy)
echo "$proxies" | while read -r address _ device rest; do
    case "$rest " in *"proto 110 "*) ip -6 neighbour del proxy "$address" dev "$device" ;; esac
done

# An agent of the node's next cluster must not serve from this one's snapshot.
for name in snapshot assignments history; do
    for ending in "" .draft .damaged .newer .foreign; do
        rm -f "$state_dir/$name$ending"
    done
done
rm -rf "$state_dir/control.sock" "$state_dir/.last-good"
# A folder stays if anything else is in it, such as the file `disabled`.
rmdir "$pin_dir" "$state_dir" 2>/dev/null || true
echo "nearside is removed from this node"
