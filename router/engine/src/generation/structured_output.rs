//! Compiles the grammar that enforces an output format.

use lorabay_text::{GrammarCompiler, GrammarMatcher, OutputFormat, TextProcessor};
use lorabay_types::{ErrorKind, Result, run_blocking};
use tracing::{Instrument, info_span};

pub struct CompiledGrammar {
    pub matcher: GrammarMatcher,
    pub first_token_bitmask: Vec<u8>,
}

/// Returns the format as it is enforced, and its grammar unless every token is always allowed.
/// If the grammar is rejected, this tries again with the format's schemas relaxed.
pub async fn compile_output_format(
    format: OutputFormat,
    compiler: &GrammarCompiler,
    text_processor: &TextProcessor,
) -> Result<(OutputFormat, Option<CompiledGrammar>)> {
    if !format.has_grammar() {
        return Ok((format, None));
    }
    let compile = async |format: OutputFormat| -> Result<_> {
        let write_grammar = move || format.grammar().map(|grammar| (format, grammar));
        let (format, grammar) = run_blocking(write_grammar).await?;
        let (matcher, first_token_bitmask) = compiler
            .compile(grammar, text_processor.clone())
            .instrument(info_span!("compile_grammar"))
            .await?;
        Ok((format, Some(CompiledGrammar { matcher, first_token_bitmask })))
    };
    let result = compile(format.clone()).await;
    if result.as_ref().is_err_and(|error| error.kind == ErrorKind::InvalidRequest)
        && let Some(relaxed) = format.with_relaxed_schemas()
    {
        return compile(relaxed).await;
    }
    result
}
