//! Reports the ledger's token counts by tenant and adapter.

use super::{gauge, register};
use crate::usage::Ledger;
use lorabay_types::Viewer;
use prometheus::{IntCounterVec, Opts, Registry};

/// Reports the tenants that `viewer` may see. The operator is not billed, and is left out.
pub fn report(registry: &Registry, ledger: &Ledger, viewer: Viewer) -> prometheus::Result<()> {
    let counter = |name, help| {
        register(registry, IntCounterVec::new(Opts::new(name, help), &["tenant", "adapter"]))
    };
    let prompt_tokens = counter(
        "lorabay_tenant_prompt_tokens_total",
        "Prompt tokens, counted once for all sequences of a prompt.",
    )?;
    let cached_tokens = counter(
        "lorabay_tenant_cached_tokens_total",
        "Prompt tokens that the prefix cache supplied.",
    )?;
    let generated_tokens = counter("lorabay_tenant_generated_tokens_total", "Output tokens.")?;
    for (tenant, adapter, usage) in ledger.totals(viewer) {
        let Some(tenant_name) = tenant.0 else { continue };
        let labels = [tenant_name, &*adapter];
        prompt_tokens.with_label_values(&labels).inc_by(usage.prompt_tokens);
        cached_tokens.with_label_values(&labels).inc_by(usage.cached_tokens);
        generated_tokens.with_label_values(&labels).inc_by(usage.completion_tokens);
    }

    let help = "Whether the last attempt to store usage failed.";
    let is_failing = gauge(registry, "lorabay_usage_writes_failing", help, &[])?;
    is_failing.with_label_values::<&str>(&[]).set(ledger.storage.is_failing().into());
    Ok(())
}
