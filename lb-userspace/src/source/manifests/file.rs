//! Reads and parses one manifest file.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use k8s_openapi::{
    api::{core::v1::Service, discovery::v1::EndpointSlice, networking::v1::ServiceCIDR},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{NonFiniteFloatPolicy, UserMessageFormatter};

use crate::{
    cluster::{Kind, Name, Object, Problem, Severity},
    source::decode::decode,
};

const MAX_FILE_MIB: u64 = 16;

#[derive(Default)]
pub struct Content {
    pub objects: Vec<Object>,
    pub problems: Vec<Problem>,
    /// The objects that the file names but that could not be decoded.
    pub broken: HashSet<(Kind, Name)>,
    /// Whether the file as a whole could not be read or parsed.
    pub is_unreadable: bool,
}

impl Content {
    pub fn unreadable(path: &Path, why: impl std::fmt::Display) -> Self {
        Self { problems: vec![Problem::in_file(path, why)], is_unreadable: true, ..Self::default() }
    }
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("larger than {MAX_FILE_MIB} MiB; split it")));
    }
    Ok(bytes)
}

/// Parses a file's YAML or JSON. A file with a syntax error anywhere yields no objects at all.
pub fn parse(path: &Path, bytes: &[u8]) -> Content {
    // Byte order marks are removed everywhere, because joining files with `cat` leaves them in the
    // middle.
    let text = encoding_rs::UTF_8.decode(bytes).0.replace('\u{feff}', "");
    let mut reader = Reader { path: path.into(), content: Content::default(), documents: 0 };
    let outcome = if path
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
    {
        reader.read_all(serde_json::Deserializer::from_str(&text).into_iter())
    } else {
        // The limit on the file's size already bounds these three counts. The parser's limits on
        // aliases and nesting stay in force.
        let budget = serde_saphyr::budget! {
            max_documents: usize::MAX, max_events: usize::MAX, max_nodes: usize::MAX,
        };
        let options = serde_saphyr::options! { budget: budget, with_snippet: false, non_finite_float_policy: NonFiniteFloatPolicy::AsString };
        let mut text = text.as_bytes();
        let documents = serde_saphyr::read_with_options(&mut text, options);
        reader.read_all(
            documents.map(|read| read.map_err(|e| e.render_with_formatter(&UserMessageFormatter))),
        )
    };
    let mut content = match outcome {
        Ok(()) => reader.content,
        Err(message) => Content::unreadable(path, message),
    };
    let warning = |why: &str| Problem::in_file(path, why).into_warning();
    if bytes.is_empty() {
        content.problems.push(warning("empty"));
    } else if !content.problems.is_empty()
        && let Some(line) = line_with_a_no_break_space(&text)
    {
        content
            .problems
            .push(warning(&format!("line {line} has a no-break space; type a plain one")));
    }
    content
}

/// Finds the first no-break space outside a comment. Text pasted from a web page often has them,
/// and they cause errors on lines that look correct.
fn line_with_a_no_break_space(text: &str) -> Option<usize> {
    let has_one = |line: &str| line.chars().take_while(|&c| c != '#').any(|c| c == '\u{a0}');
    text.lines().position(has_one).map(|index| index + 1)
}

struct Reader {
    path: Arc<Path>,
    content: Content,
    documents: usize,
}

impl Reader {
    fn read_all<E: ToString>(
        &mut self,
        documents: impl Iterator<Item = Result<Value, E>>,
    ) -> Result<(), String> {
        for document in documents {
            let document = document.map_err(|error| error.to_string())?;
            self.documents += usize::from(!document.is_null());
            self.read(&document, None);
        }
        Ok(())
    }

    /// Reads one document or list item. `implied` is the `apiVersion` and `kind` that the items of
    /// a typed list, such as a `NodeList`, may omit.
    fn read(&mut self, value: &Value, implied: Option<(&str, &str)>) {
        match value {
            Value::Null => return,
            Value::Array(items) => return items.iter().for_each(|item| self.read(item, implied)),
            _ => {}
        }
        let Some(kind_name) = value["kind"].as_str().or(implied.map(|(_, kind)| kind)) else {
            return self.report(Severity::Error, value, "kind", "missing");
        };
        let version = value["apiVersion"].as_str().or(implied.map(|(version, _)| version));
        let version = version.unwrap_or_default();
        if let Some(item_kind) = kind_name.strip_suffix("List")
            && let Some(items) = value.get("items")
        {
            return self.read(items, (!item_kind.is_empty()).then_some((version, item_kind)));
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
                self.report(Severity::Error, value, "kind", &format!("write {}", kind.name()));
            }
            Some(kind) if !kind.api_versions().contains(&version) => {
                let message = format!("write {}", kind.api_versions().join(" or "));
                self.report(Severity::Error, value, "apiVersion", &message);
            }
            Some(kind) => self.read_object(kind, value),
            None if (version, kind_name) == ("v1", "Endpoints") => {
                self.report(Severity::Warning, value, "kind", "not read; write an EndpointSlice");
            }
            None if group == Kind::Slice.group()
                || !kind_name.chars().all(|c| c.is_ascii_alphanumeric()) =>
            {
                self.report(Severity::Error, value, "kind", "no such kind");
            }
            None => {}
        }
    }

    fn read_object(&mut self, kind: Kind, value: &Value) {
        let unknown = match kind {
            Kind::Service => unknown_fields::<Service>(value, ""),
            Kind::Slice => unknown_fields::<EndpointSlice>(value, ""),
            Kind::ServiceCidr => unknown_fields::<ServiceCIDR>(value, ""),
            Kind::Import | Kind::Node => {
                unknown_fields::<ObjectMeta>(&value["metadata"], "metadata.")
            }
        };
        for field in unknown {
            self.report(Severity::Warning, value, &field, "unknown field");
        }
        let mut decoded = decode(kind, value, Some(&self.path));
        if decoded.name.is_none() {
            let place = format!("{} in document {}", kind.name(), self.documents);
            decoded.problems.iter_mut().for_each(|problem| problem.object = Some(place.clone()));
        }
        if decoded.object.is_none() && decoded.problems.iter().any(Problem::is_error) {
            self.content.broken.extend(decoded.name.map(|name| (kind, name)));
        }
        self.content.objects.extend(decoded.object);
        self.content.problems.extend(decoded.problems);
    }

    fn report(&mut self, severity: Severity, value: &Value, field: &str, message: &str) {
        let kind = value["kind"].as_str().unwrap_or("object");
        let metadata = |key| value["metadata"][key].as_str();
        let is_namespaced = Kind::ALL.iter().all(|k| k.name() != kind || k.is_namespaced());
        let object = match metadata("name") {
            None => format!("document {}", self.documents),
            Some(name) if !is_namespaced => format!("{kind} {name}"),
            Some(name) => format!("{kind} {}/{name}", metadata("namespace").unwrap_or("default")),
        };
        self.content.problems.push(Problem {
            severity,
            object: Some(object),
            field: Some(field.into()),
            ..Problem::in_file(&self.path, message)
        });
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
