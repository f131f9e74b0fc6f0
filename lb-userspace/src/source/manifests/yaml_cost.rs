//! Works out what a YAML file would cost to read, without expanding its aliases.
//!
//! The parser's own limits start again with each document, and take no account of the file's size.

use std::collections::HashMap;

use serde_saphyr::granit_parser::{Event, Parser};

/// Sizes are the bytes of text, plus this much for each key, value, list and map.
const NODE_SIZE: usize = 8;
/// Aliases may expand any file to this size, and a larger file in proportion.
const FREE_SIZE: usize = 2 << 20;
const MAX_EXPANSION: usize = 32;
const MAX_SIZE: usize = 32 << 20;
/// The parser keeps what is anchored, what is merged and the keys of open maps, in a form that
/// takes twenty times this size.
const MAX_KEPT_SIZE: usize = 1 << 20;
/// A value under a merge key (`<<`) counts this many times toward [`MAX_KEPT_SIZE`].
const MERGE_WEIGHT: usize = 4;
/// At each document, the parser clears a slot for every anchor that the file has had so far.
const MAX_ANCHORS_TIMES_DOCUMENTS: usize = 200_000_000;
const MAX_SCALAR_MIB: usize = 4;
pub const MAX_DEPTH: usize = 64;

/// Fails with the line and the cause if `text` would take too much time or memory. A syntax error
/// ends the check, and is left for the real parse to report.
pub fn check(text: &str) -> Result<(), String> {
    let max_size = (FREE_SIZE + MAX_EXPANSION * text.len()).min(MAX_SIZE);
    let mut cost = Cost { max_size, ..Cost::default() };
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        cost.add(&event).map_err(|why| format!("line {}: {why}", span.start.line()))?;
    }
    Ok(())
}

#[derive(Default)]
struct Cost {
    max_size: usize,
    /// The size of the file so far, with its aliases expanded.
    size: usize,
    /// The part of `size` that aliases have added.
    aliased: usize,
    /// What the parser would be keeping at this point of the document.
    kept: usize,
    /// The size of each of the document's anchors, by the parser's number for it.
    anchors: HashMap<usize, usize>,
    open: Vec<Collection>,
    all_anchors: usize,
    documents: usize,
}

struct Collection {
    /// The file's size before this list or map.
    start: usize,
    anchor: Option<usize>,
    /// How many anchors each node in here is part of.
    anchors: usize,
    /// How many merged values each node in here is part of.
    merges: usize,
    /// The part of [`Cost::kept`] that is freed at this map's end.
    kept: usize,
    next: Place,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Item,
    Key,
    Value,
    /// The value of the merge key, `<<`.
    Merged,
}

impl Cost {
    fn add(&mut self, event: &Event) -> Result<(), String> {
        match event {
            Event::DocumentStart(..) => {
                (self.kept, self.anchors) = Default::default();
                self.size += NODE_SIZE;
                self.documents += 1;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                if let Some(closed) = self.open.pop() {
                    self.kept -= closed.kept;
                    self.anchors.extend(closed.anchor.map(|id| (id, self.size - closed.start)));
                }
            }
            _ if event.is_node() => self.add_node(event),
            _ => {}
        }
        if event.scalar().is_some_and(|(text, _)| text.len() > MAX_SCALAR_MIB << 20) {
            Err(format!("a value is longer than {MAX_SCALAR_MIB} MiB"))
        } else if self.open.len() > MAX_DEPTH {
            Err(format!("nested more than {MAX_DEPTH} levels deep"))
        } else if self.size > self.max_size && self.aliased > self.size / 2 {
            Err(format!("aliases expand the file to more than {} MiB", self.max_size >> 20))
        } else if self.size > self.max_size {
            Err("the file has too many values; split it".into())
        } else if self.all_anchors.saturating_mul(self.documents) > MAX_ANCHORS_TIMES_DOCUMENTS {
            Err("the file has too many documents and anchors; split it".into())
        } else if self.kept > MAX_KEPT_SIZE {
            let limit = MAX_KEPT_SIZE >> 20;
            Err(format!("anchors, aliases and keys take more than {limit} MiB in one document"))
        } else {
            Ok(())
        }
    }

    fn add_node(&mut self, event: &Event) {
        let (start, anchor) = (self.size, event.anchor_id());
        let text = event.scalar().map(|(text, _)| text);
        let tag = event.tag().map_or(0, |tag| tag.handle().len() + tag.suffix().len());
        let aliased = event.alias_id().and_then(|id| self.anchors.get(&id).copied());
        let size = aliased.unwrap_or(NODE_SIZE + tag + text.map_or(0, str::len));

        let (mut anchors, mut merges) = (usize::from(anchor.is_some()), 0);
        self.all_anchors += anchors;
        if let Some(parent) = self.open.last_mut() {
            // A key that is a list or a map costs the parser as much as a merged value.
            let is_key = parent.next == Place::Key;
            let is_merged = parent.next == Place::Merged || (is_key && text.is_none());
            let kept = size * if is_merged { MERGE_WEIGHT } else { usize::from(is_key) };
            parent.kept += kept;
            self.kept += kept + size * parent.merges * MERGE_WEIGHT;
            (anchors, merges) = (anchors + parent.anchors, parent.merges + usize::from(is_merged));
            parent.next = match parent.next {
                Place::Item => Place::Item,
                // A tag or an alias can also make a merge key.
                Place::Key if tag > 0 || text.is_none_or(|key| key == "<<") => Place::Merged,
                Place::Key => Place::Value,
                Place::Value | Place::Merged => Place::Key,
            };
        }
        self.kept += size * anchors;
        // Each merge around a node means another pass over it.
        self.size += size * (1 + merges);
        self.aliased += aliased.unwrap_or(0) * (1 + merges);

        let next = match event {
            Event::SequenceStart(..) => Place::Item,
            Event::MappingStart(..) => Place::Key,
            _ => return self.anchors.extend(anchor.map(|id| (id, size))),
        };
        self.open.push(Collection { start, anchor, anchors, merges, kept: 0, next });
    }
}
