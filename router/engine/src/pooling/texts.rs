//! Tokenises a text or a pair within a limit, which leaves the tokenizer's special tokens in place.

use super::{PoolingOptions, TokenizedInput};
use lorabay_text::trial_lengths;
use lorabay_types::proto::TextSettings;
use lorabay_types::{Error, ErrorKind, Result, require};
use serde::Deserialize;
use std::sync::Arc;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{Encoding, Model, OffsetType, PostProcessor, PreTokenizer};
use tokenizers::{Tokenizer, TruncationDirection};

#[derive(Clone, Copy)]
pub struct Truncation {
    /// The model's limit applies too.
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
    /// In place of the tokenizer's own.
    normalizer: Sequence,
    limit: usize,
    side: Option<TruncationSide>,
    add_special_tokens: bool,
    offsets: OffsetType,
    /// The last first text, which a query is for many documents.
    known: Option<(Arc<str>, Words)>,
}

/// A text's tokens without any special ones, up to the limit.
#[derive(Clone)]
struct Words {
    kept: Encoding,
    /// Of all that were read.
    count: usize,
    is_whole: bool,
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
            known: None,
        }
    }

    /// `index` is the input's, for errors.
    pub fn encode(
        &mut self,
        index: usize,
        prompt: &str,
        first: &Arc<str>,
        second: Option<&str>,
    ) -> Result<TokenizedInput> {
        let text = [prompt, if self.is_known(first) { "" } else { first }].concat();
        let mut words = match self.known.as_ref().filter(|_| self.is_known(first)) {
            Some((_, words)) => words.clone(),
            None => self.enough_words(&text)?,
        };
        let mut others = second.map(|text| self.enough_words(text)).transpose()?;
        // Where both texts are cut to half, the longer one gets the odd token.
        if let Some((others, second)) = others.as_mut().zip(second)
            && self.side.is_some()
            && words.count.min(others.count) > self.limit
        {
            *others = self.words(second)?;
            if !words.is_whole {
                words = self.words(&[prompt, first].concat())?;
            }
        }
        self.known = second.map(|_| (first.clone(), words.clone()));

        let processor = self.tokenizer.get_post_processor().filter(|_| self.add_special_tokens);
        let special = processor.map_or(0, |own| own.added_tokens(second.is_some()));
        let counts = [words.count, others.as_ref().map_or(0, |others| others.count)];
        let is_whole = words.is_whole && others.as_ref().is_none_or(|others| others.is_whole);
        self.check(index, special + counts[0] + counts[1], is_whole)?;
        require!(special < self.limit, "{} tokens leave no room for a text", self.limit);
        let [own, other] = longest_first(counts, self.limit - special);
        let pair = others.map(|others| self.cut(others.kept, other));
        let tokens = self.finish(self.cut(words.kept, own), pair)?;

        let mut prepared = TokenizedInput {
            prompt: tokens.get_ids().to_vec().into(),
            prompt_length: self.prompt_length(prompt)?,
            pair_start: tokens.get_type_ids().iter().position(|kind| *kind > 0),
            offsets: Vec::new(),
        };
        if self.offsets == OffsetType::Char {
            let places = tokens.get_offsets().iter().zip(tokens.get_special_tokens_mask());
            let place = |(&(start, end), &is_special)| (is_special == 0).then_some(start..end);
            (prepared.offsets, prepared.prompt.text) = (places.map(place).collect(), Some(text));
        }
        Ok(prepared)
    }

    pub fn truncate_ids(&self, index: usize, mut ids: Vec<u32>) -> Result<TokenizedInput> {
        self.check(index, ids.len(), true)?;
        match self.side {
            Some(TruncationSide::Left) => drop(ids.drain(..ids.len().saturating_sub(self.limit))),
            _ => ids.truncate(self.limit),
        }
        Ok(TokenizedInput { prompt: ids.into(), ..TokenizedInput::default() })
    }

    fn is_known(&self, text: &Arc<str>) -> bool {
        self.known.as_ref().is_some_and(|(known, _)| Arc::ptr_eq(known, text))
    }

    fn check(&self, index: usize, count: usize, is_whole: bool) -> Result<()> {
        let (limit, over) = (self.limit, if is_whole { "" } else { "over " });
        require!(
            count <= limit || self.side.is_some(),
            "This model's maximum context length is {limit} tokens. However, input {index} has {over}{count} tokens. To cut it, set `truncate_prompt_tokens`, or `truncate` on LoRAX's routes."
        );
        Ok(())
    }

    /// As sentence-transformers counts: the prompt alone, but for a special token at its end.
    fn prompt_length(&self, prompt: &str) -> Result<usize> {
        if prompt.is_empty() {
            return Ok(0);
        }
        let tokens = self.finish(self.words(prompt)?.kept, None)?;
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let last = tokens.get_ids().last().and_then(|id| added.get(id));
        Ok(tokens.len() - usize::from(last.is_some_and(|token| token.special)))
    }

    fn enough_words(&self, text: &str) -> Result<Words> {
        let (enough, lengths) = trial_lengths(text, self.limit);
        for bytes in lengths {
            let part = match self.side {
                // They count from the text's start.
                Some(TruncationSide::Left) if self.offsets == OffsetType::Char => break,
                Some(TruncationSide::Left) => &text[text.floor_char_boundary(text.len() - bytes)..],
                _ => &text[..text.floor_char_boundary(bytes)],
            };
            let words = self.words(part)?;
            if words.count > enough {
                return Ok(Words { is_whole: false, ..words });
            }
        }
        self.words(text)
    }

    fn words(&self, text: &str) -> Result<Words> {
        let tokenizer = self.tokenizer;
        let added = tokenizer.get_added_vocabulary();
        let mut parts = added.extract_and_normalize(Some(&self.normalizer), text);
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts).map_err(failed)?;
        }
        parts.tokenize(|part| tokenizer.get_model().tokenize(part.get())).map_err(failed)?;
        let all = parts.into_encoding(None, 0, self.offsets).map_err(failed)?;
        Ok(Words { count: all.len(), kept: self.cut(all, self.limit), is_whole: true })
    }

    fn cut(&self, mut tokens: Encoding, kept: usize) -> Encoding {
        let direction = match self.side {
            Some(TruncationSide::Left) => TruncationDirection::Left,
            _ => TruncationDirection::Right,
        };
        tokens.truncate(kept, 0, direction);
        // Of a pair, the tokenizer would combine each piece that is left over with each of the other.
        tokens.take_overflowing();
        tokens
    }

    fn finish(&self, first: Encoding, mut second: Option<Encoding>) -> Result<Encoding> {
        second.iter_mut().for_each(|own| own.set_type_ids(vec![1; own.len()]));
        self.tokenizer.post_process(first, second, self.add_special_tokens).map_err(failed)
    }
}

/// How many tokens each of two texts keeps, by transformers' strategy of that name.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

fn failed(error: tokenizers::Error) -> Error {
    ErrorKind::InvalidRequest.error(format!("cannot tokenize the input: {error}"))
}

#[test]
fn a_pair_is_cut_as_the_tokenizers_library_cuts_it() {
    use tokenizers::{Token, TruncationParams, truncate_encodings};
    let of_length = |n| Encoding::from_tokens(vec![Token::new(0, "a".into(), (0, 0)); n], 0);
    for (first, second, room) in (0..900).map(|n| (n % 10, n / 10 % 10, 1 + n / 100)) {
        let limit = TruncationParams { max_length: room, ..Default::default() };
        let (a, b) = truncate_encodings(of_length(first), Some(of_length(second)), &limit).unwrap();
        assert_eq!(longest_first([first, second], room), [a.len(), b.unwrap().len()]);
    }
}
