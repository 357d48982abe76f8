//! Defines the flags that limit a chat's images.

use super::values::count;
use bytesize::ByteSize;
use clap::Args;
use serde_json::{Map, Value};

#[derive(Args, Clone)]
pub struct ImageFlags {
    /// The most images in one chat. With 0, the vision tower is not loaded
    #[arg(long, value_name = "N", default_value_t = 16)]
    pub max_images: u16,
    /// The largest image file. A data URL also counts against --max-body-size
    #[arg(long, value_name = "SIZE", default_value = "20MiB")]
    pub max_image_size: ByteSize,
    /// The most pixels in one image, before it is resized
    #[arg(long, value_name = "N", default_value_t = 25_000_000, value_parser = count(1 << 30))]
    pub max_image_pixels: usize,
    /// The hosts that images may be fetched from [default: none]
    #[arg(long, value_name = "HOST", num_args = 1..)]
    pub allowed_media_domains: Vec<String>,
    /// Settings of the image processor, such as '{"max_pixels": 1000000}'. No request or adapter
    /// gets larger images than they allow
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub mm_processor_kwargs: Option<String>,
}

/// Checks that the text is a JSON object. Only the shard knows which keys the model takes.
fn json_object(text: &str) -> serde_json::Result<String> {
    serde_json::from_str::<Map<String, Value>>(text)?;
    Ok(text.into())
}
