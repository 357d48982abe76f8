//! Parses the flags of `lorabay serve`. Each topic has one group of flags.
//!
//! The groups that the engine reads are its configuration, and are in [`lorabay_engine::config`].

mod access;
pub mod compat;
mod device;
mod model;
mod network;
mod quantize;
mod shard_settings;
mod weight_cache;

pub use network::NetworkFlags;

use crate::telemetry::TelemetryFlags;
use anyhow::Result;
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches, Parser};
use lorabay_engine::config::{
    AdapterFlags, ChatFlags, EngineConfig, FaultFlags, GenerationFlags, ImageFlags, LimitFlags,
    Storage, StorageFlags,
};
use lorabay_router::ServerConfig;
use std::ffi::OsString;
use std::path::Path;

const COMMAND_NAME: &str = "lorabay serve";

/// Serves a base model, and any LoRA adapter that a request names.
#[derive(Parser)]
#[command(name = COMMAND_NAME, version, allow_negative_numbers = true)]
pub struct Flags {
    #[command(flatten, next_help_heading = "Model")]
    pub model: model::ModelFlags,
    #[command(flatten, next_help_heading = "Network")]
    pub network: NetworkFlags,
    #[command(flatten, next_help_heading = "Devices")]
    pub device: device::DeviceFlags,
    #[command(flatten, next_help_heading = "Generation")]
    generation: GenerationFlags,
    #[command(flatten, next_help_heading = "Adapters")]
    adapters: AdapterFlags,
    #[command(flatten, next_help_heading = "Adapters")]
    storage: StorageFlags,
    #[command(flatten, next_help_heading = "Limits")]
    limits: LimitFlags,
    #[command(flatten, next_help_heading = "Chat")]
    chat: ChatFlags,
    #[command(flatten, next_help_heading = "Images")]
    images: ImageFlags,
    #[command(flatten, next_help_heading = "Access")]
    access: access::AccessFlags,
    #[command(flatten, next_help_heading = "Faults")]
    faults: FaultFlags,
    #[command(flatten, next_help_heading = "Logs and traces")]
    pub telemetry: TelemetryFlags,
}

impl Flags {
    /// Parses a command line without the program's name. The matches are for [`compat::check`].
    pub fn parse_arguments(arguments: Vec<OsString>) -> Result<(Self, ArgMatches), clap::Error> {
        let command = Self::command()
            .args(compat::arguments())
            .mut_args(ignore_empty_variable)
            .mut_args(compat::add_underscore_aliases);
        let mut command_line = vec![COMMAND_NAME.into()];
        command_line.extend(arguments.into_iter().map(compat::expand_short_flag));
        let matches = command.try_get_matches_from(command_line)?;
        Ok((Self::from_arg_matches(&matches)?, matches))
    }

    /// Resolves the storage defaults, which depend on the model and on who can reach the server.
    pub fn storage(&self, is_loopback: bool, temporary_data_dir: &Path) -> Result<Storage> {
        let has_tenants = self.access.has_tenants();
        self.storage.resolve(self.model.id(), is_loopback, has_tenants, temporary_data_dir)
    }

    /// Builds the router's configuration, and checks what can be checked before the model loads.
    pub fn router_config(&self, is_loopback: bool, storage: &Storage) -> Result<ServerConfig> {
        self.model.validate()?;
        let engine = EngineConfig {
            model_id: self.model.id().into(),
            served_model_name: self.model.served_name().into(),
            generation: self.generation.clone(),
            adapters: self.adapters.clone(),
            catalog: self.adapters.read_catalog()?,
            storage: storage.clone(),
            limits: self.limits.clone(),
            chat: self.chat.clone(),
            images: self.images.clone(),
            access: self.access.access_control(is_loopback)?,
            faults: self.faults.clone(),
        };
        engine.validate()?;
        Ok(ServerConfig { engine, cors: self.access.cors().layer()? })
    }
}

/// Treats an empty environment variable as unset. Compose files and Helm charts pass a setting
/// without a value in that way.
fn ignore_empty_variable(flag: Arg) -> Arg {
    let value = flag.get_env().and_then(std::env::var_os);
    if value.is_some_and(|value| value.is_empty()) { flag.env(None) } else { flag }
}
