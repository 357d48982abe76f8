//! The fields that a request type declares. They come from its OpenAPI schema, so that the type,
//! the reference at `/docs` and the check of fields cannot disagree.

use serde_json::{Value, json};
use std::any::TypeId;
use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, Mutex, PoisonError};
use utoipa::ToSchema;

/// The declared fields of an object, or of each object in a list. A type with several variants has
/// the fields of them all.
#[derive(Default)]
pub struct DeclaredFields {
    fields: BTreeMap<String, DeclaredFields>,
    /// The type has `#[serde(deny_unknown_fields)]`.
    pub(super) refuses_unknown_fields: bool,
}

impl DeclaredFields {
    /// Returns the fields of `T`, and caches them. They lack serde's aliases, which no schema
    /// lists.
    pub fn for_type<T: ToSchema + 'static>() -> &'static Self {
        static CACHE: LazyLock<Mutex<HashMap<TypeId, &DeclaredFields>>> =
            LazyLock::new(Mutex::default);
        let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
        cache.entry(TypeId::of::<T>()).or_insert_with(|| {
            let mut components = Vec::new();
            T::schemas(&mut components);
            let mut declared = Self::default();
            declared.add(&json!(T::schema()), &json!(BTreeMap::from_iter(components)));
            Box::leak(Box::new(declared))
        })
    }

    pub fn from_names<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let fields = names.map(|name| (name.to_owned(), Self::default())).collect();
        Self { fields, refuses_unknown_fields: false }
    }

    pub(super) fn get(&self, name: &str) -> Option<&Self> {
        self.fields.get(name)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    fn add(&mut self, schema: &Value, components: &Value) {
        if let Some(reference) = schema["$ref"].as_str() {
            let name = reference.trim_start_matches("#/components/schemas/");
            self.add(&components[name], components);
        }
        let variants = ["allOf", "anyOf", "oneOf"].map(|keyword| schema[keyword].as_array());
        for part in variants.into_iter().flatten().flatten().chain(schema.get("items")) {
            self.add(part, components);
        }
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            self.fields.entry(name.clone()).or_default().add(property, components);
        }
        self.refuses_unknown_fields |= schema["additionalProperties"] == false;
    }
}
