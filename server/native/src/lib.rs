//! `lorabay._native`: the launcher's entry point and the CPU kernels. `_native.pyi` has its types.

mod arguments;
mod buffers;
mod cpu;
mod program;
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

/// Why the router would refuse an adapter's tokenizer. Both arguments are `TokenizerFiles` messages.
#[pyfunction]
fn check_vocabulary(base: &[u8], adapter: &[u8]) -> Option<String> {
    lorabay_text::validate_adapter_tokenizer(base, adapter).err().map(|error| format!("{error:#}"))
}

/// Why a grammar cannot be enforced, in JSON. This can exhaust the process, so it needs one of its own.
#[pyfunction]
fn try_grammar(grammar: &[u8]) -> String {
    lorabay_text::try_grammar(grammar.into())
}

/// Fills an adapter's chat template, which can exhaust the process too.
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
        program::{Program, kv_block_shape},
        render_chat, serve, try_grammar,
    };
}
