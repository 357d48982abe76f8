//! A chat's images, from their URLs to their places among its tokens.

use super::RequestContext;
use crate::Engine;
use crate::memory::MemoryReservation;
use lorabay_types::proto::{EncodedImage, Image, ImageRequest, VisionInfo};
use lorabay_types::{Error, ErrorKind, Result, require};
use tokio::sync::Semaphore;

/// The shard encodes one at a time. The others are being fetched, or wait there with their bytes.
static AT_ONCE: Semaphore = Semaphore::const_new(8);

pub struct Images {
    each: Vec<EncodedImage>,
    vision: VisionInfo,
    /// For their features.
    memory: MemoryReservation,
}

impl Images {
    /// Before the template, which may fail on images that it does not expect.
    pub fn check(engine: &Engine, permit: &RequestContext, count: usize) -> Result<()> {
        if let Some(reason) = permit.tasks.image_refusal.as_ref().filter(|_| count > 0) {
            let subject = permit.subject();
            return Err(
                ErrorKind::InvalidRequest.error(format!("{subject} takes no images: {reason}"))
            );
        }
        let limit = engine.config.max_images;
        require!(count <= limit, "the chat has {count} images, but --max-images is {limit}");
        Ok(())
    }

    /// Also returns the prompt with each image's tokens for its placeholder. Together they may have
    /// `max_tokens`.
    pub async fn encode(
        engine: &Engine,
        permit: &RequestContext,
        (urls, prompt): (&[String], &str),
        mut max_tokens: usize,
        skips_features: bool,
    ) -> Result<(Self, String)> {
        let count = urls.len();
        let vision = engine.shard_info.vision.clone().unwrap_or_default();
        let placeholder = &vision.placeholder;
        let written = prompt.matches(placeholder).count();
        require!(
            written == count,
            "the chat has {count} images, but its template wrote {placeholder} {written} times"
        );
        let (mut each, mut memory, mut text) =
            (Vec::new(), engine.memory.empty_reservation(), String::new());
        let mut around = prompt.split(placeholder);
        for ((index, url), before) in urls.iter().enumerate().zip(&mut around) {
            let _turn = AT_ONCE.acquire().await.map_err(|_| Error::shutting_down())?;
            let request = ImageRequest {
                url: url.clone(),
                adapter: permit.handle(),
                max_tokens: max_tokens as u32,
                scope: format!("{:?}", (permit.share.tenant.0, &permit.cache_salt)),
                skips_features,
            };
            let encoded = engine.driver.encode_image(request).await;
            let encoded =
                encoded.map_err(|error| error.with_message(format!("image {index}: {error}")))?;
            memory.grow(encoded.image.as_ref().map_or(0, |image| image.features.len()))?;
            max_tokens = max_tokens.saturating_sub(encoded.num_tokens as usize);
            text.extend([before, &encoded.text]);
            each.push(encoded);
        }
        text.extend(around);
        Ok((Self { each, vision, memory }, text))
    }

    /// Finds each image's tokens.
    pub fn place(self, ids: &[u32]) -> Result<(Vec<Image>, MemoryReservation)> {
        let positions = (0..).zip(ids).filter(|(_, id)| **id == self.vision.token_id);
        let positions: Vec<u32> = positions.map(|(position, _)| position).collect();
        let wanted: usize = self.each.iter().map(|each| each.num_tokens as usize).sum();
        let found = positions.len();
        require!(
            found == wanted,
            "the images have {wanted} tokens, but the prompt has {found} of them; its text cannot spell that token, nor can truncation cut an image"
        );
        let mut rest = &positions[..];
        let place = |EncodedImage { num_tokens: token_count, image, .. }| {
            let own;
            (own, rest) = rest.split_at(token_count as usize);
            Some(Image { start: *own.first()?, end: own.last()? + 1, ..image? })
        };
        Ok((self.each.into_iter().filter_map(place).collect(), self.memory))
    }
}
