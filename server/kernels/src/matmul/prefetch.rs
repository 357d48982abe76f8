//! Fetches weights from memory while a matmul computes.

use crate::View;
use crate::simd::prefetch;
use std::ops::Range;

pub const CACHE_LINE: usize = 64;
/// This many bytes cover the latency of memory at its full bandwidth.
pub const PREFETCH_DISTANCE: usize = 4096;

/// The next address to prefetch. A matmul advances it by as many bytes as its own weights have.
#[derive(Clone, Copy)]
pub struct Prefetcher(*const u8);

impl Prefetcher {
    /// Prefetches other weights, which are needed next.
    pub fn at<T>(weights: View<T>) -> Self {
        Self(weights.pointer(0).cast())
    }

    /// Prefetches whatever follows these values.
    #[inline(always)]
    pub fn after<T>(values: &[T]) -> Self {
        Self(values.as_ptr_range().end.cast())
    }

    /// Prefetches just ahead of the reads, for weights that are read in order and not yet cached.
    #[inline(always)]
    pub fn beyond(bytes: &[u8]) -> Self {
        Self(bytes.as_ptr()).skip(PREFETCH_DISTANCE)
    }

    #[inline(always)]
    pub fn skip(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    #[inline(always)]
    pub fn advance(&mut self, bytes: usize) {
        prefetch(self.0);
        *self = self.skip(bytes);
    }
}

/// Further memory that a matmul fetches on the side, for the tasks after it.
///
/// With many adapters in a batch of decodes, the base matmul is limited by arithmetic and LoRA by
/// memory. So the first fetches the weights of the second.
#[derive(Clone, Copy)]
pub struct Backlog<'a> {
    pub prefetcher: Prefetcher,
    /// The first is the one that the prefetcher is in.
    ranges: &'a [Range<usize>],
    pub bytes: usize,
}

impl<'a> Backlog<'a> {
    pub const EMPTY: Self = Self { prefetcher: Prefetcher(&0), ranges: &[], bytes: 0 };

    /// Returns one of `count` equal shares of some ranges of addresses.
    pub fn share(mut ranges: &'a [Range<usize>], index: usize, count: usize) -> Self {
        let bytes = ranges.iter().map(Range::len).sum::<usize>().div_ceil(count);
        let mut skipped = index * bytes;
        while let Some((first, rest)) = ranges.split_first() {
            if skipped < first.len() {
                let prefetcher = Prefetcher(std::ptr::without_provenance(first.start + skipped));
                return Self { prefetcher, ranges, bytes };
            }
            skipped -= first.len();
            ranges = rest;
        }
        Self::EMPTY
    }

    /// Moves on to the next range, if the prefetcher has left its own.
    #[inline(always)]
    pub fn follow_ranges(&mut self) {
        if let [current, next, ..] = self.ranges
            && self.prefetcher.0.addr() >= current.end
        {
            self.prefetcher = Prefetcher(std::ptr::without_provenance(next.start));
            self.ranges = &self.ranges[1..];
        }
    }
}
