//! Scenarios on real etcd and kube-apiserver.

mod access;
mod churn;
mod dns;
mod locality;
