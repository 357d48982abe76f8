//! The small ops that work on each element.

use super::{Op, Step, Threads};
use crate::simd::vectorized;
use crate::{View, math};

/// Adds to the residual stream, and copies the sum.
pub struct Add {
    pub x: ResidualAdd,
    pub out: View<f32>,
}

impl Op for Add {
    fn run(&self, step: &Step, threads: &Threads) {
        assert_eq!(self.x.residual.columns, self.out.columns);
        threads.for_each_token(step, self.out, |row, out| {
            // SAFETY: each row belongs to one task.
            vectorized!(step.isa, out.copy_from_slice(unsafe { self.x.row(row) }))
        });
    }
}

/// The update `residual += hidden_states`, which is fused into the op that reads the sum.
pub struct ResidualAdd {
    pub residual: View<f32>,
    pub hidden_states: Option<View<f32>>,
}

impl ResidualAdd {
    /// Updates one row of the residual, and returns it.
    ///
    /// # Safety
    /// Nothing else may use that row of the residual meanwhile.
    #[inline(always)]
    pub(super) unsafe fn row(&self, row: usize) -> &[f32] {
        // SAFETY: the caller's promise.
        let residual = unsafe { self.residual.row_mut(row) };
        if let Some(hidden_states) = self.hidden_states {
            assert_eq!(residual.len(), hidden_states.columns);
            math::add(residual, hidden_states.row(row));
        }
        residual
    }
}

/// Computes `x *= factor`.
pub struct Scale {
    pub x: View<f32>,
    pub factor: f32,
}

impl Op for Scale {
    fn run(&self, step: &Step, threads: &Threads) {
        threads.for_each_token(step, self.x, |_, x| x.iter_mut().for_each(|x| *x *= self.factor));
    }
}

/// Applies the soft cap `limit · tanh(x / limit)` in place.
pub struct Cap {
    pub x: View<f32>,
    pub limit: f32,
}

impl Op for Cap {
    fn run(&self, step: &Step, threads: &Threads) {
        threads
            .for_each_token(step, self.x, |_, x| vectorized!(step.isa, math::cap(x, self.limit)));
    }
}

/// Computes `out = x[:, columns]`.
pub struct Select {
    pub x: View<f32>,
    pub columns: View<u64>,
    pub out: View<f32>,
}

impl Op for Select {
    fn run(&self, step: &Step, threads: &Threads) {
        assert_eq!(self.columns.columns, self.out.columns);
        threads.for_each_token(step, self.out, |row, out| {
            let x = self.x.row(row);
            let columns = self.columns.row(0);
            out.iter_mut().zip(columns).for_each(|(out, &column)| *out = x[column as usize]);
        });
    }
}
