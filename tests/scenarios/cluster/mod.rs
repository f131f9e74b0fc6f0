//! Scenarios on real etcd and kube-apiserver.

mod access;
mod churn;
mod crashes;
mod differential;
mod dns;
mod late_lists;
mod locality;
mod offline;
mod platforms;
mod proxies;
mod relists;
mod thin_uplink;
mod watches;
