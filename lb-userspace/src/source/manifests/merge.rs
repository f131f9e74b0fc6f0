//! Merges the objects of all files into one cluster state, and finds the problems that involve
//! several files.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    path::Path,
    sync::Arc,
};

use lb_common::Address;

use super::problems::{Shortlist, digest};
use crate::cluster::{Change, Kind, Name, Object, Problem, Service, Severity, Slice};

type Id = (Kind, Name);

/// Where an object is defined. Of several definitions, the one that sorts first is used.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// Whether the definition dates from before a bad edit. It is then used only if no current
    /// Service has one of its frontends.
    is_retained: bool,
    file: Arc<Path>,
    position: usize,
}

/// The objects of all files, indexed so that a change to one file costs in proportion to that file.
#[derive(Default)]
pub struct Merged {
    /// The place in a stored key is never `None`. `None` sorts first, and so serves as the start of
    /// a range query.
    definitions: BTreeMap<(Id, Option<Place>), Object>,
    by_file: HashMap<Arc<Path>, Vec<(Id, Place)>>,
    /// How many current definitions claim each frontend.
    claims: HashMap<Address, usize>,
    retained_services: BTreeSet<(Id, Place)>,
    /// The current slices, each after the name of a Service that it belongs to.
    slices: BTreeSet<(Name, Option<(Name, Place)>)>,
    /// The objects whose definitions have changed since the last call of `take_changes`.
    dirty: BTreeSet<Id>,
    /// The digests of the problems that each object was last found to have.
    reported: HashMap<Id, HashSet<u64>>,
}

impl Merged {
    pub fn set_file(&mut self, path: &Path, current: &[Object], retained: &[Object]) {
        for key in self.by_file.remove(path).unwrap_or_default() {
            self.remove(key);
        }
        let file = Arc::<Path>::from(path);
        let keys = current.iter().chain(retained).enumerate().map(|(position, object)| {
            let place =
                Place { is_retained: position >= current.len(), file: file.clone(), position };
            let (kind, name) = object.id();
            let key = ((kind, name.clone()), place);
            self.insert(key.clone(), object);
            key
        });
        let keys = Vec::from_iter(keys);
        self.by_file.extend((!keys.is_empty()).then_some((file, keys)));
    }

    fn insert(&mut self, (id, place): (Id, Place), object: &Object) {
        match object {
            Object::Service(_) if place.is_retained => {
                self.retained_services.insert((id.clone(), place.clone()));
            }
            Object::Slice(slice) if !place.is_retained => {
                self.slices.extend(slice_keys(slice, &place))
            }
            _ => frontends(object)
                .for_each(|frontend| *self.claims.entry(frontend).or_default() += 1),
        }
        self.dirty.insert(id.clone());
        self.definitions.insert((id, Some(place)), object.clone());
    }

    fn remove(&mut self, (id, place): (Id, Place)) {
        self.dirty.insert(id.clone());
        match &self.definitions.remove(&(id.clone(), Some(place.clone()))) {
            _ if place.is_retained => _ = self.retained_services.remove(&(id, place)),
            Some(Object::Slice(slice)) => {
                slice_keys(slice, &place).for_each(|key| _ = self.slices.remove(&key));
            }
            object => {
                for frontend in object.iter().flat_map(frontends) {
                    match self.claims.get_mut(&frontend) {
                        Some(count @ 2..) => *count -= 1,
                        _ => _ = self.claims.remove(&frontend),
                    }
                }
            }
        }
    }

    /// Returns the changes since the last call, and adds the new problems to `problems`.
    pub fn take_changes(&mut self, problems: &mut Vec<Problem>) -> Vec<Change> {
        let mut dirty = std::mem::take(&mut self.dirty);
        // Any change may have taken or freed a retained Service's frontend.
        dirty.extend(self.retained_services.iter().map(|(id, _)| id.clone()));
        // The reverse order puts Nodes before the slices that refer to them.
        let changes = dirty.iter().rev().map(|id| match self.used(id) {
            Some((_, object)) => Change::Put(object.clone()),
            None => Change::Remove(id.0, id.1.clone()),
        });
        let changes = changes.collect();

        let services = dirty.iter().filter(|id| matches!(id.0, Kind::Service | Kind::Import));
        let slices = Vec::from_iter(services.flat_map(|(_, name)| self.slices_of(name)));
        dirty.extend(slices);
        let mut by_file = BTreeMap::<Arc<Path>, Vec<_>>::new();
        for id in dirty {
            let (known, mut digests) =
                (self.reported.remove(&id).unwrap_or_default(), HashSet::new());
            for (place, problem) in self.problems_of(&id) {
                let digest = digest(&problem);
                if digests.insert(digest) && !known.contains(&digest) {
                    by_file.entry(place.file.clone()).or_default().push((place.position, problem));
                }
            }
            self.reported.extend((!digests.is_empty()).then_some((id, digests)));
        }
        for (file, mut found) in by_file {
            found.sort_by_key(|(position, problem)| (!problem.is_error(), *position));
            let mut shortlist = Shortlist::default();
            found.into_iter().for_each(|(_, problem)| shortlist.add(problem));
            problems.extend(shortlist.finish(&file));
        }
        changes
    }

    fn definitions_of<'a>(
        &'a self,
        id: &Id,
    ) -> impl Iterator<Item = (&'a Place, &'a Object)> + use<'a> {
        let (from_first, id) = (self.definitions.range((id.clone(), None)..), id.clone());
        from_first.map_while(move |((other, place), object)| {
            Some((place.as_ref().filter(|_| *other == id)?, object))
        })
    }

    fn used(&self, id: &Id) -> Option<(&Place, &Object)> {
        self.definitions_of(id).find(|(place, object)| {
            !place.is_retained || !frontends(object).any(|f| self.claims.contains_key(&f))
        })
    }

    fn slices_of(&self, service: &Name) -> impl Iterator<Item = Id> {
        self.slices.range((service.clone(), None)..).map_while(move |(other, slice)| {
            Some((Kind::Slice, slice.as_ref().filter(|_| other == service)?.0.clone()))
        })
    }

    fn problems_of(&self, id: &Id) -> impl Iterator<Item = (&Place, Problem)> {
        let used = self.used(id);
        let current = self.definitions_of(id).filter(|(place, _)| !place.is_retained);
        current.flat_map(move |(place, object)| {
            let differs =
                used.filter(|(first, used)| *first != place && !are_equivalent(used, object));
            let redefinition = differs.map(|(first, _)| {
                let why = format!("defined differently in {}, which is used", first.file.display());
                problem(Severity::Error, &place.file, object, "metadata.name", why)
            });
            let slice = if let Object::Slice(slice) = object { Some(slice) } else { None };
            let dangling =
                slice.and_then(|slice| dangling_reference(slice, self.service_of(slice)));
            let dangling = dangling
                .map(|(field, why)| problem(Severity::Warning, &place.file, object, field, why));
            redefinition.into_iter().chain(dangling).map(move |problem| (place, problem))
        })
    }

    fn service_of(&self, slice: &Slice) -> Option<&Object> {
        let mut ids =
            slice.services().flat_map(|name| [(Kind::Service, name), (Kind::Import, name)]);
        ids.find_map(|(kind, name)| Some(self.used(&(kind, name.clone()))?.1))
    }
}

fn slice_keys(slice: &Slice, place: &Place) -> impl Iterator<Item = (Name, Option<(Name, Place)>)> {
    slice.services().map(|service| (service.clone(), Some((slice.name.clone(), place.clone()))))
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
    let own = BTreeSet::from_iter(service.ports.iter().map(|port| (&port.name, port.protocol)));
    let port = slice.ports.iter().find(|port| !own.contains(&(&port.name, port.protocol)))?;
    let (protocol, port) = (port.protocol.name(), &port.name);
    Some(("ports", format!("Service {name} has no {protocol} port named {port:?}")))
}

fn problem(severity: Severity, path: &Path, object: &Object, field: &str, why: String) -> Problem {
    let (kind, name) = object.id();
    let (object, field) = (Some(format!("{} {name}", kind.name())), Some(field.into()));
    Problem { severity, object, field, ..Problem::in_file(path, why) }
}
