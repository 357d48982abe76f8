//! `lorabay._native`: the launcher's entry point and the CPU kernels. `_native.pyi` has its types.

mod arguments;
mod buffers;
mod cpu;
mod digest;
mod fair_queue;
mod merge;
#[macro_use]
mod packing;
mod program;
mod quantizer;
mod sampling;
mod weights;

use pyo3::prelude::*;
use std::ffi::OsString;
use std::path::PathBuf;

/// Runs `lorabay serve` to its end and returns the exit status. `python` will run the shard.
#[pyfunction]
fn serve(py: Python, python: PathBuf, arguments: Vec<OsString>) -> i32 {
    py.detach(|| lorabay_launcher::run(&python, arguments))
}

/// Returns why the router would refuse an adapter's tokenizer, or `None` if it would accept it. Both
/// arguments are encoded `TokenizerFiles` messages.
#[pyfunction]
fn check_vocabulary(base: &[u8], adapter: &[u8]) -> Option<String> {
    lorabay_text::validate_adapter_tokenizer(base, adapter).err().map(|error| format!("{error:#}"))
}

/// Compiles a grammar, and returns the error or null as JSON. Call it only in a sandboxed process.
#[pyfunction]
fn try_grammar(grammar: &[u8]) -> String {
    lorabay_text::try_grammar(grammar)
}

/// Renders an adapter's chat template, and returns JSON. Call it only in a sandboxed process.
#[pyfunction]
fn render_chat(task: &[u8]) -> String {
    lorabay_text::render_chat(task)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        check_vocabulary,
        cpu::{Cpu, instruction_sets},
        digest::blake3_digest,
        fair_queue::{FairQueue, Turn, lower_thread_priority},
        merge::{merge_strategies, validate_merge},
        packing::{adapter_matrix_scale, pack_adapter_matrix, pack_base_matrix},
        program::{Program, kv_block_shape},
        quantizer::quantize,
        render_chat, serve, try_grammar,
    };
}
