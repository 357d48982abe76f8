//! The router's HTTP and gRPC server. Each API only translates between its clients and the engine.

mod grpc;
mod http;
mod server;

pub use http::CorsConfig;
pub use server::{Listeners, ServerConfig, serve};
