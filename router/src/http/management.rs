//! Changes the set of named adapters, for the routes of vLLM, JetStream and uploads.

use super::errors::OpenAiError;
use lorabay_engine::Engine;
use lorabay_registry::AdapterName;
use lorabay_types::{Error, ErrorKind, require};
use std::sync::Arc;
use tracing::Instrument;

pub async fn load_adapter(
    engine: Arc<Engine>,
    name: AdapterName,
    path: String,
    replace: bool,
) -> Result<(), OpenAiError> {
    run_to_completion(engine, async move |engine| {
        refuse_base_model(&engine, &name.text)?;
        engine.adapters().load(&name, &path, replace).await
    })
    .await
}

pub async fn unload_adapter(engine: Arc<Engine>, name: AdapterName) -> Result<(), OpenAiError> {
    run_to_completion(engine, async move |engine| engine.adapters().unload(&name).await).await
}

pub fn refuse_base_model(engine: &Engine, name: &str) -> Result<(), Error> {
    require!(
        name.is_empty() || !engine.config().is_base_model(name),
        "'{name}' is the base model's name"
    );
    Ok(())
}

/// Runs a change in its own task, so that it completes even if the client disconnects. Errors get
/// the `type` and `param` that vLLM's adapter routes return.
pub async fn run_to_completion<T, F>(
    engine: Arc<Engine>,
    change: impl FnOnce(Arc<Engine>) -> F,
) -> Result<T, OpenAiError>
where
    T: Send + 'static,
    F: Future<Output = Result<T, Error>> + Send + 'static,
{
    let result = tokio::spawn(change(engine).in_current_span()).await;
    result.map_err(Error::from)?.map_err(|error| {
        let mut response = OpenAiError::from(error);
        response.error.param = None;
        if response.cause.kind == ErrorKind::InvalidRequest {
            response.error.r#type = "InvalidUserInput";
        }
        response
    })
}
