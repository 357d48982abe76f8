//! Sets up the log on stderr, and the export of traces over OTLP.

use crate::log::LogWriter;
use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::BoolishValueParser;
use opentelemetry::Key;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use std::io::{IsTerminal, stderr};
use std::time::Duration;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::{FilterFn, LevelFilter, Targets, filter_fn};
use tracing_subscriber::prelude::*;

/// The exit waits this long for the collector to take the last traces.
const EXPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// These are the router's log targets. In `LOG_LEVEL`, the first stands for all of them.
const ROUTER_CRATES: [&str; 6] = [
    "lorabay_router",
    "lorabay_engine",
    "lorabay_registry",
    "lorabay_scheduler",
    "lorabay_text",
    "lorabay_types",
];

#[derive(Args)]
pub struct TelemetryFlags {
    /// Logs one JSON object per line
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub json_output: bool,
    /// Sends traces to this OpenTelemetry collector, over gRPC
    #[arg(long, env, value_name = "URL", alias = "otlp-traces-endpoint")]
    otlp_endpoint: Option<String>,
}

pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Installs the global subscriber. It must be called within the runtime, which sends the
    /// traces.
    pub fn start(flags: &TelemetryFlags, log_writer: LogWriter) -> Result<Self> {
        let mut provider = None;
        let mut export_error = None;
        if !is_tracing_disabled() {
            if let Some(endpoint) = &flags.otlp_endpoint {
                provider = Some(tracer_provider(endpoint).context("cannot use --otlp-endpoint")?);
            } else if let Some(endpoint) = exporter_variable("ENDPOINT") {
                // The variables may be meant for other programs too, so a bad one is only a
                // warning.
                match check_protocol().and_then(|()| tracer_provider(&endpoint)) {
                    Ok(from_variables) => provider = Some(from_variables),
                    Err(error) => export_error = Some(error),
                }
            }
        }
        let traces = provider.as_ref().map(|provider| {
            let targets =
                Targets::new().with_targets(ROUTER_CRATES.map(|name| (name, Level::INFO)));
            let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("lorabay"));
            layer.with_location(false).with_threads(false).with_filter(targets)
        });
        let logs = tracing_subscriber::fmt::layer().with_writer(move || log_writer.clone());
        let logs = match flags.json_output {
            true => logs.json().flatten_event(true).with_current_span(false).boxed(),
            false => logs.with_ansi(stderr().is_terminal()).boxed(),
        };
        _ = tracing_subscriber::registry()
            .with(traces)
            .with(logs.with_filter(log_filter()))
            .try_init();
        if let Some(export_error) = export_error {
            tracing::warn!("No traces are sent to OTEL_EXPORTER_OTLP_ENDPOINT: {export_error:#}");
        }
        Ok(Self(provider))
    }

    /// Exports the remaining traces.
    pub async fn stop(self) {
        if let Some(provider) = self.0 {
            _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(EXPORT_TIMEOUT))
                .await;
        }
    }
}

/// Builds the filter from `LOG_LEVEL`, which is a level that may be followed by levels for single
/// targets: `warn,shard=info`.
fn log_filter() -> FilterFn<impl Fn(&Metadata) -> bool> {
    let directives =
        std::env::var("LOG_LEVEL").unwrap_or_default().to_lowercase().replace("warning", "warn");
    let targets =
        directives.parse::<Targets>().ok().filter(|_| !directives.is_empty()).unwrap_or_default();
    let level = targets.default_level().unwrap_or(Level::INFO.into());
    // object_store logs each retry as INFO, and so several lines a second while S3 is down.
    let retries_level = if level == LevelFilter::INFO { LevelFilter::WARN } else { level };
    let defaults = Targets::new().with_target("object_store", retries_level).with_default(level);
    let targets = defaults.with_targets(extend_to_router_crates(targets));
    // Without this bound, each `trace!` of a library would reach the filter, and the tokenizer has
    // one for every character.
    let levels = targets.iter().map(|(_, level)| level);
    let max_level = levels.chain([level, LevelFilter::INFO]).max().unwrap_or(level);
    // At any level, a line keeps the id from its request's span.
    filter_fn(move |metadata| {
        let is_request_span = metadata.is_span()
            && ROUTER_CRATES.iter().any(|name| metadata.target().starts_with(name));
        is_request_span || targets.would_enable(metadata.target(), metadata.level())
    })
    .with_max_level_hint(max_level)
}

/// Gives the level of `lorabay_router` to each of the router's crates that has no level set.
fn extend_to_router_crates(targets: Targets) -> Targets {
    let Some((_, level)) = targets.iter().find(|(target, _)| *target == ROUTER_CRATES[0]) else {
        return targets;
    };
    Targets::new().with_targets(ROUTER_CRATES.map(|name| (name, level))).with_targets(targets)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Reads an OTLP setting. The variable for traces overrides the general one.
fn exporter_variable(setting: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{setting}")))
}

fn is_tracing_disabled() -> bool {
    variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        || variable("OTEL_TRACES_EXPORTER").is_some_and(|value| value == "none")
}

fn check_protocol() -> Result<()> {
    let protocol = exporter_variable("PROTOCOL").unwrap_or("grpc".into());
    ensure!(protocol == "grpc", "its protocol is {protocol:?}, and only grpc is supported");
    Ok(())
}

fn tracer_provider(endpoint: &str) -> Result<SdkTracerProvider> {
    ensure!(!endpoint.starts_with("https://"), "TLS is not supported; send to a local collector");
    let address =
        if endpoint.contains("://") { endpoint.into() } else { format!("http://{endpoint}") };
    let exporter = SpanExporter::builder().with_tonic().with_endpoint(address).build()?;
    let name_attribute = EnvResourceDetector::new().detect().get(&Key::new("service.name"));
    let name = variable("OTEL_SERVICE_NAME")
        .map(Into::into)
        .or(name_attribute)
        .unwrap_or("lorabay".into());
    let resource = Resource::builder().with_service_name(name).build();
    opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
    Ok(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())
}

#[test]
fn the_routers_log_level_covers_all_its_crates() {
    let directives = "lorabay_router=debug,lorabay_text=error".parse().unwrap();
    let targets = extend_to_router_crates(directives);
    assert!(targets.would_enable("lorabay_engine::driver", &Level::DEBUG));
    assert!(!targets.would_enable("lorabay_text::grammar", &Level::WARN));
    assert!(!targets.would_enable("shard", &Level::DEBUG));
}
