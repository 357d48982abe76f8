//! The layout of the weights that [`multiply`](super::multiply) reads.

use super::BLOCK_INPUTS;
use super::prefetch::{PREFETCH_DISTANCE, Prefetcher};
use crate::simd::{LANES, Simd, with_simd};
use crate::{Element, Isa, View, math};
use std::ops::Range;

/// The largest L2 norm of one output's weights for one block of activations, in fixed point.
pub const MAX_WEIGHT_NORM: f32 = 65_500.0;
const MAX_WEIGHT: f32 = 32_760.0;
/// The squares of smaller weights underflow, so their norm cannot be trusted.
const MIN_SCALE: f32 = 1e-20;

/// Returns the least scale at which one output's weights for one block cannot overflow a sum. It is
/// NaN or infinite if a weight is.
#[inline(always)]
pub fn weight_scale(weights: &[f32]) -> f32 {
    let by_norm = math::dot(weights, weights).sqrt() * (1.0 / MAX_WEIGHT_NORM);
    let by_largest = (math::max_magnitude(weights) * (1.0 / MAX_WEIGHT)).max(MIN_SCALE);
    if by_largest > by_norm { by_largest } else { by_norm }
}

/// Returns a weight's index within a panel without scales, which is panel `output / LANES`.
#[inline(always)]
pub fn panel_index<T: Element>(output: usize, input: usize) -> usize {
    (input / T::PER_LANE * LANES + output % LANES) * T::PER_LANE + input % T::PER_LANE
}

/// A matrix of weights, with a *panel* of [`LANES`] outputs in each row of the view.
///
/// A panel has one vector for each input, or in fixed point for each pair of inputs, with a lane
/// for each output. That is the order in which a matmul reads them. Missing inputs and outputs are
/// zeros.
#[derive(Clone, Copy)]
pub struct Panels<T> {
    pub view: View<T>,
    /// Whether a vector of `f32` scales comes before each [`BLOCK_INPUTS`] inputs.
    pub(super) has_scales: bool,
}

impl<T: Element> Panels<T> {
    /// Views weights that in fixed point have a scale for each output and block, as the base model's
    /// and the keys do.
    pub fn with_scales(view: View<T>) -> Self {
        Self { view, has_scales: T::IS_FIXED_POINT }
    }

    /// Views weights whose scale the caller applies to the activations, as for LoRA's B and the
    /// values.
    pub fn plain(view: View<T>) -> Self {
        Self { view, has_scales: false }
    }

    /// Returns the number of panels and the elements in each, for [`with_scales`](Self::with_scales).
    pub fn shape_with_scales(outputs: usize, inputs: usize) -> [usize; 2] {
        let [count, length] = Self::plain_shape(outputs, inputs);
        let blocks = if T::IS_FIXED_POINT { inputs.div_ceil(BLOCK_INPUTS) } else { 0 };
        [count, length + blocks * LANES * T::PER_LANE]
    }

    /// Returns the same for [`plain`](Self::plain).
    pub fn plain_shape(outputs: usize, inputs: usize) -> [usize; 2] {
        [outputs.div_ceil(LANES), inputs.next_multiple_of(T::PER_LANE) * LANES]
    }

    pub fn take_panels(self, panels: Range<usize>) -> Self {
        Self { view: self.view.take_rows(panels), ..self }
    }

    /// Returns the elements that the scales take before each block.
    #[inline(always)]
    pub(super) fn scale_elements(&self) -> usize {
        if self.has_scales { LANES * T::PER_LANE } else { 0 }
    }

    /// Returns a prefetcher for weights that are not yet cached, and that more of them follow.
    pub(crate) fn prefetcher(&self, isa: Isa) -> Prefetcher {
        // The panels of a wide tile are read side by side, so the next tile's must all be fetched.
        let elements = match with_simd!(isa, S, S::TILE_PANELS) {
            1 => self.view.stride.min(BLOCK_INPUTS * LANES),
            panels => self.view.stride * panels,
        };
        let distance = (elements * size_of::<T>()).max(PREFETCH_DISTANCE);
        Prefetcher::at(self.view).skip(distance)
    }

    /// Stores one output's weights. Without scales, they must already be divided by theirs.
    ///
    /// # Safety
    /// The caller must have that output's panel to itself.
    #[inline(always)]
    pub(crate) unsafe fn write_output(&self, output: usize, weights: &[f32]) {
        let lane = output % LANES;
        for (index, weights) in weights.chunks(BLOCK_INPUTS).enumerate() {
            let (scales, vectors) = self.block(output / LANES, index, weights.len());
            let mut inverse = 1.0;
            if self.has_scales {
                let scale = weight_scale(weights);
                inverse = 1.0 / scale;
                // SAFETY: the caller's promise.
                unsafe { scales.row_mut(0)[lane] = scale };
            }
            let mut elements = [T::default(); BLOCK_INPUTS];
            math::narrow_scaled(weights, inverse, &mut elements);
            let words = elements.as_ptr().cast::<u32>();
            for row in 0..vectors.rows {
                // SAFETY: the caller's promise. The block has no more lanes than `elements`.
                unsafe { vectors.row_mut(row)[lane] = words.add(row).read_unaligned() };
            }
        }
    }

    /// Reads one output's weights, as an embedding does.
    #[inline(always)]
    pub(crate) fn read_output(&self, output: usize, weights: &mut [f32]) {
        for (index, weights) in weights.chunks_mut(BLOCK_INPUTS).enumerate() {
            let (scales, vectors) = self.block(output / LANES, index, weights.len());
            let scale = if self.has_scales { scales.row(0)[output % LANES] } else { 1.0 };
            let elements = vectors.flatten::<T>();
            for (input, weight) in weights.iter_mut().enumerate() {
                *weight = scale * elements.row(0)[panel_index::<T>(output, input)].widen();
            }
        }
    }

    /// Returns the scales, if any, and the vectors of a panel's block with this many inputs.
    #[inline(always)]
    fn block(&self, panel: usize, index: usize, inputs: usize) -> (View<f32>, View<u32>) {
        let start = index * (self.scale_elements() + BLOCK_INPUTS * LANES);
        let scales = self.view.reshape(panel, start, [self.has_scales.into(), LANES]);
        let shape = [inputs.div_ceil(T::PER_LANE), LANES];
        (scales, self.view.reshape(panel, start + self.scale_elements(), shape))
    }
}
