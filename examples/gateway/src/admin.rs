//! The dashboard and the admin endpoints, on a port of their own.

use std::net::SocketAddr;

use anyhow::{Context, anyhow};
use resilience::Registry;
use resilience::admin::Admin;
use tokio::net::TcpListener;

const TOKEN_VARIABLE: &str = "GATEWAY_ADMIN_TOKEN";

pub struct Dashboard {
    address: SocketAddr,
    /// Only if it was made here, so that nobody knows it yet.
    token: Option<String>,
}

impl Dashboard {
    pub fn start(registry: &Registry, listener: TcpListener) -> anyhow::Result<Self> {
        let given = std::env::var_os(TOKEN_VARIABLE).map(|token| token.to_string_lossy().into_owned());
        let token = given.clone().map_or_else(random_token, Ok)?;
        let admin = Admin::new(registry, &token).with_context(|| format!("{TOKEN_VARIABLE} cannot be used"))?;
        let address = listener.local_addr()?;
        tokio::spawn(axum::serve(listener, admin.router()).into_future());
        Ok(Self { address, token: given.is_none().then_some(token) })
    }

    pub fn announce(&self) {
        println!("dashboard on http://{}", self.address);
        self.token.iter().for_each(|token| println!("admin token: {token}"));
    }
}

fn random_token() -> anyhow::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("cannot make an admin token: {error}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
