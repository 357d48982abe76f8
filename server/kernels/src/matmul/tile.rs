//! The inner loops of the matmul with weights in panels.
#![allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]

use super::{BLOCK_INPUTS, Block, CACHE_LINE, Prefetcher};
use crate::Element;
use crate::simd::{LANES, Simd, prefetch_near};

/// The vectors of each panel in one pass of the inner loop.
pub const UNROLL: usize = 4;

/// Where the sums of consecutive tokens lie.
#[derive(Clone, Copy)]
pub struct Rows {
    pub first: *mut f32,
    pub stride: usize,
}

/// The sums of a few tokens and of one or two panels, which stay in registers for one block of
/// inputs. It moves down the tokens.
pub struct Tile<T, const N: usize, const PANELS: usize> {
    pub x: *const Block<T, N>,
    /// The vectors that the block has in each panel.
    pub lanes: usize,
    pub weights: *const T,
    pub scales: Option<*const T>,
    pub panel_stride: usize,
    pub addend: Option<Rows>,
    pub to: Rows,
    pub prefetcher: Prefetcher,
    pub pace: usize,
    pub backlog_pace: usize,
}

impl<T: Element, const N: usize, const PANELS: usize> Tile<T, N, PANELS> {
    /// Adds the block's products for the next `height` tokens.
    #[inline(always)]
    pub unsafe fn sum_rows<S: Simd>(&mut self, height: usize, backlog: &mut Prefetcher) {
        macro_rules! by_height {
            ($($rows:literal)+) => {
                match height {
                    $($rows if const { $rows <= S::TILE_ROWS } => {
                        // SAFETY: the caller's promise.
                        unsafe { self.sum::<S, $rows>(backlog) }
                    })+
                    _ => unreachable!("no instruction set has such tiles"),
                }
            };
        }
        by_height!(1 2 3 4 5 6 7 8);
    }

    #[inline(always)]
    unsafe fn sum<S: Simd, const ROWS: usize>(&mut self, backlog: &mut Prefetcher) {
        // SAFETY: the block has `lanes` vectors in each panel, and the rows have room for the tile.
        unsafe {
            let mut sums = [[S::zero(); PANELS]; ROWS];
            let pace = self.pace;
            let mut prefetcher = self.prefetcher;
            let mut x = self.x.cast::<T>();
            let mut weights = self.weights;
            let mut next_x = self.x.wrapping_add(ROWS).cast::<u8>();
            for _ in 0..self.lanes / UNROLL {
                if N == BLOCK_INPUTS && ROWS > 2 {
                    prefetch_near(next_x);
                    next_x = next_x
                        .wrapping_add(ROWS * size_of::<Block<T, N>>() * UNROLL * T::PER_LANE / N);
                }
                for _ in 0..PANELS {
                    backlog.advance(self.backlog_pace);
                    if pace * UNROLL <= CACHE_LINE {
                        prefetcher.advance(pace * UNROLL);
                    } else {
                        (0..UNROLL).for_each(|_| prefetcher.advance(pace));
                    }
                }
                // The compiler does not always unroll a loop with this large a body.
                const { assert!(UNROLL == 4) };
                self.add_lane::<S, ROWS>(&mut sums, &mut x, &mut weights);
                self.add_lane::<S, ROWS>(&mut sums, &mut x, &mut weights);
                self.add_lane::<S, ROWS>(&mut sums, &mut x, &mut weights);
                self.add_lane::<S, ROWS>(&mut sums, &mut x, &mut weights);
            }
            for _ in 0..self.lanes % UNROLL {
                (0..PANELS).for_each(|_| prefetcher.advance(pace));
                self.add_lane::<S, ROWS>(&mut sums, &mut x, &mut weights);
            }
            self.prefetcher = prefetcher;
            self.store::<S, ROWS>(&sums);
        }
        self.x = self.x.wrapping_add(ROWS);
        for rows in self.addend.iter_mut().chain([&mut self.to]) {
            rows.first = rows.first.wrapping_add(ROWS * rows.stride);
        }
    }

    /// Adds the products of one vector of each panel, and moves on to the next.
    #[inline(always)]
    unsafe fn add_lane<S: Simd, const ROWS: usize>(
        &self,
        sums: &mut [[S::Vector; PANELS]; ROWS],
        x: &mut *const T,
        weights: &mut *const T,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut vectors = [S::zero(); PANELS];
            for panel in 0..PANELS {
                vectors[panel] = S::load_factors(weights.add(panel * self.panel_stride));
            }
            for row in 0..ROWS {
                let factors = S::splat_factors(x.byte_add(row * size_of::<Block<T, N>>()));
                for panel in 0..PANELS {
                    sums[row][panel] = S::dot::<T>(sums[row][panel], factors, vectors[panel]);
                }
            }
            *x = x.add(T::PER_LANE);
            *weights = weights.add(LANES * T::PER_LANE);
        }
    }

    /// Scales the sums, and adds them to the earlier blocks'.
    #[inline(always)]
    unsafe fn store<S: Simd, const ROWS: usize>(&self, sums: &[[S::Vector; PANELS]; ROWS]) {
        // SAFETY: the caller's promise.
        unsafe {
            for panel in 0..PANELS {
                let scales = match self.scales {
                    Some(scales) => S::load(scales.add(panel * self.panel_stride).cast()),
                    None => S::splat(1.0),
                };
                for row in 0..ROWS {
                    let at = |rows: Rows| rows.first.add(row * rows.stride + panel * LANES);
                    let addend = match self.addend {
                        Some(addend) => S::load(at(addend)),
                        None => S::zero(),
                    };
                    let total = if T::IS_FIXED_POINT {
                        let scales = S::mul(scales, S::splat((*self.x.add(row)).scale));
                        S::mul_add(S::convert(sums[row][panel]), scales, addend)
                    } else {
                        S::add(sums[row][panel], addend)
                    };
                    S::store(total, at(self.to));
                }
            }
        }
    }
}
