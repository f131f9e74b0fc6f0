use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::Hash,
    sync::Arc,
};

use lb_common::Address;

use super::{Kind, Name, Node, Object, Service, Slice};

#[derive(Clone, Debug)]
pub enum Change {
    Put(Object),
    Remove(Kind, Name),
    /// Ends a full list: every other object of this kind is gone.
    KeepOnly(Kind, HashSet<Name>),
}

/// The objects, indexed so that a change names the frontends that it touches.
pub struct State {
    own_node: Name,
    services: HashMap<Name, Arc<Service>>,
    slices: HashMap<Name, Arc<Slice>>,
    nodes: HashMap<Name, Arc<Node>>,
    claims: Index<Address, Service>,
    slices_by_service: Index<Name, Slice>,
}

impl State {
    pub fn new(own_node: Name) -> Self {
        Self {
            own_node,
            services: HashMap::new(),
            slices: HashMap::new(),
            nodes: HashMap::new(),
            claims: Index(HashMap::new()),
            slices_by_service: Index(HashMap::new()),
        }
    }

    /// Every claimed frontend, in no particular order.
    pub fn frontends(&self) -> impl Iterator<Item = Address> {
        self.claims.0.keys().copied()
    }

    /// The Services that claim a frontend, in no particular order.
    pub fn claimants(&self, frontend: &Address) -> impl Iterator<Item = &Service> + use<'_> {
        self.claims.get(frontend)
    }

    /// A Service's slices, in no particular order.
    pub fn slices_of(&self, service: &Name) -> impl Iterator<Item = &Slice> + use<'_> {
        self.slices_by_service.get(service)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name).map(Arc::as_ref)
    }

    /// Applies `change`, and adds to `touched` every frontend whose plan it can alter.
    pub fn apply(&mut self, change: Change, touched: &mut BTreeSet<Address>) {
        match change {
            Change::Put(Object::Service(new)) => {
                self.set_service(&new.name.clone(), Some(new), touched);
            }
            Change::Put(Object::Slice(new)) => {
                self.set_slice(&new.name.clone(), Some(new), touched)
            }
            Change::Put(Object::Node(new)) => self.set_node(&new.name.clone(), Some(new), touched),
            Change::Remove(Kind::Service, name) => self.set_service(&name, None, touched),
            Change::Remove(Kind::Slice, name) => self.set_slice(&name, None, touched),
            Change::Remove(Kind::Node, name) => self.set_node(&name, None, touched),
            Change::KeepOnly(kind, listed) => {
                let known: Vec<&Name> = match kind {
                    Kind::Service => self.services.keys().collect(),
                    Kind::Slice => self.slices.keys().collect(),
                    Kind::Node => self.nodes.keys().collect(),
                };
                let gone = known.into_iter().filter(|&name| !listed.contains(name));
                for name in gone.cloned().collect::<Vec<_>>() {
                    self.apply(Change::Remove(kind, name), touched);
                }
            }
        }
    }

    fn set_service(
        &mut self,
        name: &Name,
        new: Option<Arc<Service>>,
        touched: &mut BTreeSet<Address>,
    ) {
        if self.services.get(name) == new.as_ref() {
            return;
        }
        if let Some(old) = self.services.remove(name) {
            for (frontend, _) in old.frontends() {
                self.claims.remove(&frontend, &old);
                touched.insert(frontend);
            }
        }
        if let Some(new) = new {
            for (frontend, _) in new.frontends() {
                self.claims.add(frontend, &new);
                touched.insert(frontend);
            }
            self.services.insert(name.clone(), new);
        }
    }

    fn set_slice(&mut self, name: &Name, new: Option<Arc<Slice>>, touched: &mut BTreeSet<Address>) {
        if self.slices.get(name) == new.as_ref() {
            return;
        }
        if let Some(old) = self.slices.remove(name) {
            self.slices_by_service.remove(&old.service, &old);
            self.touch_service(&old.service, touched);
        }
        if let Some(new) = new {
            self.slices_by_service.add(new.service.clone(), &new);
            self.touch_service(&new.service, touched);
            self.slices.insert(name.clone(), new);
        }
    }

    fn set_node(&mut self, name: &Name, new: Option<Arc<Node>>, touched: &mut BTreeSet<Address>) {
        if self.nodes.get(name) == new.as_ref() {
            return;
        }
        match new {
            Some(new) => self.nodes.insert(name.clone(), new),
            None => self.nodes.remove(name),
        };
        if *name == self.own_node {
            touched.extend(self.frontends());
            return;
        }
        // Labels change rarely, so a scan is cheaper than an index would be.
        for slice in self.slices.values() {
            if slice.endpoints.iter().any(|e| e.node.as_deref() == Some(name.as_str())) {
                self.touch_service(&slice.service, touched);
            }
        }
    }

    fn touch_service(&self, name: &Name, touched: &mut BTreeSet<Address>) {
        if let Some(service) = self.services.get(name) {
            touched.extend(service.frontends().map(|(frontend, _)| frontend));
        }
    }
}

struct Index<K, V>(HashMap<K, Vec<Arc<V>>>);

impl<K: Eq + Hash, V> Index<K, V> {
    fn get(&self, key: &K) -> impl Iterator<Item = &V> + use<'_, K, V> {
        self.0.get(key).into_iter().flatten().map(Arc::as_ref)
    }

    fn add(&mut self, key: K, value: &Arc<V>) {
        self.0.entry(key).or_insert_with(|| Vec::with_capacity(1)).push(value.clone());
    }

    fn remove(&mut self, key: &K, value: &Arc<V>) {
        if let Some(values) = self.0.get_mut(key) {
            values.retain(|other| !Arc::ptr_eq(other, value));
            if values.is_empty() {
                self.0.remove(key);
            }
        }
    }
}
