//! A client of the gateway that breaks the providers in one way after another, and prints what it gets.

use std::time::{Duration, Instant};

use anyhow::Context;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;

use crate::gateway::{Completion, IDEMPOTENCY_KEY};
use crate::stand_in::StandIn;

pub async fn run(url: &str, primary: &StandIn, secondary: &StandIn) -> anyhow::Result<()> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    let ask = |max_tokens| client.post(url).json(&Completion { prompt: "to be or not".to_owned(), max_tokens });
    let show = async |request| show(request, primary, secondary).await;

    println!("An answer is streamed.");
    show(ask(100)).await?;

    println!("With an idempotency key, a POST is repeated after a 429, as late as Retry-After says.");
    primary.fail(StatusCode::TOO_MANY_REQUESTS, 1);
    show(ask(100).header(IDEMPOTENCY_KEY, "answer-2")).await?;

    println!("Without a key it is not repeated, and the second provider answers.");
    primary.fail(StatusCode::INTERNAL_SERVER_ERROR, 1);
    show(ask(100)).await?;

    println!("Each provider allows 60,000 tokens a minute, so it takes one request for 50,000.");
    for _ in 0..3 {
        show(ask(50_000)).await?;
    }

    println!("The first provider goes down. Once it is ejected, it is left alone.");
    primary.fail(StatusCode::BAD_GATEWAY, u32::MAX);
    while !is_ejected("primary")? {
        ask(100).send().await?.bytes().await?;
    }
    println!("  it took {} failed requests", primary.take_requests());
    secondary.take_requests();
    show(ask(100)).await?;

    println!("Both are down. Once the circuit is open, neither is asked.");
    secondary.fail(StatusCode::BAD_GATEWAY, u32::MAX);
    let wait = loop {
        match break_left()? {
            Some(wait) => break wait,
            None => drop(ask(100).send().await?.bytes().await?),
        }
    };
    println!("  it took {} failed requests", primary.take_requests() + secondary.take_requests());
    show(ask(100)).await?;

    println!("Both are back. When the break ends, in {wait:.0?}, a probe closes the circuit.");
    primary.recover();
    secondary.recover();
    tokio::time::sleep(wait).await;
    show(ask(100)).await
}

fn is_ejected(provider: &str) -> anyhow::Result<bool> {
    let snapshot = resilience::registry().snapshot();
    Ok(snapshot
        .replica_set("providers")
        .and_then(|set| set.replica(provider))
        .context("no such provider")?
        .is_ejected())
}

/// The time until the circuit's next probe, while it is open.
fn break_left() -> anyhow::Result<Option<Duration>> {
    Ok(resilience::registry().snapshot().circuit("completions").context("no such circuit")?.retry_after)
}

async fn show(request: reqwest::RequestBuilder, primary: &StandIn, secondary: &StandIn) -> anyhow::Result<()> {
    let started = Instant::now();
    let mut response = request.send().await?;
    let mut line = response.status().as_u16().to_string();
    for (label, header) in [("from", "X-Provider"), ("retry after", RETRY_AFTER.as_str())] {
        if let Some(value) = response.headers().get(header) {
            line += &format!(" {label} {}", value.to_str()?);
        }
    }
    let mut parts = Vec::new();
    while let Some(part) = response.chunk().await? {
        parts.push(String::from_utf8_lossy(&part).replace("data: ", "").trim().replace("\n\n", " "));
    }
    let (first, second, millis) = (primary.take_requests(), secondary.take_requests(), started.elapsed().as_millis());
    println!("  {line}: {} [requests: primary {first}, secondary {second}] in {millis} ms", parts.join(" "));
    Ok(())
}
