//! Compiles the grammar that enforces an output format.

use lorabay_text::{GrammarCompiler, GrammarMatcher, OutputFormat, TextProcessor};
use lorabay_types::{ErrorKind, Requester, Result, Work};
use std::sync::Arc;
use tracing::{Instrument, info_span};

pub struct CompiledGrammar {
    pub matcher: GrammarMatcher,
    pub first_token_bitmask: Vec<u8>,
}

/// Returns the format as it is enforced, and its grammar unless every token is always allowed.
/// If the grammar is rejected, this tries again with the format's schemas relaxed.
pub async fn compile_output_format(
    requester: Requester,
    format: OutputFormat,
    compiler: &GrammarCompiler,
    text_processor: &TextProcessor,
) -> Result<(OutputFormat, Option<CompiledGrammar>)> {
    if !format.has_grammar() {
        return Ok((format, None));
    }
    let compile = async |format: &Arc<OutputFormat>| -> Result<_> {
        let format = format.clone();
        let (matcher, first_token_bitmask) = compiler
            .compile(requester, move || format.grammar(), text_processor.clone())
            .instrument(info_span!("compile_grammar"))
            .await?;
        Ok(CompiledGrammar { matcher, first_token_bitmask })
    };
    let mut format = Arc::new(format);
    let grammar = match compile(&format).await {
        Err(error) if error.kind == ErrorKind::InvalidRequest => {
            let relax = move || Arc::unwrap_or_clone(format).with_relaxed_schemas().ok_or(error);
            format = Arc::new(Work::Grammar.run(requester, relax).await?);
            compile(&format).await?
        }
        result => result?,
    };
    Ok((Arc::unwrap_or_clone(format), Some(grammar)))
}
