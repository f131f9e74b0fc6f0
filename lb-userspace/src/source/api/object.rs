//! Single requests in JSON, for what is not watched.

use http::{Method, Request, header::CONTENT_TYPE};
use kube::client::Body;
use serde_json::Value;

use super::{Client, fault::Fault, request::read_whole};

/// A `PATCH` is a strategic merge.
pub async fn call(
    client: &Client,
    method: Method,
    route: &str,
    body: Option<Value>,
) -> Result<Value, Fault> {
    let content_type = match method {
        Method::PATCH => "application/strategic-merge-patch+json",
        _ => "application/json",
    };
    let body = body.map_or_else(Body::empty, |body| body.to_string().into_bytes().into());
    let request = Request::builder().method(method).uri(route).header(CONTENT_TYPE, content_type);
    let request = request.body(body).map_err(Fault::connection)?;
    let response = client.send(request).await?;
    let code = response.status();
    let answer = serde_json::from_slice(&read_whole(response).await?);
    match code.is_success() {
        true => answer.map_err(Fault::unreadable),
        false => Err(Fault::refused(&answer.unwrap_or_default(), Some(code.as_u16()), None)),
    }
}
