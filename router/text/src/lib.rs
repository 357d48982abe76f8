//! Turns text into tokens and back: tokenizers, chat templates, output parsers and grammars.

mod chat;
mod grammar;
mod sandbox;
mod tokenizer;

pub use chat::{
    ChatImage, ChatMessage, ChatRenderer, Conversation, IMAGE_PLACEHOLDER, OutputFormat,
    OutputParser, ParsedDelta, REASONING_KEYS, ReasoningFormat, TemplateFormat, ToolCallDelta,
    ToolConfig, ToolFunction, marker_tokens, render_chat,
};
pub use grammar::{GRAMMAR_STACK_BYTES, Grammar, GrammarCompiler, GrammarMatcher, try_grammar};
pub use tokenizer::{
    Detokenizer, GenerationConfig, StopStrings, TextProcessor, TextProcessorCache, TokenBytes,
    Tokenizer, encode_chat, parse_json, probe_lengths, validate_adapter_tokenizer,
};
