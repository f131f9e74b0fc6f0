//! Merges the objects of all files into one cluster state, and finds the problems that involve
//! several files.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use lb_common::Address;

use crate::cluster::{Change, Kind, Name, Object, Problem, Service, Severity, Slice};

/// Merges the files' objects. If `current` defines an object twice, the first definition is used.
/// An object in `retained`, which dates from before a bad edit, is used only if no current object
/// has its name or one of its frontends.
pub fn merge(current: &[(&Path, &Object)], retained: &[&Object]) -> (Vec<Change>, Vec<Problem>) {
    let mut problems = Vec::new();
    let mut merged: HashMap<(Kind, &Name), (Option<&Path>, &Object)> = HashMap::new();
    for &(path, object) in current {
        if let (Some(first_path), first) =
            *merged.entry(object.id()).or_insert((Some(path), object))
            && !are_equivalent(first, object)
        {
            let message = format!("defined differently in {}, which is used", first_path.display());
            problems.push(problem(Severity::Error, path, object, "metadata.name", message));
        }
    }
    let claimed: HashSet<_> = current.iter().flat_map(|&(_, object)| frontends(object)).collect();
    for object in retained.iter().filter(|old| !frontends(old).any(|f| claimed.contains(&f))) {
        merged.entry(object.id()).or_insert((None, object));
    }
    for &(path, object) in current {
        if let Object::Slice(slice) = object {
            let ids =
                slice.services().flat_map(|name| [(Kind::Service, name), (Kind::Import, name)]);
            let service = ids.filter_map(|id| Some(merged.get(&id)?.1)).next();
            let dangling_reference = dangling_reference(slice, service);
            problems.extend(
                dangling_reference
                    .map(|(field, why)| problem(Severity::Warning, path, object, field, why)),
            );
        }
    }

    let keep_only = Kind::ALL.map(|kind| {
        let names = merged.keys().filter(|id| id.0 == kind).map(|id| id.1.clone());
        Change::KeepOnly(kind, names.collect())
    });
    let puts = merged.values().map(|&(_, object)| Change::Put(object.clone()));
    (puts.chain(keep_only).collect(), problems)
}

fn frontends(object: &Object) -> impl Iterator<Item = Address> {
    let service = if let Object::Service(service) = object { Some(service) } else { None };
    service.into_iter().flat_map(|service| service.claims().map(|claim| claim.frontend))
}

fn are_equivalent(a: &Object, b: &Object) -> bool {
    match (a, b) {
        (Object::Service(a), Object::Service(b)) if a.file != b.file => {
            **a == Service { file: a.file.clone(), ..Service::clone(b) }
        }
        _ => a == b,
    }
}

/// Finds a slice's Service name or port name that matches no Service. Such a typo in a hand-written
/// slice would otherwise look like a Service that is down.
fn dangling_reference(slice: &Slice, service: Option<&Object>) -> Option<(&'static str, String)> {
    let name = &slice.service;
    let Some(Object::Service(service)) = service else {
        return Some((Slice::SERVICE_FIELD, format!("no Service {name} is served")));
    };
    if service.unserved.is_some() {
        return None;
    }
    let port = slice.ports.iter().find(|port| !service.ports.iter().any(|own| own.joins(port)))?;
    let (protocol, port) = (port.protocol.name(), &port.name);
    Some(("ports", format!("Service {name} has no {protocol} port named {port:?}")))
}

fn problem(severity: Severity, path: &Path, object: &Object, field: &str, why: String) -> Problem {
    let (kind, name) = object.id();
    let (object, field) = (Some(format!("{} {name}", kind.name())), Some(field.into()));
    Problem { severity, object, field, ..Problem::in_file(path, why) }
}
