//! The flags that limit a chat's images.

use super::count;
use bytesize::ByteSize;
use clap::Args;

#[derive(Args)]
pub struct ImageFlags {
    /// The images in one chat. With 0 the vision tower is not loaded
    #[arg(long, value_name = "N", default_value_t = 16, help_heading = "Images")]
    pub max_images: u16,
    /// One image's file. A data URL also counts against --max-body-size
    #[arg(long, value_name = "SIZE", default_value = "20MiB", help_heading = "Images")]
    pub max_image_size: ByteSize,
    /// One image's width times its height, before it is resized
    #[arg(long, value_name = "N", default_value_t = 25_000_000, value_parser = count(1 << 30), help_heading = "Images")]
    pub max_image_pixels: usize,
    /// The hosts that images may be fetched from [default: none]
    #[arg(long, value_name = "HOST", num_args = 1.., help_heading = "Images")]
    pub allowed_media_domains: Vec<String>,
}
