//! The dashboard: one page that holds no data and loads nothing but the endpoints beside it.

use std::hash::{BuildHasher, RandomState};

use axum::http::header;
use axum::response::{Html, IntoResponse};

const SCRIPT: &str = concat!(
    include_str!("words.js"),
    include_str!("card.js"),
    include_str!("policy.js"),
    include_str!("replicas.js"),
    include_str!("board.js"),
    include_str!("dialogs.js"),
    include_str!("settings.js"),
    include_str!("main.js"),
);

/// Only the page's own script and style run, and the browser refuses to turn any text into markup.
pub(super) async fn serve() -> impl IntoResponse {
    // Its keys come from the operating system's randomness.
    let secret = RandomState::new();
    let nonce = format!("{:016x}{:016x}", secret.hash_one(0), secret.hash_one(1));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    let page = include_str!("index.html")
        .replace("{nonce}", &nonce)
        .replace("{style}", include_str!("style.css"))
        .replace("{script}", SCRIPT);
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(page))
}
