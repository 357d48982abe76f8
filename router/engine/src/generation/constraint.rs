//! From the format of a reply to the grammar that enforces it.

use lorabay_text::{GrammarCompiler, GrammarMatcher, OutputFormat, TextProcessor};
use lorabay_types::{ErrorKind, Result, run_blocking};
use tracing::{Instrument, info_span};

pub struct Constraint {
    /// As it is enforced.
    pub format: OutputFormat,
    /// With the mask for the first token. `None` if every token is allowed throughout.
    pub start: Option<(GrammarMatcher, Vec<u8>)>,
}

impl Constraint {
    pub async fn new(
        format: OutputFormat,
        compiler: &GrammarCompiler,
        vocabulary: &TextProcessor,
    ) -> Result<Self> {
        if !format.has_grammar() {
            return Ok(Self { format, start: None });
        }
        let compile = async |format: OutputFormat| {
            let written = move || format.grammar().map(|grammar| (format, grammar));
            let (format, grammar) = run_blocking(written).await?;
            let compiled = compiler.compile(grammar, vocabulary.clone());
            let start = compiled.instrument(info_span!("compile_grammar")).await?;
            Ok(Self { format, start: Some(start) })
        };
        let outcome: Result<_> = compile(format.clone()).await;
        match &outcome {
            Err(error) if error.kind == ErrorKind::InvalidRequest => {
                match format.with_relaxed_schemas() {
                    Some(outlined) => compile(outlined).await,
                    None => outcome,
                }
            }
            _ => outcome,
        }
    }
}
