//! Defines the flags that say which hardware the shards use.

use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use lorabay_engine::config::values::{count, positive_fraction};

#[derive(Args)]
pub struct DeviceFlags {
    /// The kind of device that runs the model. auto is cuda if the machine has an NVIDIA GPU
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// The number of threads that run the model [default: one for each core that the process may
    /// use]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub threads: Option<usize>,
    /// The memory for weights, adapter pool and KV cache together, such as 2GiB [default: all]
    #[arg(long, value_name = "SIZE")]
    pub device_memory: Option<ByteSize>,
    /// The same limit as a fraction of a GPU's memory
    #[arg(long, env = "CUDA_MEMORY_FRACTION", alias = "cuda-memory-fraction", value_name = "SHARE", value_parser = positive_fraction)]
    pub gpu_memory_utilization: Option<f64>,
    /// Splits the model over this many devices, by tensor parallelism
    #[arg(long, env, visible_alias = "tensor-parallel-size", value_name = "N", default_value_t = 1, value_parser = count(64))]
    pub num_shard: usize,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}
