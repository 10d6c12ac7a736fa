//! A gateway to two language-model providers. It starts stand-ins for both, and walks through their failures.

mod gateway;
mod stand_in;
mod tour;

use std::time::Duration;

use axum::Router;
use clap::Parser;
use resilience::Event;
use tokio::net::TcpListener;

use gateway::Provider;
use stand_in::StandIn;

/// A gateway to two language-model providers. It starts stand-ins for both, and walks through their failures.
#[derive(Parser)]
struct Arguments {
    /// How long calls are refused once both providers are down
    #[arg(long, value_name = "DURATION", default_value = "45s", value_parser = humantime::parse_duration)]
    open_for: Duration,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { open_for } = Arguments::parse();
    resilience::registry().on_event(|event| {
        if let Event::StateChanged { circuit, to, cause, .. } = event {
            println!("  log: circuit {circuit} is {} ({})", to.as_str(), cause.as_str());
        }
    });

    let (primary, secondary) = (StandIn::default(), StandIn::default());
    let providers = vec![
        Provider::new("primary", serve(primary.router()).await?)?,
        Provider::new("secondary", serve(secondary.router()).await?)?,
    ];
    let url = serve(gateway::router(providers, open_for)?).await?;
    tour::run(&url, &primary, &secondary).await
}

/// Serves on a free port of loopback, and returns the URL for completions.
async fn serve(app: Router) -> anyhow::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}{}", listener.local_addr()?, gateway::PATH);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(url)
}
