//! The mixture-of-experts layer.

use super::{Linear, Op, Step, Threads};
use crate::batch::Segment;
use crate::simd::vectorized;
use crate::{Element, View, math};

/// Copies each token once for each of its experts, and sorts the copies by expert and then by
/// adapter. They then pass through one MLP, whose segments each name their expert.
pub struct Experts<T> {
    pub x: View<f32>,
    /// A column for each expert.
    pub router_logits: View<f32>,
    pub top_k: usize,
    /// Whether the weights of a token's experts sum to 1, rather than those of all experts.
    pub renormalize: bool,
    /// A factor for each expert's routing weight.
    pub scales: Option<View<f32>>,
    /// Its slices are the whole and each half, as an adapter may change either. It includes the
    /// activation.
    pub gate_up: Linear<T>,
    pub down: Linear<T>,
    pub out: View<f32>,
}

/// One of a token's top-k experts.
#[derive(Clone, Copy, Default)]
struct ExpertChoice {
    expert: usize,
    weight: f32,
    /// The token's row among the sorted copies.
    sorted_row: usize,
}

impl<T: Element> Op for Experts<T> {
    fn run(&self, step: &Step, threads: &Threads) {
        let tokens = &step.batch.tokens;
        let top_k = self.top_k;
        assert!((1..=self.router_logits.columns).contains(&top_k));
        let mut choices = vec![ExpertChoice::default(); tokens.len() * top_k];
        // SAFETY: the vector has these elements, and nothing else uses it during this job.
        let by_token = unsafe { View::new(choices.as_mut_ptr(), tokens.len(), top_k) };
        threads.run(tokens.len(), |token| {
            // SAFETY: each row belongs to one task.
            vectorized!(step.isa, self.route(token, unsafe { by_token.row_mut(token) }))
        });

        // A stable sort keeps each adapter's tokens together.
        let mut order = Vec::from_iter(0..choices.len());
        let mut segments = Vec::new();
        order.sort_by_key(|&index| choices[index].expert);
        for (row, &index) in order.iter().enumerate() {
            choices[index].sorted_row = row;
            Segment::push(&mut segments, tokens[index / top_k].slot, choices[index].expert);
        }
        threads.for_all_rows(self.gate_up.x.take_rows(0..order.len()), |row, copy| {
            copy.copy_from_slice(self.x.row(order[row] / top_k))
        });

        self.gate_up.apply(step, threads, &segments);
        self.down.apply(step, threads, &segments);

        threads.for_each_token(step, self.out, |token, out| {
            out.fill(0.0);
            vectorized!(
                step.isa,
                for choice in &choices[token * top_k..][..top_k] {
                    for (out, term) in out.iter_mut().zip(self.down.out.row(choice.sorted_row)) {
                        *out += choice.weight * term;
                    }
                }
            );
        });
    }

    fn place(&self, threads: &Threads) {
        self.gate_up.place(threads);
        self.down.place(threads);
    }
}

impl<T> Experts<T> {
    /// Chooses a token's experts, highest logit first. Even NaN logits give valid experts.
    #[inline(always)]
    fn route(&self, token: usize, choices: &mut [ExpertChoice]) {
        let logits = self.router_logits.row(token);
        for (expert, &logit) in logits.iter().enumerate() {
            let filled = expert.min(choices.len());
            let beaten = choices[..filled].iter().rev().take_while(|c| logits[c.expert] < logit);
            let rank = filled - beaten.count();
            if rank < choices.len() {
                choices[rank..].rotate_right(1);
                choices[rank].expert = expert;
            }
        }
        let max_logit = logits[choices[0].expert];
        let weight_of = |logit: f32| math::exp(logit - max_logit);
        let total = match self.renormalize {
            true => choices.iter().map(|choice| weight_of(logits[choice.expert])).sum(),
            false => math::sum_of(logits, weight_of),
        };
        for ExpertChoice { expert, weight, .. } in choices {
            let scale = self.scales.map_or(1.0, |scales| scales.row(0)[*expert]);
            *weight = weight_of(logits[*expert]) / total * scale;
        }
    }
}
