//! Joins labelled tokens into entities, as the `simple` strategy of transformers' pipeline does.

use super::PoolingOutput;
use super::postprocess::{activate, argmax};
use lorabay_types::proto::classifier::Activation;
use serde::Serialize;

/// The label of what is no entity.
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

impl PoolingOutput {
    /// Of a token classifier's logits. There are none unless the input was a text.
    pub fn entities(&self, labels: &[String]) -> Vec<Entity> {
        let rows = self.values.chunks(labels.len()).zip(&self.input.offsets);
        let tokens = rows.filter_map(|(logits, place)| {
            let (mut probabilities, best) = (logits.to_vec(), argmax(logits));
            activate(Activation::Softmax, &mut probabilities);
            Some((&*labels[best], probabilities[best], place.clone()?))
        });
        let tokens = Vec::from_iter(tokens);
        let tag = |label: &str| {
            ["B-", "I-"]
                .iter()
                .find_map(|mark| label.strip_prefix(mark))
                .unwrap_or(label)
                .to_owned()
        };
        let text = Vec::from_iter(self.input.prompt.text.iter().flat_map(|text| text.chars()));
        let groups = tokens.chunk_by(|a, b| tag(a.0) == tag(b.0) && !b.0.starts_with("B-"));
        let entities = groups.map(|group| {
            let (start, end) = (group[0].2.start, group[group.len() - 1].2.end);
            Entity {
                entity_group: tag(group[0].0),
                score: group.iter().map(|token| token.1).sum::<f32>() / group.len() as f32,
                word: text.get(start..end).unwrap_or_default().iter().collect(),
                start,
                end,
            }
        });
        entities.filter(|entity| entity.entity_group != OUTSIDE).collect()
    }
}
