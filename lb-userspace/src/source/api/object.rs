//! Single JSON requests, for objects that are read or written rather than watched.

use http::{Method, Request, header::CONTENT_TYPE};
use kube::client::Body;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Client, error::ApiError, request::read_whole};

pub async fn get<T: DeserializeOwned>(client: &Client, route: &str) -> Result<T, ApiError> {
    let object = send(client, Method::GET, route, None).await?;
    serde_json::from_value(object).map_err(ApiError::unreadable)
}

pub async fn post(client: &Client, route: &str, object: &impl Serialize) -> Result<(), ApiError> {
    let body = serde_json::to_value(object).map_err(ApiError::connection)?;
    send(client, Method::POST, route, Some(body)).await.map(drop)
}

/// Sends a strategic merge patch, which merges lists such as `containers` and `env` by name.
pub async fn patch(client: &Client, route: &str, patch: &impl Serialize) -> Result<(), ApiError> {
    let body = serde_json::to_value(patch).map_err(ApiError::connection)?;
    send(client, Method::PATCH, route, Some(body)).await.map(drop)
}

async fn send(
    client: &Client,
    method: Method,
    route: &str,
    body: Option<Value>,
) -> Result<Value, ApiError> {
    let content_type = match method {
        Method::PATCH => "application/strategic-merge-patch+json",
        _ => "application/json",
    };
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
