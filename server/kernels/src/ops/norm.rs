//! RMSNorm and LayerNorm.

use super::{Op, ResidualAdd, Step, Threads};
use crate::adapters::ModuleKind;
use crate::simd::vectorized;
use crate::{View, math};
use std::ops::Range;

/// Adds to the residual stream, and normalises the sum.
pub struct Norm {
    /// LayerNorm subtracts the mean, and RMSNorm does not.
    pub is_layer_norm: bool,
    pub x: ResidualAdd,
    pub weight: View<f32>,
    pub bias: Option<View<f32>>,
    pub epsilon: f32,
    pub module_index: usize,
    pub out: View<f32>,
}

impl Op for Norm {
    fn run(&self, step: &Step, threads: &Threads) {
        threads.for_each_token(step, self.out, |row, out| {
            let (weight, bias) = parameters(step, row, self.module_index, &self.weight, &self.bias);
            vectorized!(step.isa, {
                // SAFETY: each row belongs to one task.
                let x = unsafe { self.x.row(row) };
                normalize(x, self.is_layer_norm, weight, bias, self.epsilon, out)
            });
        });
    }
}

/// Normalises in place each group of columns that is as wide as the weight, such as each head.
pub struct NormGroups {
    pub is_layer_norm: bool,
    pub x: View<f32>,
    pub columns: Range<usize>,
    pub weight: View<f32>,
    pub bias: Option<View<f32>>,
    pub epsilon: f32,
    pub module_index: usize,
}

impl Op for NormGroups {
    fn run(&self, step: &Step, threads: &Threads) {
        threads.for_each_token(step, self.x.take_columns(self.columns.clone()), |row, x| {
            let (weight, bias) = parameters(step, row, self.module_index, &self.weight, &self.bias);
            vectorized!(
                step.isa,
                for group in x.chunks_exact_mut(weight.len()) {
                    let (mean, scale) = statistics(group, self.is_layer_norm, self.epsilon);
                    for (x, weight) in group.iter_mut().zip(weight) {
                        *x = (*x - mean) * (scale * weight);
                    }
                    math::add(group, bias.unwrap_or_default());
                }
            );
        });
    }
}

/// Returns the weight and the bias of a token's adapter, or else the base model's.
fn parameters<'a>(
    step: &Step,
    row: usize,
    module_index: usize,
    weight: &'a View<f32>,
    bias: &'a Option<View<f32>>,
) -> (&'a [f32], Option<&'a [f32]>) {
    let patch =
        step.adapters.patch::<f32>(step.batch.tokens[row].slot, module_index, ModuleKind::Norm);
    let (adapter_weight, adapter_bias) =
        patch.map_or((None, None), |patch| (patch.gain, patch.bias));
    (
        adapter_weight.unwrap_or(weight.row(0)),
        bias.as_ref().map(|bias| adapter_bias.unwrap_or(bias.row(0))),
    )
}

/// Returns the mean to subtract, and the factor that normalises the rest.
#[inline(always)]
fn statistics(x: &[f32], is_layer_norm: bool, epsilon: f32) -> (f32, f32) {
    let width = x.len() as f32;
    let mean = if is_layer_norm { math::sum_of(x, |x| x) / width } else { 0.0 };
    (mean, 1.0 / (math::sum_of(x, |x| (x - mean) * (x - mean)) / width + epsilon).sqrt())
}

#[inline(always)]
fn normalize(
    x: &[f32],
    is_layer_norm: bool,
    weight: &[f32],
    bias: Option<&[f32]>,
    epsilon: f32,
    out: &mut [f32],
) {
    assert!(x.len() == out.len() && weight.len() == out.len());
    let (mean, scale) = statistics(x, is_layer_norm, epsilon);
    let rows = out.iter_mut().zip(x).zip(weight);
    if let Some(bias) = bias {
        for (((out, x), weight), bias) in rows.zip(bias) {
            *out = (x - mean) * scale * weight + bias;
        }
    } else {
        for ((out, x), weight) in rows {
            *out = (x - mean) * scale * weight;
        }
    }
}
