//! Post-processes pooled outputs. This runs in the router, as each request may choose how.

use lorabay_types::proto::Embedder;
use lorabay_types::proto::classifier::Activation;
use lorabay_types::proto::embedder::Similarity;

/// Scales a vector to unit length.
pub fn l2_normalize(vector: &mut [f32]) {
    let length = dot(vector, vector).sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value = (f64::from(*value) / length) as f32);
}

/// Turns a pooled vector into the embedding that sentence-transformers' `encode` returns.
pub fn finish_embedding(embedder: &Embedder, vector: &mut Vec<f32>) {
    if embedder.normalizes {
        l2_normalize(vector);
    }
    if let Some(dimensions) = embedder.truncate_dim {
        vector.truncate(dimensions as usize);
    }
}

/// Scores two embeddings. A distance is negated, so that a higher score always means more alike.
pub fn similarity(function: Similarity, a: &[f32], b: &[f32]) -> f32 {
    let differences = a.iter().zip(b).map(|(a, b)| f64::from(*a) - f64::from(*b));
    let score = match function {
        Similarity::Cosine => dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(1e-24),
        Similarity::Dot => dot(a, b),
        Similarity::Euclidean => -differences.map(|d| d * d).sum::<f64>().sqrt(),
        Similarity::Manhattan => -differences.map(f64::abs).sum::<f64>(),
    };
    score as f32
}

/// Turns logits into probabilities, in place.
pub fn activate(activation: Activation, logits: &mut [f32]) {
    match activation {
        Activation::Identity => {}
        Activation::Sigmoid => logits.iter_mut().for_each(|x| *x = 1.0 / (1.0 + (-*x).exp())),
        Activation::Softmax => {
            let highest = logits[argmax(logits)];
            logits.iter_mut().for_each(|x| *x = (*x - highest).exp());
            let total: f32 = logits.iter().sum();
            logits.iter_mut().for_each(|x| *x /= total);
        }
    }
}

/// Returns the index of the highest value. In a tie, the first one wins.
pub fn argmax(values: &[f32]) -> usize {
    (0..values.len()).rev().max_by(|a, b| values[*a].total_cmp(&values[*b])).unwrap_or(0)
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}
