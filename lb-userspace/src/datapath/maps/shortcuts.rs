//! Keeps the `shortcuts` array an exact copy of as many frontends as it can hold.
//!
//! Only the first rows of the array are in use, so that a small cluster's shortcuts stay in the
//! processor's cache. The number of rows doubles whenever a frontend finds its row full.

use std::{collections::HashMap, io};

use lb_common::{Address, Frontend, Shortcut};

use super::access::{ArrayMap, Map, Scan};

pub struct Shortcuts {
    places: Box<dyn ArrayMap<Shortcut>>,
    mask: Box<dyn ArrayMap<u32>>,
    /// The frontend that owns each place in the rows that are in use.
    owners: Vec<Option<Address>>,
}

impl Shortcuts {
    pub fn new(
        places: Box<dyn ArrayMap<Shortcut>>,
        mask: Box<dyn ArrayMap<u32>>,
    ) -> io::Result<Self> {
        let mut owners = Vec::new();
        each_in_use(&*places, &*mask, |shortcut| owners.push(shortcut.map(Shortcut::frontend)))?;
        Ok(Self { places, mask, owners })
    }

    /// Removes the shortcuts that disagree with `frontends`, in case something else has written to
    /// either map.
    pub fn remove_stale(&mut self, frontends: &dyn Map<Address, Frontend>) -> io::Result<()> {
        for place in 0..self.owners.len() {
            let Some(owner) = self.owners[place] else { continue };
            let expected = frontends.get(&owner)?.and_then(|entry| Shortcut::new(&owner, &entry));
            if expected != Some(Shortcut { connections: 0, ..self.read(place)? }) {
                self.write(place, None)?;
            }
        }
        Ok(())
    }

    pub fn connections(&self, frontend: &Address) -> io::Result<u64> {
        let place = self.place_of(frontend);
        place.map_or(Ok(0), |place| Ok(self.read(place)?.connections))
    }

    /// Removes the frontend's shortcut. Call this before its entry changes, so that the shortcut is
    /// never stale.
    pub fn remove(&mut self, frontend: &Address) -> io::Result<()> {
        self.place_of(frontend).map_or(Ok(()), |place| self.write(place, None))
    }

    /// Adds a shortcut, unless the frontend already has one, does not fit in one, or finds no free
    /// place.
    pub fn add(&mut self, frontend: &Address, entry: &Frontend) -> io::Result<()> {
        let shortcut = Shortcut::new(frontend, entry);
        if shortcut.is_none() || self.place_of(frontend).is_some() {
            return Ok(());
        }
        while self.free_place_for(frontend).is_none() && self.rows() < Shortcut::MAX_ROWS {
            self.split_rows()?;
        }
        self.free_place_for(frontend).map_or(Ok(()), |place| self.write(place, shortcut))
    }

    /// Doubles the number of rows, and moves each shortcut that now hashes to the upper half. Any
    /// copies that a failure or a crash leaves behind are in places where no hook looks for them.
    fn split_rows(&mut self) -> io::Result<()> {
        let (mask, half) = (2 * self.rows() - 1, self.owners.len());
        let moves = |owner: &Address| Shortcut::place(owner, mask, 0) as usize >= half;
        let movers = Vec::from_iter(self.owners.iter().map(|owner| owner.filter(moves)));
        for (place, mover) in movers.iter().enumerate() {
            let copy = mover.map_or(Ok(Shortcut::default()), |_| self.read(place))?;
            self.places.write((half + place) as u32, &copy)?;
        }
        // The new rows go live with this one update.
        self.mask.write(0, &mask)?;
        self.owners.extend(&movers);
        let mut vacated = (0..half).filter(|&place| movers[place].is_some());
        vacated.try_for_each(|place| self.write(place, None))
    }

    fn rows(&self) -> u32 {
        self.owners.len() as u32 / Shortcut::ROW
    }

    fn place_of(&self, frontend: &Address) -> Option<usize> {
        row(frontend, self.rows() - 1).find(|&place| self.owners[place] == Some(*frontend))
    }

    fn free_place_for(&self, frontend: &Address) -> Option<usize> {
        row(frontend, self.rows() - 1).find(|&place| self.owners[place].is_none())
    }

    fn read(&self, place: usize) -> io::Result<Shortcut> {
        self.places.read(place as u32)
    }

    fn write(&mut self, place: usize, shortcut: Option<Shortcut>) -> io::Result<()> {
        self.places.write(place as u32, &shortcut.unwrap_or_default())?;
        self.owners[place] = shortcut.as_ref().map(Shortcut::frontend);
        Ok(())
    }
}

/// Returns the connection count of each shortcut that has been used.
pub fn connections(
    places: &dyn Scan<u32, Shortcut>,
    mask: &dyn Scan<u32, u32>,
) -> io::Result<HashMap<Address, u64>> {
    let mut counts = HashMap::new();
    each_in_use(places, mask, |shortcut| {
        counts
            .extend(shortcut.filter(|s| s.connections != 0).map(|s| (s.frontend(), s.connections)));
    })?;
    Ok(counts)
}

/// Visits each place in the rows that are in use. It passes `None` for a place that is empty, or
/// whose shortcut is in a row where no hook would look for it.
fn each_in_use(
    places: &dyn Scan<u32, Shortcut>,
    mask: &dyn Scan<u32, u32>,
    mut visit: impl FnMut(Option<&Shortcut>),
) -> io::Result<()> {
    let mut last_row = 0;
    mask.scan(&mut |_, mask| last_row = mask % Shortcut::MAX_ROWS)?;
    places.scan(&mut |place, shortcut| {
        if place / Shortcut::ROW <= last_row {
            let is_in_its_row =
                row(&shortcut.frontend(), last_row).any(|own| own == place as usize);
            visit((shortcut.port != 0 && is_in_its_row).then_some(&shortcut));
        }
    })
}

/// Returns the places of the frontend's row, in the order in which a hook tries them.
fn row(frontend: &Address, mask: u32) -> impl Iterator<Item = usize> {
    (0..Shortcut::ROW).map(move |choice| Shortcut::place(frontend, mask, choice) as usize)
}
