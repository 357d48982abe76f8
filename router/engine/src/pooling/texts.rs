//! Tokenizes a text or a pair of texts, and truncates it without cutting off the special tokens.

use super::{PoolingOptions, TokenizedInput};
use lorabay_text::Tokenizer;
use lorabay_text::probe_lengths;
use lorabay_types::proto::TextSettings;
use lorabay_types::{Error, ErrorKind, Result, require};
use serde::Deserialize;
use std::sync::Arc;
use tokenizers::TruncationDirection;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{Encoding, Model, OffsetType, PostProcessor, PreTokenizer};

#[derive(Clone, Copy)]
pub struct Truncation {
    /// The model's own limit applies if it is lower.
    pub max_tokens: usize,
    pub side: TruncationSide,
}

/// The end that is cut off.
#[derive(Clone, Copy, Default, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Side)]
pub enum TruncationSide {
    Left,
    Right,
    /// The tokenizer's own `truncation_side`.
    #[default]
    #[serde(skip)]
    Configured,
}

pub struct TextEncoder<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokenizer's normalizer, preceded by lowercasing if the model asks for it.
    normalizer: Sequence,
    limit: usize,
    /// This is `None` if a text over the limit is rejected.
    side: Option<TruncationSide>,
    add_special_tokens: bool,
    offsets: OffsetType,
    /// The first text of the previous pair. One query is usually paired with many documents.
    cached_first: Option<CachedText>,
}

struct CachedText {
    text: Arc<str>,
    tokens: TextTokens,
}

/// A text's tokens without any special ones, up to the limit.
#[derive(Clone)]
struct TextTokens {
    kept: Encoding,
    /// The number of tokens before truncation.
    count: usize,
    /// This is false if only a part of a long text was tokenized.
    is_complete: bool,
}

impl<'a> TextEncoder<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        options: &PoolingOptions,
        limit: usize,
        settings: &TextSettings,
        has_offsets: bool,
    ) -> Self {
        let resolve_side = |truncation: Truncation| match truncation.side {
            TruncationSide::Configured if settings.truncates_left => TruncationSide::Left,
            TruncationSide::Configured => TruncationSide::Right,
            requested => requested,
        };
        let lowercase = settings.do_lower_case.then_some(Lowercase.into());
        let steps = lowercase.into_iter().chain(tokenizer.get_normalizer().cloned());
        Self {
            tokenizer,
            normalizer: Sequence::new(steps.collect()),
            limit,
            side: options.truncation.map(resolve_side),
            add_special_tokens: options.add_special_tokens != Some(false),
            offsets: if has_offsets { OffsetType::Char } else { OffsetType::None },
            cached_first: None,
        }
    }

    /// Tokenizes one text or a pair. `index` identifies the input in errors.
    pub fn encode(
        &mut self,
        index: usize,
        prompt: &str,
        first: &Arc<str>,
        second: Option<&str>,
    ) -> Result<TokenizedInput> {
        let (mut first_tokens, text) = match &self.cached_first {
            Some(cached) if Arc::ptr_eq(&cached.text, first) => {
                (cached.tokens.clone(), prompt.to_owned())
            }
            _ => {
                let text = [prompt, first].concat();
                (self.tokenize_up_to_limit(&text)?, text)
            }
        };
        let mut second_tokens = second.map(|text| self.tokenize_up_to_limit(text)).transpose()?;
        // If both texts are truncated to half, the longer one gets the odd token. Finding out which
        // is longer takes their full lengths.
        if let Some((second_tokens, second)) = second_tokens.as_mut().zip(second)
            && self.side.is_some()
            && first_tokens.count.min(second_tokens.count) > self.limit
        {
            *second_tokens = self.tokenize(second)?;
            if !first_tokens.is_complete {
                first_tokens = self.tokenize(&[prompt, first].concat())?;
            }
        }
        self.cached_first =
            second.map(|_| CachedText { text: first.clone(), tokens: first_tokens.clone() });

        let tokens = self.truncate_and_join(index, first_tokens, second_tokens)?;
        let mut input = TokenizedInput {
            prompt: tokens.get_ids().to_vec().into(),
            prompt_length: self.prompt_length(prompt)?,
            pair_start: tokens.get_type_ids().iter().position(|kind| *kind > 0),
            offsets: Vec::new(),
        };
        if self.offsets == OffsetType::Char {
            let offsets = tokens.get_offsets().iter().zip(tokens.get_special_tokens_mask());
            let to_range = |(&(start, end), &is_special)| (is_special == 0).then_some(start..end);
            input.offsets = offsets.map(to_range).collect();
            input.prompt.text = Some(text);
        }
        Ok(input)
    }

    pub fn truncate_ids(&self, index: usize, mut ids: Vec<u32>) -> Result<TokenizedInput> {
        self.check_length(index, ids.len(), true)?;
        match self.side {
            Some(TruncationSide::Left) => drop(ids.drain(..ids.len().saturating_sub(self.limit))),
            _ => ids.truncate(self.limit),
        }
        Ok(TokenizedInput { prompt: ids.into(), ..TokenizedInput::default() })
    }

    /// Fits one text or a pair into the limit, and adds the special tokens.
    fn truncate_and_join(
        &self,
        index: usize,
        first: TextTokens,
        second: Option<TextTokens>,
    ) -> Result<Encoding> {
        let processor = self.tokenizer.get_post_processor().filter(|_| self.add_special_tokens);
        let num_special = processor.map_or(0, |processor| processor.added_tokens(second.is_some()));
        let second_count = second.as_ref().map_or(0, |second| second.count);
        let is_complete =
            first.is_complete && second.as_ref().is_none_or(|second| second.is_complete);
        self.check_length(index, num_special + first.count + second_count, is_complete)?;
        require!(num_special < self.limit, "{} tokens leave no room for a text", self.limit);

        let [first_len, second_len] =
            longest_first([first.count, second_count], self.limit - num_special);
        let first = self.truncate_encoding(first.kept, first_len);
        let second = second.map(|second| self.truncate_encoding(second.kept, second_len));
        self.post_process(first, second)
    }

    fn check_length(&self, index: usize, count: usize, is_complete: bool) -> Result<()> {
        let limit = self.limit;
        let over = if is_complete { "" } else { "over " };
        require!(
            count <= limit || self.side.is_some(),
            "This model's maximum context length is {limit} tokens. However, input {index} has {over}{count} tokens. To cut it, set `truncate_prompt_tokens`, or `truncate` on LoRAX's routes."
        );
        Ok(())
    }

    /// Counts a prompt's tokens as sentence-transformers does: it tokenizes the prompt alone, and
    /// leaves out a final special token.
    fn prompt_length(&self, prompt: &str) -> Result<usize> {
        if prompt.is_empty() {
            return Ok(0);
        }
        let tokens = self.post_process(self.tokenize(prompt)?.kept, None)?;
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let last = tokens.get_ids().last().and_then(|id| added.get(id));
        Ok(tokens.len() - usize::from(last.is_some_and(|token| token.special)))
    }

    /// Tokenizes only as much of a long text as it takes to exceed the limit.
    fn tokenize_up_to_limit(&self, text: &str) -> Result<TextTokens> {
        let (threshold, lengths) = probe_lengths(text, self.limit);
        for bytes in lengths {
            let part = match self.side {
                // Offsets count from the start of the text.
                Some(TruncationSide::Left) if self.offsets == OffsetType::Char => break,
                Some(TruncationSide::Left) => &text[text.floor_char_boundary(text.len() - bytes)..],
                _ => &text[..text.floor_char_boundary(bytes)],
            };
            let tokens = self.tokenize(part)?;
            if tokens.count > threshold {
                return Ok(TextTokens { is_complete: false, ..tokens });
            }
        }
        self.tokenize(text)
    }

    fn tokenize(&self, text: &str) -> Result<TextTokens> {
        let tokenizer = self.tokenizer;
        let added = tokenizer.get_added_vocabulary();
        let mut parts = added.extract_and_normalize(Some(&self.normalizer), text);
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts).map_err(tokenizer_error)?;
        }
        parts
            .tokenize(|part| tokenizer.get_model().tokenize(part.get()))
            .map_err(tokenizer_error)?;
        let encoding = parts.into_encoding(None, 0, self.offsets).map_err(tokenizer_error)?;
        Ok(TextTokens {
            count: encoding.len(),
            kept: self.truncate_encoding(encoding, self.limit),
            is_complete: true,
        })
    }

    fn truncate_encoding(&self, mut tokens: Encoding, kept: usize) -> Encoding {
        let direction = match self.side {
            Some(TruncationSide::Left) => TruncationDirection::Left,
            _ => TruncationDirection::Right,
        };
        tokens.truncate(kept, 0, direction);
        // For a pair, the tokenizer would build the cross product of both texts' overflows.
        tokens.take_overflowing();
        tokens
    }

    fn post_process(&self, first: Encoding, mut second: Option<Encoding>) -> Result<Encoding> {
        if let Some(second) = &mut second {
            second.set_type_ids(vec![1; second.len()]);
        }
        self.tokenizer.post_process(first, second, self.add_special_tokens).map_err(tokenizer_error)
    }
}

/// Returns how many tokens each of two texts keeps, by transformers' `longest_first` strategy.
fn longest_first([first, second]: [usize; 2], budget: usize) -> [usize; 2] {
    let shorter = first.min(second).min(budget / 2);
    let longer = first.max(second).min(budget - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

fn tokenizer_error(error: tokenizers::Error) -> Error {
    ErrorKind::InvalidRequest.error(format!("cannot tokenize the input: {error}"))
}

#[test]
fn a_pair_is_cut_as_the_tokenizers_library_cuts_it() {
    use tokenizers::{Token, TruncationParams, truncate_encodings};
    let of_length = |n| Encoding::from_tokens(vec![Token::new(0, "a".into(), (0, 0)); n], 0);
    for (first, second, budget) in (0..900).map(|n| (n % 10, n / 10 % 10, 1 + n / 100)) {
        let limit = TruncationParams { max_length: budget, ..Default::default() };
        let (a, b) = truncate_encodings(of_length(first), Some(of_length(second)), &limit).unwrap();
        assert_eq!(longest_first([first, second], budget), [a.len(), b.unwrap().len()]);
    }
}
