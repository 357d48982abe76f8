//! Logs on stderr, and traces over OTLP.

use anyhow::{Context, Result, ensure};
use opentelemetry::Key;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use std::io::{IsTerminal, stderr};
use std::time::Duration;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::{FilterFn, Targets, filter_fn};
use tracing_subscriber::prelude::*;

/// How long a stop waits for the collector.
const LAST_EXPORT: Duration = Duration::from_secs(2);

/// The log targets of the router. In `LOG_LEVEL`, the first stands for all of them.
const ROUTER_CRATES: [&str; 6] = [
    "lorabay_router",
    "lorabay_engine",
    "lorabay_registry",
    "lorabay_scheduler",
    "lorabay_text",
    "lorabay_types",
];

pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Needs the runtime, on which traces are sent.
    pub fn start(is_json: bool, otlp_endpoint: Option<&str>) -> Result<Self> {
        // Variables may be meant for other programs too, so one that will not do stops nothing.
        let (provider, problem) = match (otlp_endpoint, exporter_variable("ENDPOINT")) {
            _ if is_switched_off() => (None, None),
            (Some(flag), _) => (Some(provider(flag).context("cannot use --otlp-endpoint")?), None),
            (None, Some(endpoint)) => match check_protocol().and_then(|()| provider(&endpoint)) {
                Ok(provider) => (Some(provider), None),
                Err(problem) => (None, Some(problem)),
            },
            (None, None) => (None, None),
        };
        let traces = provider.as_ref().map(|provider| {
            let ours = Targets::new().with_targets(ROUTER_CRATES.map(|name| (name, Level::INFO)));
            let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("lorabay"));
            layer.with_location(false).with_threads(false).with_filter(ours)
        });
        let logs = tracing_subscriber::fmt::layer().with_writer(|| crate::log::Writer);
        let logs = match is_json {
            true => logs.json().flatten_event(true).with_current_span(false).boxed(),
            false => logs.with_ansi(stderr().is_terminal()).boxed(),
        };
        _ = tracing_subscriber::registry()
            .with(traces)
            .with(logs.with_filter(log_filter()))
            .try_init();
        if let Some(problem) = problem {
            tracing::warn!("No traces are sent to OTEL_EXPORTER_OTLP_ENDPOINT: {problem:#}");
        }
        Ok(Self(provider))
    }

    pub async fn stop(self) {
        if let Some(provider) = self.0 {
            _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(LAST_EXPORT))
                .await;
        }
    }
}

/// `LOG_LEVEL` is a level, and may go on with others for single targets: `warn,shard=info`.
fn log_filter() -> FilterFn<impl Fn(&Metadata) -> bool> {
    let given =
        std::env::var("LOG_LEVEL").unwrap_or_default().to_lowercase().replace("warning", "warn");
    let targets = given.parse::<Targets>().ok().filter(|_| !given.is_empty()).unwrap_or_default();
    let level = targets.default_level().unwrap_or(Level::INFO.into());
    let targets = extend_to_router_crates(targets).with_default(level);
    // At any level, a line keeps the id from its request's span.
    filter_fn(move |line| {
        let is_request =
            line.is_span() && ROUTER_CRATES.iter().any(|name| line.target().starts_with(name));
        is_request || targets.would_enable(line.target(), line.level())
    })
}

/// Gives the level of `lorabay_router` to each of the router's crates that has none of its own.
fn extend_to_router_crates(targets: Targets) -> Targets {
    let Some((_, level)) = targets.iter().find(|(target, _)| *target == ROUTER_CRATES[0]) else {
        return targets;
    };
    Targets::new().with_targets(ROUTER_CRATES.map(|name| (name, level))).with_targets(targets)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn exporter_variable(setting: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{setting}")))
}

fn is_switched_off() -> bool {
    variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        || variable("OTEL_TRACES_EXPORTER").is_some_and(|value| value == "none")
}

fn check_protocol() -> Result<()> {
    let protocol = exporter_variable("PROTOCOL").unwrap_or("grpc".into());
    ensure!(protocol == "grpc", "its protocol is {protocol:?}, and only grpc is supported");
    Ok(())
}

fn provider(endpoint: &str) -> Result<SdkTracerProvider> {
    ensure!(!endpoint.starts_with("https://"), "TLS is not supported; send to a local collector");
    let address =
        if endpoint.contains("://") { endpoint.into() } else { format!("http://{endpoint}") };
    let exporter = SpanExporter::builder().with_tonic().with_endpoint(address).build()?;
    let listed = EnvResourceDetector::new().detect().get(&Key::new("service.name"));
    let name = variable("OTEL_SERVICE_NAME").map(Into::into).or(listed).unwrap_or("lorabay".into());
    let resource = Resource::builder().with_service_name(name).build();
    opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
    Ok(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())
}

#[test]
fn the_routers_log_level_covers_all_its_crates() {
    let given = "lorabay_router=debug,lorabay_text=error".parse().unwrap();
    let targets = extend_to_router_crates(given);
    assert!(targets.would_enable("lorabay_engine::driver", &Level::DEBUG));
    assert!(!targets.would_enable("lorabay_text::grammar", &Level::WARN));
    assert!(!targets.would_enable("shard", &Level::DEBUG));
}
