//! Scenarios on real etcd and kube-apiserver.

mod access;
mod churn;
mod differential;
mod dns;
mod locality;
