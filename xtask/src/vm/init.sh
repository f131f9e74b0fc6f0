#!/bin/busybox sh
# shellcheck shell=dash
# This is the test VM's first process. It runs /job with the host's files as its read-only root.
/bin/busybox --install -s /bin

mount_disk() {
    if grep -qw nearside.disk /proc/cmdline; then
        mount -t ext4 /dev/vda /host/var/lib
    fi
}

mount_programs() {
    if [ -n "$OTHER_USR" ]; then
        mount --bind "/host$OTHER_USR" /host/usr
    fi
}

# Under a plain chroot, `runc exec` and `nsenter --mount` would end up in the initramfs.
run_job() (
    cd /host && mount --move . / &&
        setsid -c chroot . /bin/sh /run/job <>"/dev/$SHELL_TTY" >&0 2>&0
)

enter_host() {
    for module in /modules/*; do
        # Modules for CPU features that the VM lacks fail to load, and are not needed.
        insmod "$module" 2>/dev/null
    done
    # With so little memory the kernel's conntrack table is small, which makes every agent warn.
    echo 65536 >/proc/sys/net/netfilter/nf_conntrack_buckets
    echo 262144 >/proc/sys/net/netfilter/nf_conntrack_max
    mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host &&
        mount -t proc proc /host/proc &&
        mount -t sysfs sysfs /host/sys &&
        mount -t cgroup2 cgroup2 /host/sys/fs/cgroup &&
        mount -t devtmpfs devtmpfs /host/dev &&
        mount -t tmpfs tmpfs /host/run &&
        mount_disk &&
        mount_programs &&
        cp /job /host/run/job &&
        run_job
}

mount -t proc proc /proc
mount -t devtmpfs devtmpfs /dev
hostname lab
# Two scenarios under load hold more sockets than the kernel's default of 4,096 files.
# shellcheck disable=SC3045 # BusyBox's shell has this option.
ulimit -n 65536
enter_host
# The second serial port is a file on the host.
echo "$?" >"/dev/$STATUS_TTY"
# Power off without a sync, as when a site loses power.
poweroff -n -f
