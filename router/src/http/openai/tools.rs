//! A chat's `tools` and `tool_choice`.

use crate::http::body::deserialize_item;
use lorabay_text::{ToolConfig, ToolFunction};
use lorabay_types::{Result, require};
use serde::Deserialize;
use serde_json::Value;
use std::collections::HashSet;
use utoipa::ToSchema;

const MAX_TOOLS: usize = 512;
/// The keys under which other APIs put a function's schema, and `properties` for an inlined schema.
const SCHEMA_KEYS: [&str; 6] =
    ["parameters", "input_schema", "inputSchema", "schema", "arguments", "properties"];

#[derive(Deserialize, ToSchema)]
pub struct Tool {
    function: FunctionDefinition,
    /// The same as `function.strict`. Some clients put it here.
    strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct FunctionDefinition {
    name: String,
    /// A JSON schema of type object.
    parameters: Option<Value>,
    /// Refuses a schema that cannot be enforced in full.
    strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected none, auto, required, a named function or allowed_tools")]
pub enum ToolChoice {
    Mode(ToolMode),
    Named(NamedTool),
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolMode {
    None,
    Auto,
    Required,
}

/// The prompt shows all tools, and the model may call only these.
#[derive(Deserialize, ToSchema)]
pub struct AllowedTools {
    mode: ToolMode,
    tools: Vec<NamedTool>,
}

#[derive(Deserialize, ToSchema)]
pub struct NamedTool {
    function: FunctionName,
}

#[derive(Deserialize, ToSchema)]
struct FunctionName {
    name: String,
}

/// Refuses a schema under the wrong key. Without `parameters`, the function would silently be
/// called with no arguments.
fn refuse_misplaced_schema(definition: &Value, index: usize) -> Result<()> {
    for key in SCHEMA_KEYS {
        require!(
            definition[key].is_null() && definition["function"][key].is_null(),
            "tools[{index}] has `{key}`, but a function's schema belongs in `function.parameters`"
        );
    }
    Ok(())
}

/// Validates `tools` and `tool_choice`. It returns `None` if the chat has no tools.
pub fn tool_config(
    definitions: Vec<Value>,
    choice: Option<ToolChoice>,
    is_parallel: bool,
) -> Result<Option<ToolConfig>> {
    require!(definitions.len() <= MAX_TOOLS, "`tools` has more than {MAX_TOOLS} entries");
    let mut callable = Vec::new();
    let mut names = HashSet::new();
    for (index, definition) in definitions.iter().enumerate() {
        let Tool { function, strict } = deserialize_item(definition, "tools", index)?;
        let is_strict = function.strict.or(strict) == Some(true);
        let FunctionDefinition { name, parameters, .. } = function;
        require!(names.insert(name.clone()), "`tools` has two functions named {name:?}");
        if parameters.is_none() {
            refuse_misplaced_schema(definition, index)?;
        }
        let parameters = parameters.unwrap_or_default();
        callable.push(ToolFunction { name, parameters, is_strict });
    }
    let choice = choice.unwrap_or(ToolChoice::Mode(ToolMode::Auto));
    let parallel_tool_calls = is_parallel && !matches!(choice, ToolChoice::Named(_));
    let (mode, allowed) = match choice {
        ToolChoice::Mode(mode) => (mode, None),
        ToolChoice::Named(tool) => (ToolMode::Required, Some(vec![tool])),
        ToolChoice::Allowed { allowed_tools } => (allowed_tools.mode, Some(allowed_tools.tools)),
    };
    if let Some(allowed) = allowed {
        let allowed: HashSet<_> = allowed.into_iter().map(|tool| tool.function.name).collect();
        require!(
            allowed.is_subset(&names),
            "`tool_choice` asks for a function that is not in `tools`"
        );
        callable.retain(|function| allowed.contains(&function.name));
    }
    if mode == ToolMode::None {
        callable.clear();
    }
    let is_call_required = mode == ToolMode::Required;
    require!(
        !(is_call_required && callable.is_empty()),
        "`tool_choice` asks for a call, but allows no function"
    );
    let tools = ToolConfig { definitions, callable, is_call_required, parallel_tool_calls };
    Ok(Some(tools).filter(|tools| !tools.definitions.is_empty()))
}
