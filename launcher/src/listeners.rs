//! Opens the server's ports.

use crate::flags::NetworkFlags;
use anyhow::{Context, Result};
use lorabay_router::Listeners;
use socket2::{SockRef, TcpKeepalive};
use std::time::Duration;
use tokio::net::{TcpListener, TcpSocket, lookup_host};

const BACKLOG: u32 = 4096;
/// A connection is closed once its client has acknowledged nothing for this long.
const DEAD_CLIENT_TIMEOUT: Duration = Duration::from_secs(600);

pub async fn bind(flags: &NetworkFlags) -> Result<Listeners> {
    let host = &flags.hostname;
    let bind_port = async |port| {
        listen(host, port).await.with_context(|| format!("cannot listen on {host}:{port}"))
    };
    let http = bind_port(flags.port).await?;
    let grpc = match flags.grpc_port {
        Some(port) => Some(bind_port(port).await?),
        None => None,
    };
    Ok(Listeners { http, grpc })
}

async fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let address = lookup_host((host, port)).await?.next().context("it has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Connections inherit these options. A client that vanishes or never reads would otherwise
    // hold its buffers for good.
    let options = SockRef::from(&socket);
    options.set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_CLIENT_TIMEOUT / 2))?;
    options.set_tcp_user_timeout(Some(DEAD_CLIENT_TIMEOUT))?;
    socket.bind(address)?;
    Ok(socket.listen(BACKLOG)?)
}
