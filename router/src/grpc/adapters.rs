//! JetStream's `v1` service, which manages adapters. It reports a failure as `success: false`.

use super::proto::v1_server::V1;
use super::proto::{
    AdapterInfo, ListAdaptersRequest, ListAdaptersResponse, LoadAdapterRequest,
    LoadAdapterResponse, UnloadAdapterRequest, UnloadAdapterResponse,
};
use super::{JetStream, caller};
use crate::http::management::{load_adapter, unload_adapter};
use lorabay_engine::Engine;
use lorabay_registry::AdapterName;
use lorabay_scheduler::AdapterState;
use lorabay_types::{Result, Tenant, Viewer, Work};
use std::collections::BTreeMap;
use tonic::{Request, Response, Status};

type GrpcResult<T> = std::result::Result<Response<T>, Status>;

#[tonic::async_trait]
impl V1 for JetStream {
    async fn models(
        &self,
        request: Request<ListAdaptersRequest>,
    ) -> GrpcResult<ListAdaptersResponse> {
        respond(list(&self.engine, &caller(&request).tenant).await, |infos, error_message| {
            let success = infos.is_some();
            let adapter_infos = infos.unwrap_or_default();
            ListAdaptersResponse { success, error_message, adapter_infos }
        })
    }

    async fn load_lora_adapter(
        &self,
        request: Request<LoadAdapterRequest>,
    ) -> GrpcResult<LoadAdapterResponse> {
        let name = AdapterName::new(caller(&request).tenant.id, &request.get_ref().adapter_id);
        let loaded =
            load_adapter(self.engine.clone(), name, request.into_inner().adapter_path, true);
        respond(loaded.await.map_err(|error| error.cause), |done, error_message| {
            LoadAdapterResponse { success: done.is_some(), error_message }
        })
    }

    async fn unload_lora_adapter(
        &self,
        request: Request<UnloadAdapterRequest>,
    ) -> GrpcResult<UnloadAdapterResponse> {
        let name = AdapterName::new(caller(&request).tenant.id, &request.get_ref().adapter_id);
        let unloaded = unload_adapter(self.engine.clone(), name);
        respond(unloaded.await.map_err(|error| error.cause), |done, error_message| {
            UnloadAdapterResponse { success: done.is_some(), error_message }
        })
    }
}

/// Builds a response from a value or an error message, and attaches the error for the trace.
fn respond<T, R>(result: Result<T>, build: fn(Option<T>, String) -> R) -> GrpcResult<R> {
    Ok(match result {
        Ok(value) => Response::new(build(Some(value), String::new())),
        Err(cause) => {
            let mut response = Response::new(build(None, cause.message.clone()));
            response.extensions_mut().insert(cause);
            response
        }
    })
}

/// Lists the named adapters, and any others that a tier holds.
async fn list(engine: &Engine, tenant: &Tenant) -> Result<Vec<AdapterInfo>> {
    let records = engine.adapters().list(tenant.id).await?;
    let statuses = engine.status(Viewer::Tenant(tenant.id)).await?.adapters;
    Work::Listing
        .run(tenant.into(), move || {
            let named = records.iter().map(|record| info(&record.name.text, AdapterState::Disk, 0));
            let usable = statuses.iter().filter(|status| status.state != AdapterState::Failed);
            let mut cached =
                Vec::from_iter(usable.map(|status| info(&status.id, status.state, status.bytes)));
            // The map keeps the last entry of each name, so put the version that is cheapest to load
            // last. The cast makes a cost of -1, for an adapter that is still loading, the highest.
            cached.sort_by_key(|info| std::cmp::Reverse(info.loading_cost.cast_unsigned()));
            let by_id = named.chain(cached).map(|info| (info.adapter_id.clone(), info));
            Ok(BTreeMap::from_iter(by_id).into_values().collect())
        })
        .await
}

fn info(id: &str, state: AdapterState, bytes: u64) -> AdapterInfo {
    let (status, loading_cost) = match state {
        AdapterState::Resident | AdapterState::Draining => ("loaded_hbm", 0),
        AdapterState::Host => ("loaded_cpu", 1),
        AdapterState::Disk | AdapterState::Failed => ("unloaded", 2),
        AdapterState::Downloading | AdapterState::Loading => ("loading", -1),
    };
    let size_if_cost = |cost| if loading_cost == cost { bytes.cast_signed() } else { 0 };
    AdapterInfo {
        adapter_id: id.into(),
        loading_cost,
        size_hbm: size_if_cost(0),
        size_cpu: size_if_cost(1),
        last_accessed: 0.0,
        status: status.into(),
    }
}
