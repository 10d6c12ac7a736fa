//! A reverse proxy that sends `/NAME/rest` to `URL/rest` under the policy NAME.

mod admin;
mod demo;
mod proxy;
mod traffic;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Context;
use axum::serve::ListenerExt;
use clap::Parser;
use resilience::Config;
use resilience::fleet::Store;
use tokio::net::TcpListener;

use admin::Dashboard;
use proxy::Upstream;

/// A reverse proxy that sends /NAME/rest to URL/rest under the policy NAME.
///
/// Without --upstream it starts flaky services of its own, sends itself traffic, serves the dashboard and prints
/// commands to try.
#[derive(Parser)]
struct Arguments {
    /// The policies, in TOML, YAML or JSON. Edits apply while the gateway runs
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Where to accept requests
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,

    /// A service and its address, such as orders=http://127.0.0.1:9000/v1. Repeat the name for each of its replicas
    #[arg(long = "upstream", value_name = "NAME=URL", num_args = 1.., requires = "config")]
    upstreams: Vec<Upstream>,

    /// Where to serve the dashboard and the admin endpoints. Their token is GATEWAY_ADMIN_TOKEN, or else a random one
    #[arg(long, value_name = "ADDR")]
    admin: Option<SocketAddr>,

    /// The Redis through which gateways share the circuits and rate limits that say `shared = true`
    #[arg(long, value_name = "URL")]
    redis: Option<String>,

    /// The number of gateways that are expected to share them
    #[arg(long, value_name = "N", default_value_t = 2, requires = "redis")]
    instances: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();

    let registry = resilience::registry();
    if let Some(url) = &arguments.redis {
        registry.join_fleet(Store::url(url)?, "gateway", arguments.instances)?;
    }
    match &arguments.config {
        Some(path) => drop(registry.watch_with(path, Config::with_env)?),
        None => registry.apply(Config::from_toml(demo::POLICIES)?.with_env()?)?,
    }

    let is_demo = arguments.upstreams.is_empty();
    let upstreams = if is_demo { demo::start_upstreams().await? } else { arguments.upstreams };
    let app = proxy::router(&registry, &upstreams)?;

    let listener = listen(arguments.listen).await?;
    let dashboard = match arguments.admin.or(is_demo.then_some((Ipv4Addr::LOCALHOST, 0).into())) {
        Some(address) => Some(Dashboard::start(&registry, listen(address).await?)?),
        None => None,
    };

    let address = listener.local_addr()?;
    println!("listening on http://{address}");
    dashboard.iter().for_each(Dashboard::announce);
    if is_demo {
        traffic::send_to(address)?;
        demo::print_commands(address);
    }
    Ok(axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), app).await?)
}

async fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
