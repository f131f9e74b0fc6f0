//! Faults in the input, for the log and for `nearside status`.

use std::{fmt, path::Path, sync::Arc};

use super::Service;
use crate::util::text::Printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Severity {
    /// The input is probably not what its author meant, but all of it is served.
    Warning,
    Error,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Warning => "warning",
            Self::Error => "error",
        }
    }
}

/// Something wrong with the input, and where it is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub severity: Severity,
    pub file: Option<Arc<Path>>,
    /// The object at fault, such as `Service default/web`.
    pub object: Option<String>,
    /// The field at fault, such as `spec.ports[0].port`.
    pub field: Option<String>,
    pub message: String,
}

impl Problem {
    pub fn in_file(file: &Path, message: impl fmt::Display) -> Self {
        Self {
            severity: Severity::Error,
            file: Some(file.into()),
            object: None,
            field: None,
            message: message.to_string(),
        }
    }

    pub fn into_warning(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }

    pub fn of_service(service: &Service, message: String) -> Self {
        let (file, object) = (service.file.clone(), Some(service.title()));
        Self { severity: Severity::Error, file, object, field: None, message }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

/// Prints one line. Control characters are escaped, so input cannot drive a terminal or forge a
/// log.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.as_ref().map(|file| file.to_string_lossy());
        let parts =
            [file.as_deref(), self.object.as_deref(), self.field.as_deref(), Some(&self.message)];
        let line = parts.into_iter().flatten().collect::<Vec<_>>().join(": ");
        Printable(line).fmt(f)
    }
}
