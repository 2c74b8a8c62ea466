//! The status page: one document that loads nothing but `/status`, and whose policy allows no other script.

use std::sync::LazyLock;

use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{Html, IntoResponse};
use sha2::{Digest, Sha256};

const SCRIPT: &str = include_str!("page.js");

static PAGE: LazyLock<String> =
    LazyLock::new(|| include_str!("page.html").replace("<script></script>", &format!("<script>{SCRIPT}</script>")));

pub(super) async fn get_page() -> impl IntoResponse {
    let script_hash = openssl::base64::encode_block(&Sha256::digest(SCRIPT));
    let policy = format!(
        "default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
    );
    ([(CONTENT_SECURITY_POLICY, policy)], Html(PAGE.as_str()))
}
