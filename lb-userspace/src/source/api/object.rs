//! Single JSON requests, for objects that are read or written rather than watched.

use http::{Method, Request, header::CONTENT_TYPE};
use kube::client::Body;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Client, error::ApiError, request::read_whole};

const JSON: &str = "application/json";
const STRATEGIC_MERGE: &str = "application/strategic-merge-patch+json";
const APPLY: &str = "application/apply-patch+yaml";

pub async fn get<T: DeserializeOwned>(client: &Client, route: &str) -> Result<T, ApiError> {
    let object = send(client, Method::GET, route, JSON, None).await?;
    serde_json::from_value(object).map_err(ApiError::unreadable)
}

pub async fn post(client: &Client, route: &str, object: &impl Serialize) -> Result<(), ApiError> {
    let body = serde_json::to_value(object).map_err(ApiError::connection)?;
    send(client, Method::POST, route, JSON, Some(body)).await.map(drop)
}

/// Sends a strategic merge patch, which merges lists such as `containers` and `env` by name.
pub async fn patch(client: &Client, route: &str, patch: &impl Serialize) -> Result<(), ApiError> {
    let body = serde_json::to_value(patch).map_err(ApiError::connection)?;
    send(client, Method::PATCH, route, STRATEGIC_MERGE, Some(body)).await.map(drop)
}

/// Creates or changes an object by server-side apply. It fails with 409 rather than change a field
/// that another manager has set.
pub async fn apply(
    client: &Client,
    route: &str,
    manager: &str,
    object: &Value,
) -> Result<(), ApiError> {
    let route = format!("{route}?fieldManager={manager}");
    send(client, Method::PATCH, &route, APPLY, Some(object.clone())).await.map(drop)
}

/// Works like [`apply`], but takes over the fields that another manager has set.
pub async fn force_apply(
    client: &Client,
    route: &str,
    manager: &str,
    object: &Value,
) -> Result<(), ApiError> {
    apply(client, route, &format!("{manager}&force=true"), object).await
}

async fn send(
    client: &Client,
    method: Method,
    route: &str,
    content_type: &str,
    body: Option<Value>,
) -> Result<Value, ApiError> {
    let body = body.map_or_else(Body::empty, |body| body.to_string().into_bytes().into());
    let request = Request::builder().method(method).uri(route).header(CONTENT_TYPE, content_type);
    let request = request.body(body).map_err(ApiError::connection)?;
    let response = client.send(request).await?;
    let code = response.status();
    let body = serde_json::from_slice(&read_whole(response).await?);
    match code.is_success() {
        true => body.map_err(ApiError::unreadable),
        false => Err(ApiError::refused(&body.unwrap_or_default(), Some(code.as_u16()), None)),
    }
}
