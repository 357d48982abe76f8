//! Encodes a chat's images, and finds their positions among the prompt's tokens.

use crate::driver::Driver;
use crate::memory::{MemoryBudget, MemoryReservation};
use crate::request_context::RequestContext;
use lorabay_text::Conversation;
use lorabay_types::proto::{EncodedImage, Image, ImageRequest, VisionInfo};
use lorabay_types::{ErrorKind, Result, Work, require};

/// Has the shards run the vision tower on images.
pub struct ImageEncoder {
    pub driver: Driver,
    pub vision: VisionInfo,
    pub max_images: usize,
    pub memory: MemoryBudget,
}

/// The encoded images of one prompt, in order.
pub struct EncodedImages {
    images: Vec<EncodedImage>,
    image_token_id: u32,
    feature_memory: MemoryReservation,
}

impl ImageEncoder {
    /// Checks that a request may have this many images.
    pub fn check(&self, context: &RequestContext, num_images: usize) -> Result<()> {
        if num_images > 0
            && let Some(reason) = &context.tasks.image_refusal
        {
            let message = format!("{} takes no images: {reason}", context.model_description());
            return Err(ErrorKind::InvalidRequest.error(message));
        }
        let limit = self.max_images;
        require!(
            num_images <= limit,
            "the chat has {num_images} images, but --max-images is {limit}"
        );
        Ok(())
    }

    /// Encodes the chat's images, which may have `max_tokens` tokens in total. It also returns the
    /// prompt with each placeholder expanded into its image's tokens.
    pub async fn encode(
        &self,
        context: &RequestContext,
        chat: &Conversation,
        prompt: &str,
        mut max_tokens: usize,
        skip_features: bool,
    ) -> Result<(EncodedImages, String)> {
        let placeholder = &self.vision.placeholder;
        let num_images = chat.images.len();
        let num_placeholders = prompt.matches(placeholder).count();
        require!(
            num_placeholders == num_images,
            "the chat has {num_images} images, but its template wrote {placeholder} {num_placeholders} times"
        );
        let mut images = Vec::new();
        let mut feature_memory = self.memory.empty_reservation(context.requester());
        let mut expanded_prompt = String::new();
        let mut texts = prompt.split(placeholder);
        for ((index, image), preceding_text) in chat.images.iter().enumerate().zip(&mut texts) {
            let _permit = Work::Image.acquire(context.requester()).await;
            let request = ImageRequest {
                url: image.url.clone(),
                adapter: context.adapter_handle(),
                max_tokens: max_tokens as u32,
                scope: format!("{:?}", (context.share.tenant.0, &context.cache_salt)),
                skips_features: skip_features,
                mm_processor_kwargs: chat.mm_processor_kwargs.clone(),
                is_low_detail: image.is_low_detail,
                requester: Some(context.requester().into()),
            };
            let encoded = self.driver.encode_image(request).await;
            let encoded =
                encoded.map_err(|error| error.with_message(format!("image {index}: {error}")))?;
            feature_memory.grow(encoded.image.as_ref().map_or(0, |image| image.features.len()))?;
            max_tokens = max_tokens.saturating_sub(encoded.num_tokens as usize);
            expanded_prompt.extend([preceding_text, &encoded.text]);
            images.push(encoded);
        }
        expanded_prompt.extend(texts);
        let image_token_id = self.vision.token_id;
        Ok((EncodedImages { images, image_token_id, feature_memory }, expanded_prompt))
    }
}

impl EncodedImages {
    /// Gives each image the range of its tokens in the prompt.
    pub fn locate(self, token_ids: &[u32]) -> Result<(Vec<Image>, MemoryReservation)> {
        let mut positions: Vec<u32> = Vec::new();
        for (position, id) in (0..).zip(token_ids) {
            if *id == self.image_token_id {
                positions.push(position);
            }
        }
        let expected: usize = self.images.iter().map(|image| image.num_tokens as usize).sum();
        let actual = positions.len();
        require!(
            actual == expected,
            "the images have {expected} tokens, but the prompt has {actual} of them; its text cannot spell that token, nor can truncation cut an image"
        );
        let mut images = Vec::new();
        let mut remaining = &positions[..];
        for EncodedImage { num_tokens, image, .. } in self.images {
            let (image_positions, rest) = remaining.split_at(num_tokens as usize);
            remaining = rest;
            if let Some(image) = image
                && let Some((first, last)) = image_positions.first().zip(image_positions.last())
            {
                images.push(Image { start: *first, end: last + 1, ..image });
            }
        }
        Ok((images, self.feature_memory))
    }
}
