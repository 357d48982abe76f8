//! Combines the shards' responses into one. Fields that cannot differ are taken from rank 0.

use lorabay_types::proto::download_response::Outcome;
use lorabay_types::proto::{
    AdapterCost, CacheGroup, DownloadResponse, MoveResult, ShardInfo, SourceVersion,
};
use lorabay_types::{Error, ErrorKind, Result};

/// Takes the smaller of each limit.
pub fn combine_infos(first: ShardInfo, other: ShardInfo) -> ShardInfo {
    let smaller = |(first, other): (&CacheGroup, &CacheGroup)| CacheGroup {
        num_blocks: first.num_blocks.min(other.num_blocks),
        max_blocks_per_request: first.max_blocks_per_request.min(other.max_blocks_per_request),
        ..*first
    };
    ShardInfo {
        max_total_tokens: first.max_total_tokens.min(other.max_total_tokens),
        cache_groups: first.cache_groups.iter().zip(&other.cache_groups).map(smaller).collect(),
        pool_bytes: first.pool_bytes.min(other.pool_bytes),
        host_bytes: first.host_bytes.min(other.host_bytes),
        max_num_batched_tokens: first.max_num_batched_tokens.min(other.max_num_batched_tokens),
        steps_in_flight: first.steps_in_flight.min(other.steps_in_flight),
        ..first
    }
}

/// Fails a move if it failed in either shard.
pub fn combine_moves(first: MoveResult, other: MoveResult) -> MoveResult {
    MoveResult { error: first.error.or(other.error), ..first }
}

/// Returns the cost of the adapter's largest slice, or the first shard's error.
pub fn combine_costs(
    responses: impl Iterator<Item = DownloadResponse>,
    pool_bytes: u64,
) -> Result<AdapterCost> {
    let costs = responses.map(|response| cost_or_error(response, pool_bytes));
    costs.reduce(|first, other| larger_cost(first?, other?)).unwrap_or_else(|| Err(no_response()))
}

/// Reads the response to `CheckSource`.
pub fn source_version(mut response: DownloadResponse) -> Result<SourceVersion> {
    match response.source_version.take() {
        Some(version) => Ok(version),
        None => Err(cost_or_error(response, 0).err().unwrap_or_else(no_response)),
    }
}

fn cost_or_error(response: DownloadResponse, pool_bytes: u64) -> Result<AdapterCost> {
    let error = match response.outcome {
        Some(Outcome::Downloaded(cost)) => return Ok(cost),
        Some(Outcome::NotFound(reason)) => ErrorKind::AdapterNotFound.error(reason),
        Some(Outcome::Unusable(reason)) => ErrorKind::AdapterUnusable.error(reason),
        Some(Outcome::HalfWritten(reason)) => ErrorKind::HalfWritten.error(reason),
        Some(Outcome::Unavailable(reason)) => ErrorKind::Unavailable.error(reason),
        Some(Outcome::DiskFull(reason)) => ErrorKind::DiskFull.error(reason),
        Some(Outcome::TooLarge(bytes)) => Error::adapter_too_large(bytes, pool_bytes, 0),
        None => no_response(),
    };
    Err(Error { retry_after_s: response.retry_after_s, ..error })
}

fn no_response() -> Error {
    ErrorKind::Internal.error("the shard did not answer")
}

fn larger_cost(first: AdapterCost, other: AdapterCost) -> Result<AdapterCost> {
    if (&first.digest, &first.fingerprint) != (&other.digest, &other.fingerprint) {
        return Err(ErrorKind::Unavailable.error("its files changed while the shards read them"));
    }
    Ok(AdapterCost {
        bytes: first.bytes.max(other.bytes),
        memory_fraction: first.memory_fraction.max(other.memory_fraction),
        rank: first.rank.max(other.rank),
        ..first
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn response(outcome: Outcome) -> DownloadResponse {
        DownloadResponse { outcome: Some(outcome), ..DownloadResponse::default() }
    }

    fn slice(digest: &str, bytes: u64) -> DownloadResponse {
        let digest = digest.into();
        let memory_fraction = bytes as f64 / 100.0;
        let cost = AdapterCost { digest, bytes, memory_fraction, ..AdapterCost::default() };
        response(Outcome::Downloaded(cost))
    }

    #[test]
    fn an_adapter_costs_its_largest_slice() {
        let cost = combine_costs([slice("a", 20), slice("a", 50), slice("a", 30)].into_iter(), 100)
            .unwrap();
        assert_eq!((cost.bytes, cost.memory_fraction), (50, 0.5));
    }

    #[test]
    fn a_download_fails_unless_all_shards_read_the_same() {
        let kind = |other| combine_costs([slice("a", 1), other].into_iter(), 100).unwrap_err().kind;
        assert_eq!(kind(slice("b", 1)), ErrorKind::Unavailable);
        assert_eq!(kind(response(Outcome::NotFound(String::new()))), ErrorKind::AdapterNotFound);
        assert_eq!(kind(response(Outcome::TooLarge(101))), ErrorKind::AdapterUnusable);
    }

    #[test]
    fn each_limit_is_the_smallest_of_the_shards() {
        let group = |num_blocks| CacheGroup { num_blocks, ..CacheGroup::default() };
        let info = |counts: [u32; 2], pool_bytes| ShardInfo {
            cache_groups: counts.map(group).into(),
            pool_bytes,
            ..ShardInfo::default()
        };
        assert_eq!(combine_infos(info([1, 4], 9), info([2, 3], 8)), info([1, 3], 8));
    }
}
