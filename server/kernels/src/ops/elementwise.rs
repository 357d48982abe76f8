use super::{Op, Step, Threads};
use crate::simd::vectorized;
use crate::{Element, View, math};

/// `residual += hidden_states`.
pub struct Add {
    pub residual: View<f32>,
    pub hidden_states: View<f32>,
}

impl Op for Add {
    fn run(&self, step: &Step, threads: &Threads) {
        assert_eq!(self.residual.columns, self.hidden_states.columns);
        threads.each_row(step, self.residual, |row, residual| {
            vectorized!(step.isa, math::add(residual, self.hidden_states.row(row)))
        });
    }
}

/// `out = x`, in the type that a matrix product reads.
pub struct Narrow<T> {
    pub x: View<f32>,
    pub out: View<T>,
}

impl<T: Element> Op for Narrow<T> {
    fn run(&self, step: &Step, threads: &Threads) {
        assert_eq!(self.x.columns, self.out.columns);
        threads.each_row(step, self.out, |row, out| {
            out.iter_mut().zip(self.x.row(row)).for_each(|(out, &x)| *out = T::narrow(x));
        });
    }
}

/// `x *= factor`.
pub struct Scale {
    pub x: View<f32>,
    pub factor: f32,
}

impl Op for Scale {
    fn run(&self, step: &Step, threads: &Threads) {
        threads.each_row(step, self.x, |_, x| x.iter_mut().for_each(|x| *x *= self.factor));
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
