//! A reverse proxy that sends `/NAME/rest` to `URL/rest` under the policy NAME.

mod demo;
mod proxy;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use axum::serve::ListenerExt;
use clap::Parser;
use resilience::Config;
use tokio::net::TcpListener;

use proxy::Upstream;

/// A reverse proxy that sends /NAME/rest to URL/rest under the policy NAME.
///
/// Without --upstream it starts flaky services of its own, and prints commands to try.
#[derive(Parser)]
struct Arguments {
    /// The policies, in TOML, YAML or JSON. Edits apply while the gateway runs
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Where to accept requests
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,

    /// A service and its address, such as orders=http://127.0.0.1:9000/v1
    #[arg(long = "upstream", value_name = "NAME=URL", num_args = 1.., requires = "config")]
    upstreams: Vec<Upstream>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();

    let registry = resilience::registry();
    match &arguments.config {
        Some(path) => drop(registry.watch_with(path, Config::with_env)?),
        None => registry.apply(Config::from_toml(demo::POLICIES)?.with_env()?)?,
    }

    let is_demo = arguments.upstreams.is_empty();
    let upstreams = if is_demo { demo::start_upstreams().await? } else { arguments.upstreams };
    let app = proxy::router(&registry, &upstreams)?;

    let listener = TcpListener::bind(arguments.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", arguments.listen))?;
    let address = listener.local_addr()?;
    println!("listening on http://{address}");
    if is_demo {
        demo::print_commands(address);
    }
    Ok(axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), app).await?)
}
