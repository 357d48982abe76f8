//! Parses a schema's keywords into nodes, and resolves its references. Each keyword is applied,
//! unsupported, or an annotation, as every unknown one is in JSON Schema.

use super::constraints::{Constraints, Keywords, NodeId, expect, type_of};
use super::{Count, Decimal, Numbers, Pattern};
use crate::grammar::unenforceable;
use lorabay_types::{Result, require};
use referencing::{Draft, Registry, Resolver, Retrieve, Uri};
use serde_json::Value;
use std::collections::HashMap;

/// The base URI of a schema without an `$id`.
const BASE_URI: &str = "json-schema:///";

pub enum Node {
    Constraints(Box<Constraints>),
    AllOf(Vec<NodeId>),
    AnyOf(Vec<NodeId>),
    OneOf(Vec<NodeId>),
}

pub fn parse(schema: &Value, is_strict: bool) -> Result<Vec<Node>> {
    require!(schema.is_object() || *schema == true, "a JSON schema must be an object");
    let draft = Draft::default().detect(schema).unwrap_or_default();
    let resource = draft.create_resource(schema.clone());
    let uri = resource.id().unwrap_or(BASE_URI).to_owned();
    let options = Registry::options().draft(draft).retriever(OtherDocuments { is_strict });
    let registry = options.build([(&uri, resource)]).map_err(unenforceable)?;
    let root = registry.try_resolver(&uri).and_then(|resolver| resolver.lookup("#"));
    let (schema, resolver, _) = root.map_err(unenforceable)?.into_inner();
    let mut parser = Parser { draft, is_strict, nodes: Vec::new(), node_ids: HashMap::new() };
    parser.resolved(schema, &resolver)?;
    Ok(parser.nodes)
}

/// Resolves references to other documents without fetching them. A strict schema is refused, and
/// otherwise such a reference allows any value.
struct OtherDocuments {
    is_strict: bool,
}

impl Retrieve for OtherDocuments {
    fn retrieve(
        &self,
        _: &Uri<String>,
    ) -> std::result::Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        if self.is_strict { Err("it is another document".into()) } else { Ok(true.into()) }
    }
}

struct Parser {
    draft: Draft,
    is_strict: bool,
    nodes: Vec<Node>,
    /// Each schema has one node, however many references lead to it.
    node_ids: HashMap<*const Value, NodeId>,
}

impl Parser {
    fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Passes on a part's error if the schema is strict, and otherwise skips the part.
    fn unless_strict<T>(&self, part: Result<T>) -> Result<Option<T>> {
        if self.is_strict { part.map(Some) } else { Ok(part.ok()) }
    }

    fn subschema(&mut self, schema: &Value, parent: &Resolver) -> Result<NodeId> {
        let resolver = parent.in_subresource(self.draft.create_resource_ref(schema));
        self.resolved(schema, resolver.as_ref().unwrap_or(parent))
    }

    fn subschemas(
        &mut self,
        keyword: &str,
        list: &Value,
        parent: &Resolver,
    ) -> Result<Vec<NodeId>> {
        let schemas = expect(keyword, "a list", list.as_array())?;
        schemas.iter().map(|schema| self.subschema(schema, parent)).collect()
    }

    /// Parses a schema whose `$id` is already the base of `resolver`.
    fn resolved(&mut self, schema: &Value, resolver: &Resolver) -> Result<NodeId> {
        if let Some(id) = self.node_ids.get(&std::ptr::from_ref(schema)) {
            return Ok(*id);
        }
        let id = self.add(Node::AllOf(Vec::new()));
        self.node_ids.insert(schema, id);
        match schema {
            Value::Bool(true) => {}
            Value::Bool(false) => self.nodes[id] = Node::AnyOf(Vec::new()),
            Value::Object(keywords) => self.nodes[id] = self.keywords(keywords, resolver)?,
            _ => require!(!self.is_strict, "a schema must be an object or a Boolean, not {schema}"),
        }
        Ok(id)
    }

    fn keywords(&mut self, keywords: &Keywords, resolver: &Resolver) -> Result<Node> {
        let mut constraints = Constraints::default();
        // `type` comes before the other keywords, since `format` depends on it.
        if let Some(names) = keywords.get("type") {
            self.unless_strict(constraints.apply_type(names))?;
        }
        let mut parts = Vec::new();
        // The order of the parts becomes that of an object's properties.
        let mut constraints_position = 0;
        for (keyword, value) in keywords {
            // Ignore an `enum` as in `{"type": "boolean", "enum": ["true"]}`, which would forbid an
            // optional argument.
            if keyword == "enum" && !self.is_strict && constraints.excludes_all(value) {
                continue;
            }
            if keyword == "properties" {
                constraints_position = parts.len();
            }
            let combined = self.combination(keyword, value, resolver);
            parts.extend(self.unless_strict(combined)?.flatten().map(|node| self.add(node)));
            let applied = self.apply(&mut constraints, keyword, keywords, resolver);
            self.unless_strict(applied)?;
        }
        // Without a pattern that had to be left out, its keys would count as additional.
        let patterns = keywords.get("patternProperties").and_then(Value::as_object);
        if patterns.is_some_and(|patterns| patterns.len() > constraints.pattern_properties.len()) {
            constraints.additional_properties = None;
        }
        // Without a node for empty constraints, a bare `$ref` is an `AllOf` of its target alone.
        if !constraints.is_empty() {
            parts.insert(constraints_position, self.add(Node::Constraints(constraints.into())));
        }
        // transformers writes OpenAPI's `nullable` for an `Optional` argument.
        if keywords.get("nullable") == Some(&true.into()) {
            return Ok(Node::AnyOf(vec![
                self.add(Node::AllOf(parts)),
                self.constant(&Value::Null),
            ]));
        }
        Ok(Node::AllOf(parts))
    }

    /// Returns the node of a keyword that combines other schemas or lists values.
    fn combination(
        &mut self,
        keyword: &str,
        value: &Value,
        resolver: &Resolver,
    ) -> Result<Option<Node>> {
        Ok(Some(match keyword {
            "allOf" => Node::AllOf(self.subschemas(keyword, value, resolver)?),
            "oneOf" if self.is_strict => Node::OneOf(self.subschemas(keyword, value, resolver)?),
            "anyOf" | "oneOf" => Node::AnyOf(self.subschemas(keyword, value, resolver)?),
            "$ref" => {
                let target = resolver.lookup(expect(keyword, "a string", value.as_str())?);
                let target = target.map_err(unenforceable)?;
                Node::AllOf(vec![self.resolved(target.contents(), target.resolver())?])
            }
            "const" => Node::AllOf(vec![self.constant(value)]),
            "enum" => {
                let values = expect(keyword, "a list", value.as_array())?;
                Node::AnyOf(values.iter().map(|value| self.constant(value)).collect())
            }
            _ => return Ok(None),
        }))
    }

    fn constant(&mut self, value: &Value) -> NodeId {
        let mut constraints =
            Constraints { excluded_types: !type_of(value), ..Constraints::default() };
        match value {
            Value::Null => {}
            Value::Bool(_) | Value::String(_) => constraints.constant = Some(value.clone()),
            Value::Number(number) => {
                constraints.numbers = Numbers::exactly(Decimal::of(number));
                constraints.numbers.is_integer = !number.is_f64();
            }
            Value::Array(items) => {
                constraints.prefix_items = items.iter().map(|item| self.constant(item)).collect();
                constraints.item_count = Count::exactly(items.len());
            }
            Value::Object(fields) => {
                constraints.keys = fields.keys().cloned().collect();
                constraints.required = constraints.keys.clone();
                constraints.properties =
                    fields.iter().map(|(key, value)| (key.clone(), self.constant(value))).collect();
                constraints.additional_properties = Some(self.add(Node::AnyOf(Vec::new())));
            }
        }
        self.add(Node::Constraints(constraints.into()))
    }

    fn apply(
        &mut self,
        constraints: &mut Constraints,
        keyword: &str,
        keywords: &Keywords,
        resolver: &Resolver,
    ) -> Result<()> {
        let value = &keywords[keyword];
        // Before draft 2020-12, a list in `items` was the prefix, and `additionalItems` the rest.
        let has_older_prefix = keywords.get("items").is_some_and(Value::is_array);
        match keyword {
            "prefixItems" => {
                constraints.prefix_items = self.subschemas(keyword, value, resolver)?
            }
            "items" if has_older_prefix => {
                constraints.prefix_items = self.subschemas(keyword, value, resolver)?
            }
            "items" => constraints.items = Some(self.subschema(value, resolver)?),
            "additionalItems" if has_older_prefix => {
                constraints.items = Some(self.subschema(value, resolver)?)
            }
            "properties" => {
                for (key, schema) in expect(keyword, "an object", value.as_object())? {
                    constraints.keys.push(key.clone());
                    constraints.properties.insert(key.clone(), self.subschema(schema, resolver)?);
                }
            }
            "patternProperties" => {
                for (regex, schema) in expect(keyword, "an object", value.as_object())? {
                    let pattern = Pattern::parse(regex).map_err(unenforceable)?;
                    constraints
                        .pattern_properties
                        .push((pattern, self.subschema(schema, resolver)?));
                }
            }
            "additionalProperties" => {
                constraints.additional_properties = Some(self.subschema(value, resolver)?)
            }
            _ => constraints.apply(keyword, keywords)?,
        }
        Ok(())
    }
}
