//! Defines the flags that say where the server listens.

use clap::Args;

#[derive(Args)]
pub struct NetworkFlags {
    /// The address to listen on
    #[arg(long, visible_alias = "host", default_value = "127.0.0.1")]
    pub hostname: String,
    /// The HTTP port. 0 picks a free one
    #[arg(long, short, env, default_value_t = 3000)]
    pub port: u16,
    /// Also serves JetStream's gRPC services, on this port
    #[arg(long, value_name = "PORT")]
    pub grpc_port: Option<u16>,
}
