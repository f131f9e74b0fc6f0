//! Finds the objects in a file's documents and lists, and decodes those that nearside uses.

use std::{path::Path, sync::Arc};

use k8s_openapi::{
    api::{core::v1::Service, discovery::v1::EndpointSlice, networking::v1::ServiceCIDR},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    file::Content,
    json::{self, Head},
    problems::{Shortlist, digest, shortened},
};
use crate::{
    cluster::{Kind, Problem, Severity},
    source::decode::decode,
};

/// A file with this many errors is no manifest, and is not read to its end.
const MAX_ERRORS: usize = 10_000;
/// Each list within a list means another pass over its text.
const MAX_NESTED_LISTS: usize = 8;

pub struct Reader {
    path: Arc<Path>,
    content: Content,
    problems: Shortlist,
    first_error: Option<Problem>,
    errors: usize,
    documents: usize,
}

impl Reader {
    pub fn new(path: &Path) -> Self {
        let (content, problems, first_error, errors, documents) = Default::default();
        Self { path: path.into(), content, problems, first_error, errors, documents }
    }

    /// Takes the valid JSON of one document. An error means that the whole file is unusable.
    pub fn read_document(&mut self, json: &str) -> Result<(), String> {
        self.documents += usize::from(json != "null");
        self.read(json, None, 0)
    }

    pub fn finish(self) -> Content {
        Content { problems: self.problems.finish(&self.path), ..self.content }
    }

    /// Reads one document or list item. `implied` is the `apiVersion` and `kind` that the items of
    /// a typed list, such as a `NodeList`, may omit.
    fn read(
        &mut self,
        json: &str,
        implied: Option<(&str, &str)>,
        depth: usize,
    ) -> Result<(), String> {
        if depth > MAX_NESTED_LISTS {
            return Err(format!("document {}: lists are nested too deeply", self.documents));
        }
        match json.as_bytes().first() {
            Some(b'n') => {}
            Some(b'[') => json::for_each_item(json, |item| self.read(item, implied, depth + 1))?,
            Some(b'{') => match serde_json::from_str(json) {
                Ok(head) => self.read_map(json, &head, implied, depth)?,
                Err(error) => self.fail(self.document(), None, &json::cause(error)),
            },
            _ => self.fail(
                self.document(),
                None,
                "expected an object with a kind, not a single value",
            ),
        }
        match self.first_error.as_ref().filter(|_| self.errors >= MAX_ERRORS) {
            Some(Problem { object, field, message, .. }) => {
                let parts = object.iter().chain(field).chain([message]).map(|part| shortened(part));
                let first = Vec::from_iter(parts).join(": ");
                Err(format!(
                    "not read, as it has {MAX_ERRORS} errors or more; the first is {first}"
                ))
            }
            None => Ok(()),
        }
    }

    fn read_map(
        &mut self,
        json: &str,
        head: &Head,
        implied: Option<(&str, &str)>,
        depth: usize,
    ) -> Result<(), String> {
        // These are shortened because a list's version and kind are examined again for each of its
        // items, so a very long one would be slow.
        let [own_version, own_kind] =
            [head.api_version, head.kind].map(|field| json::text(field).map(|t| shortened(&t)));
        let Some(kind_name) = own_kind.as_deref().or(implied.map(|(_, kind)| kind)) else {
            self.fail(self.title(head), Some("kind"), "missing");
            return Ok(());
        };
        let version = own_version.as_deref().or(implied.map(|(version, _)| version));
        let version = version.unwrap_or_default();
        if let Some(item_kind) = kind_name.strip_suffix("List") {
            let implied = (!item_kind.is_empty()).then_some((version, item_kind));
            return head.items.map_or(Ok(()), |items| self.read(items.get(), implied, depth + 1));
        }

        let group = version.split_once('/').map_or("", |(group, _)| group);
        let meant = Kind::ALL.into_iter().find(|kind| {
            // The group of a custom resource always has a dot. So a `Service` in such a group is a
            // different kind, while one with `apps/v1` is a mistake to report.
            kind.name().eq_ignore_ascii_case(kind_name.trim())
                && (group == kind.group() || !group.contains('.'))
        });
        match meant {
            Some(kind) if kind.name() != kind_name => {
                self.fail(self.title(head), Some("kind"), &format!("write {}", kind.name()));
            }
            Some(kind) if !kind.api_versions().contains(&version) => {
                let message = format!("write {}", kind.api_versions().join(" or "));
                self.fail(self.title(head), Some("apiVersion"), &message);
            }
            Some(kind) => self.read_object(kind, json, head),
            None if (version, kind_name) == ("v1", "Endpoints") => {
                self.warn(self.title(head), "kind", "not read; write an EndpointSlice");
            }
            None if group == Kind::Slice.group()
                || !kind_name.chars().all(|c| c.is_ascii_alphanumeric()) =>
            {
                self.fail(self.title(head), Some("kind"), "no such kind");
            }
            None => {}
        }
        Ok(())
    }

    fn read_object(&mut self, kind: Kind, json: &str, head: &Head) {
        let value =
            json::check_size(json).and_then(|()| serde_json::from_str(json).map_err(json::cause));
        let value: Value = match value {
            Ok(value) => value,
            Err(why) => {
                let (namespace, name) = head.name();
                let named = json!({ "metadata": { "namespace": namespace, "name": name } });
                self.content
                    .broken
                    .extend(decode(kind, &named, None).name.map(|name| (kind, name)));
                return self.fail(self.title(head), None, &why);
            }
        };
        let unknown = match kind {
            Kind::Service => unknown_fields::<Service>(&value, ""),
            Kind::Slice => unknown_fields::<EndpointSlice>(&value, ""),
            Kind::ServiceCidr => unknown_fields::<ServiceCIDR>(&value, ""),
            Kind::Import | Kind::Node => {
                unknown_fields::<ObjectMeta>(&value["metadata"], "metadata.")
            }
        };
        if !unknown.is_empty() {
            let title = self.title(head);
            unknown.into_iter().for_each(|field| self.warn(title.clone(), &field, "unknown field"));
        }
        let mut decoded = decode(kind, &value, Some(&self.path));
        if decoded.name.is_none() {
            let place = format!("{} in {}", kind.name(), self.document());
            decoded.problems.iter_mut().for_each(|problem| problem.object = Some(place.clone()));
        }
        if decoded.object.is_none() && decoded.problems.iter().any(Problem::is_error) {
            self.content.broken.extend(decoded.name.map(|name| (kind, name)));
        }
        self.content.objects.extend(decoded.object);
        decoded.problems.into_iter().for_each(|problem| self.add(problem));
    }

    fn document(&self) -> String {
        format!("document {}", self.documents)
    }

    fn title(&self, head: &Head) -> String {
        let kind = json::text(head.kind).unwrap_or_else(|| "object".into());
        let is_namespaced = Kind::ALL.iter().all(|k| k.name() != kind || k.is_namespaced());
        shortened(&match head.name() {
            (_, None) => self.document(),
            (_, Some(name)) if !is_namespaced => format!("{kind} {name}"),
            (namespace, Some(name)) => {
                format!("{kind} {}/{name}", namespace.as_deref().unwrap_or("default"))
            }
        })
    }

    fn fail(&mut self, object: String, field: Option<&str>, message: &str) {
        let (object, field) = (Some(object), field.map(String::from));
        self.add(Problem { object, field, ..Problem::in_file(&self.path, message) });
    }

    fn warn(&mut self, object: String, field: &str, message: &str) {
        let (severity, object, field) = (Severity::Warning, Some(object), Some(field.into()));
        self.add(Problem { severity, object, field, ..Problem::in_file(&self.path, message) });
    }

    fn add(&mut self, problem: Problem) {
        if problem.is_error() {
            self.errors += 1;
            self.content.errors.insert(digest(&problem));
            self.first_error.get_or_insert_with(|| problem.clone());
        }
        self.problems.add(problem);
    }
}

/// Returns the paths of the fields that `Schema` does not have. No API server has validated a
/// manifest, so a misspelt field would otherwise be ignored silently.
fn unknown_fields<Schema: DeserializeOwned>(value: &Value, prefix: &str) -> Vec<String> {
    fn render(path: &serde_ignored::Path) -> String {
        use serde_ignored::Path::{Map, NewtypeStruct, NewtypeVariant, Root, Seq, Some};
        match path {
            Root => String::new(),
            Seq { parent, index } => format!("{}[{index}]", render(parent)),
            Map { parent, key } => format!("{}.{key}", render(parent)),
            Some { parent } | NewtypeStruct { parent } | NewtypeVariant { parent } => {
                render(parent)
            }
        }
    }
    let mut unknown = Vec::new();
    // Errors are ignored here. The decoder reports bad values, and only in the fields that nearside
    // uses.
    let _: Result<Schema, _> = serde_ignored::deserialize(value, |path| {
        unknown.push(format!("{prefix}{}", render(&path).trim_start_matches('.')));
    });
    unknown
}
