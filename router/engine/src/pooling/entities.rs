//! Joins labelled tokens into entities, as the `simple` strategy of transformers' pipeline does.

use super::PoolingOutput;
use super::postprocess::{activate, argmax};
use lorabay_types::proto::classifier::Activation;
use serde::Serialize;
use std::ops::Range;

/// The label of tokens that belong to no entity.
const OUTSIDE: &str = "O";

/// `start` and `end` count characters.
#[derive(Serialize, utoipa::ToSchema)]
pub struct Entity {
    pub entity_group: String,
    /// The mean probability of its tokens' labels.
    pub score: f32,
    pub word: String,
    pub start: usize,
    pub end: usize,
}

/// A token with its most likely label.
struct TokenLabel<'a> {
    label: &'a str,
    probability: f32,
    characters: Range<usize>,
}

impl TokenLabel<'_> {
    /// Returns the label without its `B-` or `I-` prefix.
    fn entity_type(&self) -> &str {
        let label = self.label;
        label.strip_prefix("B-").or_else(|| label.strip_prefix("I-")).unwrap_or(label)
    }

    fn continues(&self, previous: &Self) -> bool {
        self.entity_type() == previous.entity_type() && !self.label.starts_with("B-")
    }
}

impl PoolingOutput {
    /// Finds the entities in a token classifier's logits. Only a text input has any.
    pub fn entities(&self, labels: &[String]) -> Vec<Entity> {
        let mut tokens = Vec::new();
        for (logits, offsets) in self.values.chunks(labels.len()).zip(&self.input.offsets) {
            let Some(characters) = offsets.clone() else { continue };
            let best = argmax(logits);
            let mut probabilities = logits.to_vec();
            activate(Activation::Softmax, &mut probabilities);
            let probability = probabilities[best];
            tokens.push(TokenLabel { label: &labels[best], probability, characters });
        }

        let text: Vec<char> = self.input.prompt.text.iter().flat_map(|text| text.chars()).collect();
        let mut entities = Vec::new();
        for group in tokens.chunk_by(|previous, next| next.continues(previous)) {
            let entity_type = group[0].entity_type();
            if entity_type == OUTSIDE {
                continue;
            }
            let start = group[0].characters.start;
            let end = group[group.len() - 1].characters.end;
            let total_probability: f32 = group.iter().map(|token| token.probability).sum();
            entities.push(Entity {
                entity_group: entity_type.to_owned(),
                score: total_probability / group.len() as f32,
                word: text.get(start..end).unwrap_or_default().iter().collect(),
                start,
                end,
            });
        }
        entities
    }
}
