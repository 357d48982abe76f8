//! The activation functions, with or without a gate.

use super::{Op, Step, Threads};
use crate::math::{normal_cdf, sigmoid};
use crate::simd::vectorized;
use crate::{Isa, View};
use std::ops::Range;

#[derive(Clone, Copy)]
pub enum ActivationFn {
    Silu,
    Gelu,
    GeluTanh,
    Sigmoid,
    /// gpt-oss's activation, which also clamps and shifts the factor.
    SwigluOai {
        alpha: f32,
        limit: f32,
    },
}

impl ActivationFn {
    /// Computes `f(x) · factor`. A loop around it vectorises only within [`specialized`].
    #[inline(always)]
    fn act_and_mul(self, x: f32, factor: f32) -> f32 {
        /// 2·√(2/π), since 1 + tanh(u) = 2·sigmoid(2u).
        const GELU: f32 = 1.595_769_2;
        let (argument, product) = match self {
            Self::Silu => (x, x * factor),
            Self::Gelu => return x * factor * normal_cdf(x),
            Self::GeluTanh => (x * (GELU + GELU * 0.044715 * x * x), x * factor),
            Self::Sigmoid => (x, factor),
            Self::SwigluOai { alpha, limit } => {
                let at_most = |value: f32| if value > limit { limit } else { value };
                (alpha * at_most(x), at_most(x) * (1.0 - at_most(-at_most(factor))))
            }
        };
        product * sigmoid(argument)
    }
}

/// Works like `vectorized!`, with a copy of `$body` for each activation.
macro_rules! specialized {
    ($isa:expr, $function:ident, $body:expr) => {
        specialized!($isa, $function, $body, Silu, Gelu, GeluTanh, Sigmoid, SwigluOai { alpha, limit })
    };
    ($isa:expr, $function:ident, $body:expr, $($kind:ident $({ $($field:ident),+ })?),+) => {
        match $function {
            $(ActivationFn::$kind $({ $($field),+ })? => vectorized!($isa, {
                let $function = ActivationFn::$kind $({ $($field),+ })?;
                $body
            }),)+
        }
    };
}

/// Computes `out = f(x)`. If `x` is twice as wide as `out`, its second half multiplies the result.
pub struct Activate {
    pub x: View<f32>,
    pub function: ActivationFn,
    pub out: View<f32>,
}

impl Op for Activate {
    fn run(&self, step: &Step, threads: &Threads) {
        // SAFETY: each row belongs to one task.
        let apply = |row| unsafe { self.apply(step.isa, row..row + 1, 0..self.out.columns) };
        threads.run(step.batch.tokens.len(), apply);
    }
}

impl Activate {
    /// # Safety
    /// The caller must have that part of `out` to itself.
    pub(super) unsafe fn apply(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>) {
        let width = self.out.columns;
        let function = self.function;
        assert!(self.x.columns == width || self.x.columns == 2 * width);
        let x = self.x.take_columns(columns.clone());
        let out = self.out.take_columns(columns.clone());
        let factors = (self.x.columns > width)
            .then(|| self.x.take_columns(width + columns.start..width + columns.end));
        specialized!(
            isa,
            function,
            for row in rows {
                // SAFETY: the caller's promise.
                let pairs = unsafe { out.row_mut(row) }.iter_mut().zip(x.row(row));
                if let Some(factors) = factors {
                    for ((out, &x), &factor) in pairs.zip(factors.row(row)) {
                        *out = function.act_and_mul(x, factor);
                    }
                } else {
                    for (out, &x) in pairs {
                        *out = function.act_and_mul(x, 1.0);
                    }
                }
            }
        );
    }
}

/// Computes `x *= f(gates)`.
pub struct Gate {
    pub x: View<f32>,
    pub gates: View<f32>,
    pub function: ActivationFn,
}

impl Op for Gate {
    fn run(&self, step: &Step, threads: &Threads) {
        assert_eq!(self.x.columns, self.gates.columns);
        let function = self.function;
        threads.for_each_token(step, self.x, |row, x| {
            specialized!(
                step.isa,
                function,
                for (x, &gate) in x.iter_mut().zip(self.gates.row(row)) {
                    *x = function.act_and_mul(gate, *x);
                }
            );
        });
    }
}
