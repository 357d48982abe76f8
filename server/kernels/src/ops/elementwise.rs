use super::{Op, Step, Threads};
use crate::simd::vectorized;
use crate::{Element, View, math};

/// `total += term`.
pub struct Add {
    pub total: View<f32>,
    pub term: View<f32>,
}

impl Op for Add {
    fn run(&self, step: &Step, threads: &Threads) {
        assert_eq!(self.total.columns, self.term.columns);
        threads.each_row(step, self.total, |row, total| {
            vectorized!(step.isa, math::add(total, self.term.row(row)))
        });
    }
}

/// Squashes `x` to within `±limit`.
pub struct Cap {
    pub x: View<f32>,
    pub limit: f32,
}

impl Op for Cap {
    fn run(&self, step: &Step, threads: &Threads) {
        threads.each_row(step, self.x, |_, x| vectorized!(step.isa, math::cap(x, self.limit)));
    }
}

#[derive(Clone, Copy)]
pub enum Function {
    Silu,
    GeluTanh,
}

/// `out = f(x)`. If `x` is twice as wide as `out`, its second half multiplies the result.
pub struct Activate<T> {
    pub x: View<f32>,
    pub function: Function,
    pub out: View<T>,
}

impl<T: Element> Op for Activate<T> {
    fn run(&self, step: &Step, threads: &Threads) {
        let width = self.out.columns;
        assert!(self.x.columns == width || self.x.columns == 2 * width);
        // Both functions are x·sigmoid(a·x + b·x³), since 1 + tanh(u) = 2·sigmoid(2u).
        let (a, b) = match self.function {
            Function::Silu => (1.0, 0.0),
            Function::GeluTanh => {
                let a = 2.0 * std::f32::consts::FRAC_2_PI.sqrt();
                (a, a * 0.044715)
            }
        };
        threads.each_row(step, self.out, |row, out| {
            let (x, factors) = self.x.row(row).split_at(width);
            vectorized!(step.isa, activate(x, factors, a, b, out));
        });
    }
}

#[inline(always)]
fn activate<T: Element>(x: &[f32], factors: &[f32], a: f32, b: f32, out: &mut [T]) {
    if factors.is_empty() {
        for (out, &x) in out.iter_mut().zip(x) {
            *out = T::narrow(gate(x, a, b));
        }
    }
    for ((out, &x), factor) in out.iter_mut().zip(x).zip(factors) {
        *out = T::narrow(gate(x, a, b) * factor);
    }
}

#[inline(always)]
fn gate(x: f32, a: f32, b: f32) -> f32 {
    x / (1.0 + math::exp(-x * (a + b * x * x)))
}
