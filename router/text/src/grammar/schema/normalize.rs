//! Turns a schema's nodes into [`Shapes`]: it multiplies out the alternatives, intersects the
//! constraints within each, and drops whatever no value fits.

use super::keywords::{ARRAY, BOOLEAN, Constraints, NULL, NUMBER, Node, NodeId, OBJECT, STRING};
use super::{
    Array, Count, Numbers, Object, Pattern, Property, ROOT, Shape, Shapes, Strings, ValueId,
};
use crate::grammar::unenforceable;
use lorabay_types::Result;
use serde_json::Value;
use std::collections::{HashMap, HashSet};

/// How far an error follows required properties to the one that no value fits.
const EXPLAINED_DEPTH: usize = 8;

pub fn shapes(nodes: &[Node]) -> Result<Shapes> {
    let mut normalizer = Normalizer { nodes, ..Normalizer::default() };
    normalizer.value(vec![0]);
    let overlaps = normalizer.finish_values()?;
    let overlaps: Vec<_> = overlaps.into_iter().map(|nodes| normalizer.value(nodes)).collect();
    normalizer.finish_values()?;

    let is_possible = possible_values(&normalizer.values);
    if overlaps.iter().any(|id| is_possible[*id]) {
        return Err(unenforceable("the branches of a `oneOf` overlap"));
    }
    if !is_possible[ROOT] {
        let cause = normalizer.explain(ROOT, &is_possible, EXPLAINED_DEPTH);
        return Err(unenforceable(format!("no value fits it: {cause}")));
    }
    for shapes in &mut normalizer.values {
        shapes.retain(|shape| is_possible_shape(shape, &is_possible));
        shapes.iter_mut().for_each(|shape| drop_impossible_parts(shape, &is_possible));
    }
    Ok(Shapes(normalizer.values))
}

/// One way to choose among the branches of some schemas.
#[derive(Clone, Default)]
struct Alternative<'a> {
    /// The nodes of constraints, all of which a value must meet.
    constraints: Vec<NodeId>,
    /// For each `oneOf`, the branches after the chosen one.
    rivals: Vec<&'a [NodeId]>,
}

#[derive(Default)]
struct Normalizer<'a> {
    nodes: &'a [Node],
    /// For each [`ValueId`], the nodes that such a value must fit.
    conjunctions: Vec<Vec<NodeId>>,
    ids: HashMap<Vec<NodeId>, ValueId>,
    /// The shapes of the first conjunctions.
    values: Vec<Vec<Shape>>,
    /// Why a value has lost a shape.
    contradictions: HashMap<ValueId, &'static str>,
}

impl<'a> Normalizer<'a> {
    /// Returns the id of the values that fit all these nodes. Their shapes are computed later.
    ///
    /// A bare `$ref` gets the id of its target, so all its uses share one set of grammar rules.
    fn value(&mut self, mut nodes: Vec<NodeId>) -> ValueId {
        for node in &mut nodes {
            *node = self.follow_references(*node);
        }
        let mut seen = HashSet::new();
        nodes.retain(|node| seen.insert(*node));
        *self.ids.entry(nodes).or_insert_with_key(|nodes| {
            self.conjunctions.push(nodes.clone());
            self.conjunctions.len() - 1
        })
    }

    /// Skips the nodes that only wrap one other node.
    fn follow_references(&self, start: NodeId) -> NodeId {
        let mut node = start;
        for _ in 0..self.nodes.len() {
            match &self.nodes[node] {
                Node::AllOf(parts) if parts.len() == 1 => node = parts[0],
                _ => return node,
            }
        }
        // The references form a cycle, which `expand` reports.
        start
    }

    /// Works out the shapes of all values that have an id. Returns the conjunctions that nothing
    /// may fit, since a value would then fit two branches of a `oneOf`.
    fn finish_values(&mut self) -> Result<Vec<Vec<NodeId>>> {
        let mut overlaps = Vec::new();
        while let Some(nodes) = self.conjunctions.get(self.values.len()).cloned() {
            let mut alternatives = vec![Alternative::default()];
            for node in nodes {
                alternatives = self.expand(node, alternatives, &mut Vec::new())?;
            }
            let mut shapes = Vec::new();
            for Alternative { constraints, rivals } in alternatives {
                let rivals = rivals.into_iter().flatten();
                overlaps.extend(rivals.map(|rival| [&constraints[..], &[*rival]].concat()));
                shapes.extend(self.intersect(&constraints));
            }
            self.values.push(shapes);
        }
        Ok(overlaps)
    }

    /// Adds a node to each alternative. `path` has the nodes that led to it.
    fn expand(
        &self,
        node: NodeId,
        mut alternatives: Vec<Alternative<'a>>,
        path: &mut Vec<NodeId>,
    ) -> Result<Vec<Alternative<'a>>> {
        if path.contains(&node) {
            return Err(unenforceable("a `$ref` leads back to itself"));
        }
        path.push(node);
        match &self.nodes[node] {
            Node::Constraints(_) => {
                for alternative in &mut alternatives {
                    if !alternative.constraints.contains(&node) {
                        alternative.constraints.push(node);
                    }
                }
            }
            Node::AllOf(parts) => {
                for part in parts {
                    alternatives = self.expand(*part, alternatives, path)?;
                }
            }
            union @ (Node::AnyOf(branches) | Node::OneOf(branches)) => {
                let before = std::mem::take(&mut alternatives);
                for (index, branch) in branches.iter().enumerate() {
                    for mut alternative in self.expand(*branch, before.clone(), path)? {
                        if matches!(union, Node::OneOf(_)) {
                            alternative.rivals.push(&branches[index + 1..]);
                        }
                        alternatives.push(alternative);
                    }
                }
            }
        }
        path.pop();
        Ok(alternatives)
    }

    /// The shapes of the values that meet all these constraints.
    fn intersect(&mut self, nodes: &[NodeId]) -> Vec<Shape> {
        let all = nodes.iter().filter_map(|node| match &self.nodes[*node] {
            Node::Constraints(constraints) => Some(&**constraints),
            _ => None,
        });
        let all: Vec<&'a Constraints> = all.collect();
        let allows = |kind: u8| all.iter().all(|each| each.excluded_types & kind == 0);
        let mut constants = all.iter().filter_map(|each| each.constant.as_ref());
        let constant = constants.next();
        if constants.any(|other| Some(other) != constant) {
            return Vec::new();
        }

        let mut shapes = Vec::new();
        if allows(NULL) {
            shapes.push(Shape::Constant(Value::Null));
        }
        if allows(BOOLEAN) {
            let words = constant.map_or(vec![true.into(), false.into()], |word| vec![word.clone()]);
            shapes.extend(words.into_iter().map(Shape::Constant));
        }
        if allows(NUMBER) {
            shapes.extend(self.number(&all));
        }
        if allows(STRING) {
            shapes.extend(self.string(&all, constant.and_then(Value::as_str)));
        }
        if allows(ARRAY) {
            shapes.push(Shape::Array(self.array(&all)));
        }
        if allows(OBJECT) {
            shapes.push(Shape::Object(self.object(&all)));
        }
        shapes
    }

    fn contradiction(&mut self, cause: &'static str) -> Option<Shape> {
        self.contradictions.insert(self.values.len(), cause);
        None
    }

    fn number(&mut self, all: &[&Constraints]) -> Option<Shape> {
        let mut numbers = Numbers::default();
        all.iter().for_each(|each| numbers.intersect(&each.numbers));
        if numbers.is_empty() {
            return self.contradiction("no number lies between its minimum and maximum");
        }
        Some(Shape::Number(numbers))
    }

    fn string(&mut self, all: &[&Constraints], constant: Option<&str>) -> Option<Shape> {
        let mut strings = Strings::default();
        all.iter().for_each(|each| strings.intersect(&each.strings));
        match constant {
            Some(text) if strings.contains(text) => Some(Shape::Constant(text.into())),
            None if !strings.is_empty() => Some(Shape::String(strings)),
            _ => self.contradiction("no string has its length and pattern"),
        }
    }

    fn array(&mut self, all: &[&Constraints]) -> Array {
        let mut item = |index: usize| {
            let nodes =
                all.iter().filter_map(|each| each.prefix_items.get(index).copied().or(each.items));
            self.value(nodes.collect())
        };
        let prefix_length = all.iter().map(|each| each.prefix_items.len()).max().unwrap_or(0);
        Array {
            prefix: (0..prefix_length).map(&mut item).collect(),
            items: item(prefix_length),
            count: all.iter().fold(Count::default(), |count, each| count.and(each.item_count)),
        }
    }

    fn object(&mut self, all: &[&Constraints]) -> Object {
        let required = || all.iter().flat_map(|each| &each.required);
        let required_keys: HashSet<_> = required().collect();
        let mut seen = HashSet::new();
        let keys = all.iter().flat_map(|each| &each.keys).chain(required());
        let mut properties = Vec::new();
        for key in keys.filter(|key| seen.insert(*key)) {
            let nodes = all.iter().flat_map(|each| nodes_of_key(each, key));
            let value = self.value(nodes.collect());
            properties.push(Property {
                key: key.clone(),
                value,
                is_required: required_keys.contains(key),
            });
        }
        let unlisted = unlisted_keys(all, &properties).into_iter();
        Object {
            unlisted: unlisted.map(|set| (set.keys, self.value(set.nodes))).collect(),
            properties,
            count: all.iter().fold(Count::default(), |count, each| count.and(each.property_count)),
        }
    }

    fn explain(&self, id: ValueId, is_possible: &[bool], depth: usize) -> String {
        match self.values[id].first() {
            Some(Shape::Object(object)) => {
                match object.required().find(|property| !is_possible[property.value]) {
                    Some(Property { key, value, .. }) if depth > 0 => {
                        format!("in {key:?}, {}", self.explain(*value, is_possible, depth - 1))
                    }
                    Some(_) => "required properties nest too deeply".into(),
                    None => "no object has a number of properties within its bounds".into(),
                }
            }
            Some(_) => "no array has a number of items within its bounds".into(),
            None => self
                .contradictions
                .get(&id)
                .copied()
                .unwrap_or("it allows no type or constant")
                .into(),
        }
    }
}

/// The nodes that the value of a key must fit.
fn nodes_of_key(constraints: &Constraints, key: &str) -> Vec<NodeId> {
    let matching =
        constraints.pattern_properties.iter().filter(|(pattern, _)| pattern.matches(key));
    let mut nodes = Vec::from_iter(constraints.properties.get(key).copied());
    nodes.extend(matching.map(|(_, node)| *node));
    if nodes.is_empty() {
        nodes.extend(constraints.additional_properties);
    }
    nodes
}

/// Keys whose values must fit the same nodes.
#[derive(Clone, Default)]
struct KeySet {
    keys: Strings,
    nodes: Vec<NodeId>,
    /// Whether they match a pattern of the constraints that are being applied.
    is_matched: bool,
}

/// Splits the keys that are not listed by the patterns that they match.
fn unlisted_keys(all: &[&Constraints], listed: &[Property]) -> Vec<KeySet> {
    let mut sets = vec![KeySet::default()];
    if !listed.is_empty() {
        sets[0].keys.excluded.push(Pattern::one_of(listed.iter().map(|property| &*property.key)));
    }
    for constraints in all {
        for (pattern, node) in &constraints.pattern_properties {
            let mut matching = sets.clone();
            for set in &mut matching {
                set.keys.patterns.push(pattern.clone());
                set.nodes.push(*node);
                set.is_matched = true;
            }
            sets.iter_mut().for_each(|set| set.keys.excluded.push(pattern.clone()));
            sets.extend(matching);
            sets.retain(|set| !set.keys.is_empty());
        }
        for set in &mut sets {
            if !std::mem::take(&mut set.is_matched) {
                set.nodes.extend(constraints.additional_properties);
            }
        }
    }
    sets
}

/// For each [`ValueId`], whether any finite value fits.
fn possible_values(values: &[Vec<Shape>]) -> Vec<bool> {
    let mut is_possible = vec![false; values.len()];
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        // Parts mostly have later ids than the whole, so this takes few rounds.
        for (id, shapes) in values.iter().enumerate().rev() {
            if !is_possible[id] && shapes.iter().any(|shape| is_possible_shape(shape, &is_possible))
            {
                is_possible[id] = true;
                has_changed = true;
            }
        }
    }
    is_possible
}

/// The bounds on an array's length, which ends before the first item that nothing fits.
fn possible_length(array: &Array, is_possible: &[bool]) -> Count {
    let max = (0..=array.prefix.len()).find(|index| !is_possible[array.item(*index)]);
    array.count.and(Count { min: 0, max })
}

fn is_possible_shape(shape: &Shape, is_possible: &[bool]) -> bool {
    match shape {
        Shape::Array(array) => !possible_length(array, is_possible).is_empty(),
        Shape::Object(object) => {
            let is_open = object.unlisted.iter().any(|(_, value)| is_possible[*value]);
            let listed = object.properties.iter().filter(|property| is_possible[property.value]);
            let count =
                Count { min: object.required().count(), max: (!is_open).then(|| listed.count()) };
            object.required().all(|property| is_possible[property.value])
                && !object.count.and(count).is_empty()
        }
        _ => true,
    }
}

fn drop_impossible_parts(shape: &mut Shape, is_possible: &[bool]) {
    match shape {
        Shape::Array(array) => {
            array.count = possible_length(array, is_possible);
            array.prefix.truncate(array.count.max.unwrap_or(usize::MAX));
        }
        Shape::Object(object) => {
            let has_room = object.count.max != Some(object.required().count());
            object
                .properties
                .retain(|each| each.is_required || (has_room && is_possible[each.value]));
            object.unlisted.retain(|(_, value)| has_room && is_possible[*value]);
        }
        _ => {}
    }
}
