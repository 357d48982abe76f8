//! Parses a schema's keywords into nodes, and resolves its references. Each keyword is applied,
//! unsupported, or an annotation, as every unknown one is in JSON Schema.

use super::{Bound, Count, Decimal, Numbers, Pattern, Strings, formats};
use crate::grammar::unenforceable;
use lorabay_types::{Result, require};
use referencing::{Draft, Registry, Resolver, Retrieve, Uri};
use serde_json::{Map, Value};
use std::collections::HashMap;

const UNSUPPORTED: &str = "$dynamicRef $recursiveRef contains dependencies dependentRequired \
    dependentSchemas if not propertyNames unevaluatedItems unevaluatedProperties";
/// For a schema without an `$id`.
const BASE_URI: &str = "json-schema:///";

pub const NULL: u8 = 1;
pub const BOOLEAN: u8 = 2;
pub const NUMBER: u8 = 4;
pub const STRING: u8 = 8;
pub const ARRAY: u8 = 16;
pub const OBJECT: u8 = 32;

/// The index of a node. The first is the schema itself.
pub type NodeId = usize;

pub enum Node {
    Constraints(Box<Constraints>),
    AllOf(Vec<NodeId>),
    AnyOf(Vec<NodeId>),
    OneOf(Vec<NodeId>),
}

/// What a schema demands by itself, without the schemas that it combines.
#[derive(Default)]
pub struct Constraints {
    /// A bit for each type that is ruled out.
    pub excluded_types: u8,
    /// A Boolean or a string. Other constants become bounds, items and properties.
    pub constant: Option<Value>,
    pub numbers: Numbers,
    pub strings: Strings,
    pub prefix_items: Vec<NodeId>,
    pub items: Option<NodeId>,
    pub item_count: Count,
    /// Those of `properties`, in their order.
    pub keys: Vec<String>,
    pub properties: HashMap<String, NodeId>,
    pub pattern_properties: Vec<(Pattern, NodeId)>,
    pub additional_properties: Option<NodeId>,
    pub required: Vec<String>,
    pub property_count: Count,
}

type Keywords = Map<String, Value>;

pub fn parse(schema: &Value, is_strict: bool) -> Result<Vec<Node>> {
    require!(schema.is_object() || *schema == true, "a JSON schema must be an object");
    let draft = Draft::default().detect(schema).unwrap_or_default();
    let resource = draft.create_resource(schema.clone());
    let uri = resource.id().unwrap_or(BASE_URI).to_owned();
    let options = Registry::options().draft(draft).retriever(OtherDocuments { is_strict });
    let registry = options.build([(&uri, resource)]).map_err(unenforceable)?;
    let root = registry.try_resolver(&uri).and_then(|resolver| resolver.lookup("#"));
    let (schema, resolver, _) = root.map_err(unenforceable)?.into_inner();
    let mut parser = Parser { draft, is_strict, nodes: Vec::new(), known: HashMap::new() };
    parser.resolved(schema, &resolver)?;
    Ok(parser.nodes)
}

/// Nothing is ever fetched. Unless the schema is strict, another document allows any value.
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
    known: HashMap<*const Value, NodeId>,
}

impl Parser {
    fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Only a strict schema is refused for a part that cannot be enforced.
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

    /// `resolver` already has the schema's own `$id` as its base.
    fn resolved(&mut self, schema: &Value, resolver: &Resolver) -> Result<NodeId> {
        if let Some(id) = self.known.get(&std::ptr::from_ref(schema)) {
            return Ok(*id);
        }
        let id = self.add(Node::AllOf(Vec::new()));
        self.known.insert(schema, id);
        match schema {
            Value::Bool(true) => {}
            Value::Bool(false) => self.nodes[id] = Node::AnyOf(Vec::new()),
            Value::Object(keywords) => self.nodes[id] = self.keywords(keywords, resolver)?,
            _ => require!(!self.is_strict, "a schema must be an object or a Boolean, not {schema}"),
        }
        Ok(id)
    }

    fn keywords(&mut self, keywords: &Keywords, resolver: &Resolver) -> Result<Node> {
        let mut own = Constraints::default();
        // Before the others, since `format` depends on it.
        if let Some(names) = keywords.get("type") {
            self.unless_strict(own.apply_type(names))?;
        }
        let mut parts = Vec::new();
        // The order of the parts becomes that of an object's properties.
        let mut own_position = 0;
        for (keyword, value) in keywords {
            // As in `{"type": "boolean", "enum": ["true"]}`, which would mask an optional argument.
            if keyword == "enum" && !self.is_strict && own.excludes_all(value) {
                continue;
            }
            if keyword == "properties" {
                own_position = parts.len();
            }
            let combined = self.combination(keyword, value, resolver);
            parts.extend(self.unless_strict(combined)?.flatten().map(|node| self.add(node)));
            let applied = self.apply(&mut own, keyword, keywords, resolver);
            self.unless_strict(applied)?;
        }
        // Without a pattern that had to be left out, its keys would count as additional.
        let patterns = keywords.get("patternProperties").and_then(Value::as_object);
        if patterns.is_some_and(|patterns| patterns.len() > own.pattern_properties.len()) {
            own.additional_properties = None;
        }
        // Without a node for empty constraints, a bare `$ref` is an `AllOf` of its target alone.
        if !own.is_empty() {
            parts.insert(own_position, self.add(Node::Constraints(own.into())));
        }
        // OpenAPI's keyword, which transformers writes for an `Optional` argument.
        if keywords.get("nullable") == Some(&true.into()) {
            return Ok(Node::AnyOf(vec![
                self.add(Node::AllOf(parts)),
                self.constant(&Value::Null),
            ]));
        }
        Ok(Node::AllOf(parts))
    }

    /// The node of a keyword that combines other schemas or lists values.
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
        let mut own = Constraints { excluded_types: !type_of(value), ..Constraints::default() };
        match value {
            Value::Null => {}
            Value::Bool(_) | Value::String(_) => own.constant = Some(value.clone()),
            Value::Number(number) => {
                own.numbers = Numbers::exactly(Decimal::of(number));
                own.numbers.is_integer = !number.is_f64();
            }
            Value::Array(items) => {
                own.prefix_items = items.iter().map(|item| self.constant(item)).collect();
                own.item_count = Count::exactly(items.len());
            }
            Value::Object(fields) => {
                own.keys = fields.keys().cloned().collect();
                own.required = own.keys.clone();
                own.properties =
                    fields.iter().map(|(key, value)| (key.clone(), self.constant(value))).collect();
                own.additional_properties = Some(self.add(Node::AnyOf(Vec::new())));
            }
        }
        self.add(Node::Constraints(own.into()))
    }

    fn apply(
        &mut self,
        own: &mut Constraints,
        keyword: &str,
        keywords: &Keywords,
        resolver: &Resolver,
    ) -> Result<()> {
        let value = &keywords[keyword];
        // Before draft 2020-12, a list in `items` was the prefix, and `additionalItems` the rest.
        let has_older_prefix = keywords.get("items").is_some_and(Value::is_array);
        match keyword {
            "prefixItems" => own.prefix_items = self.subschemas(keyword, value, resolver)?,
            "items" if has_older_prefix => {
                own.prefix_items = self.subschemas(keyword, value, resolver)?
            }
            "items" => own.items = Some(self.subschema(value, resolver)?),
            "additionalItems" if has_older_prefix => {
                own.items = Some(self.subschema(value, resolver)?)
            }
            "properties" => {
                for (key, schema) in expect(keyword, "an object", value.as_object())? {
                    own.keys.push(key.clone());
                    own.properties.insert(key.clone(), self.subschema(schema, resolver)?);
                }
            }
            "patternProperties" => {
                for (regex, schema) in expect(keyword, "an object", value.as_object())? {
                    let pattern = Pattern::parse(regex).map_err(unenforceable)?;
                    own.pattern_properties.push((pattern, self.subschema(schema, resolver)?));
                }
            }
            "additionalProperties" => {
                own.additional_properties = Some(self.subschema(value, resolver)?)
            }
            _ => own.apply(keyword, keywords)?,
        }
        Ok(())
    }
}

impl Constraints {
    /// Returns whether no keyword has added a constraint.
    fn is_empty(&self) -> bool {
        // This lists every field, so that a new one cannot be forgotten.
        let Self {
            excluded_types,
            constant,
            numbers,
            strings,
            prefix_items,
            items,
            item_count,
            keys,
            properties,
            pattern_properties,
            additional_properties,
            required,
            property_count,
        } = self;
        let allows_any_array =
            prefix_items.is_empty() && items.is_none() && *item_count == Count::default();
        let allows_any_object = keys.is_empty()
            && properties.is_empty()
            && pattern_properties.is_empty()
            && additional_properties.is_none()
            && required.is_empty()
            && *property_count == Count::default();
        *excluded_types == 0
            && constant.is_none()
            && *numbers == Numbers::default()
            && strings.is_any()
            && allows_any_array
            && allows_any_object
    }

    /// Whether `type` rules out every value of a list that has some.
    fn excludes_all(&self, list: &Value) -> bool {
        let is_excluded = |value| self.excluded_types & type_of(value) != 0;
        list.as_array().is_some_and(|values| !values.is_empty() && values.iter().all(is_excluded))
    }

    fn apply_type(&mut self, names: &Value) -> Result<()> {
        let names = names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice);
        let mut types = 0;
        for name in names {
            types |= match name.as_str() {
                Some("null") => NULL,
                Some("boolean") => BOOLEAN,
                Some("integer" | "number") => NUMBER,
                Some("string") => STRING,
                Some("array") => ARRAY,
                Some("object") => OBJECT,
                _ => return Err(unenforceable(format!("there is no type {name}"))),
            };
        }
        self.excluded_types = !types;
        self.numbers.is_integer = !names.contains(&"number".into());
        Ok(())
    }

    /// Applies a keyword whose value has no schemas in it.
    fn apply(&mut self, keyword: &str, keywords: &Keywords) -> Result<()> {
        let value = &keywords[keyword];
        let text = || expect(keyword, "a string", value.as_str());
        let number = || expect(keyword, "a number", value.as_number()).map(Decimal::of);
        let count = || {
            let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
            expect(keyword, "a count", count).map(|count| count as usize)
        };
        // In draft 4, `exclusiveMinimum` and `exclusiveMaximum` are flags for the other two.
        let bound = |exclusive: &str| {
            let is_exclusive =
                keyword == exclusive || keywords.get(exclusive) == Some(&true.into());
            number().map(|value| Some(Bound { value, is_exclusive }))
        };
        let allows_strings = self.excluded_types & STRING == 0;
        match keyword {
            "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => {}
            "minimum" | "exclusiveMinimum" => {
                let lower = bound("exclusiveMinimum")?;
                self.numbers.intersect(&Numbers { lower, ..Numbers::default() });
            }
            "maximum" | "exclusiveMaximum" => {
                let upper = bound("exclusiveMaximum")?;
                self.numbers.intersect(&Numbers { upper, ..Numbers::default() });
            }
            "multipleOf" => {
                let divisor = number().ok().filter(|divisor| *divisor > Decimal::default());
                self.numbers.divisors.push(expect(keyword, "a positive number", divisor)?);
            }
            "minLength" => self.strings.length.min = count()?,
            "maxLength" => self.strings.length.max = Some(count()?),
            "pattern" if allows_strings => {
                self.strings.patterns.push(Pattern::parse(text()?).map_err(unenforceable)?);
            }
            "format" if allows_strings => {
                let unknown = || unenforceable(format!("the format {value} is not known"));
                let regex = formats::regex(text()?).ok_or_else(unknown)?;
                self.strings.patterns.push(Pattern::parse(&regex).map_err(unenforceable)?);
            }
            "minItems" => self.item_count.min = count()?,
            "maxItems" => self.item_count.max = Some(count()?),
            "minProperties" => self.property_count.min = count()?,
            "maxProperties" => self.property_count.max = Some(count()?),
            "required" => {
                let keys = serde_json::from_value(value.clone()).ok();
                self.required = expect(keyword, "a list of strings", keys)?;
            }
            "uniqueItems" if *value == false => {}
            _ if keyword == "uniqueItems"
                || UNSUPPORTED.split(' ').any(|known| known == keyword) =>
            {
                return Err(unenforceable(format!("`{keyword}` is not supported")));
            }
            _ => {}
        }
        Ok(())
    }
}

fn type_of(value: &Value) -> u8 {
    match value {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Number(_) => NUMBER,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

fn expect<T>(keyword: &str, kind: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| unenforceable(format!("`{keyword}` must be {kind}")))
}
