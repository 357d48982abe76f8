//! The `v1` service. Its failures are replies with `success: false`.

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
use lorabay_types::{Result, TenantId, Viewer, run_blocking};
use std::collections::BTreeMap;
use tonic::{Request, Response, Status};

type Reply<T> = std::result::Result<Response<T>, Status>;

#[tonic::async_trait]
impl V1 for JetStream {
    async fn models(&self, request: Request<ListAdaptersRequest>) -> Reply<ListAdaptersResponse> {
        reply(list(&self.0, caller(&request).tenant.id).await, |infos, error_message| {
            let (success, adapter_infos) = (infos.is_some(), infos.unwrap_or_default());
            ListAdaptersResponse { success, error_message, adapter_infos }
        })
    }

    async fn load_lora_adapter(
        &self,
        request: Request<LoadAdapterRequest>,
    ) -> Reply<LoadAdapterResponse> {
        let name = AdapterName::new(caller(&request).tenant.id, &request.get_ref().adapter_id);
        let loaded = load_adapter(self.0.clone(), name, request.into_inner().adapter_path, true);
        reply(loaded.await.map_err(|error| error.cause), |done, error_message| {
            LoadAdapterResponse { success: done.is_some(), error_message }
        })
    }

    async fn unload_lora_adapter(
        &self,
        request: Request<UnloadAdapterRequest>,
    ) -> Reply<UnloadAdapterResponse> {
        let name = AdapterName::new(caller(&request).tenant.id, &request.get_ref().adapter_id);
        let unloaded = unload_adapter(self.0.clone(), name);
        reply(unloaded.await.map_err(|error| error.cause), |done, error_message| {
            UnloadAdapterResponse { success: done.is_some(), error_message }
        })
    }
}

fn reply<T, R>(outcome: Result<T>, build: fn(Option<T>, String) -> R) -> Reply<R> {
    Ok(match outcome {
        Ok(value) => Response::new(build(Some(value), String::new())),
        Err(cause) => {
            let mut response = Response::new(build(None, cause.message.clone()));
            response.extensions_mut().insert(cause);
            response
        }
    })
}

/// The names, and whatever else the tiers hold.
async fn list(engine: &Engine, tenant: TenantId) -> Result<Vec<AdapterInfo>> {
    let names = engine.adapters().list(tenant).await?;
    let mut held = engine.status(Viewer::Tenant(tenant)).await?.adapters;
    run_blocking(move || {
        held.retain(|each| each.state != AdapterState::Failed);
        let named = names.iter().map(|record| info(&record.name.text, AdapterState::Disk, 0));
        let mut held = Vec::from_iter(held.iter().map(|own| info(&own.id, own.state, own.bytes)));
        // Of a name's versions, the one that is nearest to the pool comes last, and so stays.
        held.sort_by_key(|each| std::cmp::Reverse(each.loading_cost.cast_unsigned()));
        let by_id = named.chain(held).map(|each| (each.adapter_id.clone(), each));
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
    let size_at = |cost| if loading_cost == cost { bytes.cast_signed() } else { 0 };
    AdapterInfo {
        adapter_id: id.into(),
        loading_cost,
        size_hbm: size_at(0),
        size_cpu: size_at(1),
        last_accessed: 0.0,
        status: status.into(),
    }
}
