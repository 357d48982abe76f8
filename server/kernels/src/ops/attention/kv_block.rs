//! The layout of one KV head in a block of the cache.

use crate::matmul::{MAX_WEIGHT_NORM, Panels, panel_index};
use crate::simd::LANES;
use crate::{Element, View, math};

/// The tokens in a KV block.
pub const BLOCK_SIZE: usize = 64;
/// The largest value in fixed point. A block's values in one column then have a small enough norm.
const MAX_VALUE: f32 = (MAX_WEIGHT_NORM as usize / BLOCK_SIZE.isqrt()) as f32;
/// Keeps the inverse of a scale finite.
const MIN_SCALE: f32 = 1e-30;

/// The keys and the values are both panels, so that attention is two plain matmuls for each block.
/// In fixed point, each token's key and value have their own scales.
#[derive(Clone, Copy)]
pub struct KvBlock<T> {
    /// An output for each token.
    pub keys: Panels<T>,
    /// One row with each token's scale, or no row in `f32`. The softmax's weights absorb them.
    pub value_scales: View<f32>,
    /// An input for each token.
    pub values: Panels<T>,
}

impl<T: Element> KvBlock<T> {
    const SCALE_ELEMENTS: usize = if T::IS_FIXED_POINT { BLOCK_SIZE * T::PER_LANE } else { 0 };

    /// Returns the number of elements that one KV head takes in a block.
    pub fn elements(head_dim: usize) -> usize {
        let [keys, values] = Self::shapes(head_dim);
        keys[0] * keys[1] + Self::SCALE_ELEMENTS + values[0] * values[1]
    }

    #[inline(always)]
    fn shapes(head_dim: usize) -> [[usize; 2]; 2] {
        [
            Panels::<T>::shape_with_scales(BLOCK_SIZE, head_dim),
            Panels::<T>::plain_shape(head_dim, BLOCK_SIZE),
        ]
    }

    /// Views one head of a block. `cache` has a row for each block.
    #[inline(always)]
    pub fn new(cache: View<T>, block: usize, head: usize, head_dim: usize) -> Self {
        let [keys, values] = Self::shapes(head_dim);
        let keys_start = head * Self::elements(head_dim);
        let scales_start = keys_start + keys[0] * keys[1];
        let values_start = scales_start + Self::SCALE_ELEMENTS;
        Self {
            keys: Panels::with_scales(cache.reshape(block, keys_start, keys)),
            value_scales: cache.reshape(
                block,
                scales_start,
                [T::IS_FIXED_POINT.into(), BLOCK_SIZE],
            ),
            values: Panels::plain(cache.reshape(block, values_start, values)),
        }
    }

    /// Stores the key and the value of the block's token number `token`.
    ///
    /// # Safety
    /// The caller must have this head of the block to itself.
    #[inline(always)]
    pub unsafe fn write(&self, token: usize, key: &[f32], value: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            self.keys.write_output(token, key);
            let mut inverse = 1.0;
            if T::IS_FIXED_POINT {
                let scale = math::max_magnitude(value) * (1.0 / MAX_VALUE);
                self.value_scales.row_mut(0)[token] = scale;
                inverse = 1.0 / scale.max(MIN_SCALE);
            }
            for (panel, value) in value.chunks(LANES).enumerate() {
                let mut elements = [T::default(); LANES];
                math::narrow_scaled(value, inverse, &mut elements);
                let start = panel_index::<T>(0, token / T::PER_LANE * T::PER_LANE);
                let vector = &mut self.values.view.row_mut(panel)[start..][..LANES * T::PER_LANE];
                for (lane, element) in vector.chunks_exact_mut(T::PER_LANE).zip(elements) {
                    lane[token % T::PER_LANE] = element;
                }
            }
        }
    }
}
